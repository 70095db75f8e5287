"""What a step with more rows costs, as a multiple of a plain decode step of the same sequences.

More tokens pick more experts, so checking drafts is far from free here, unlike in a dense model on a GPU.
"""

import collections
import statistics
from dataclasses import dataclass, field

from hybrid_moe.engine.runner import Runner

_DENSE_SHARE = 0.3  # of a decode step with all experts in RAM, which further rows do not pay again
_LEAST_EXPERT_COST = 0.2  # of experts on the GPU, against those in RAM
_ROW_ARITHMETIC = 0.03
_HEAD_PASS = 0.12

_SAMPLES = 5
_LEAST_SAMPLES = 3
_DOUBT = 0.5  # of a plain step, taken off fewer samples: a step may have missed the expert cache unusually often
# After so many rows in steps with drafts, a plain step is timed again: the context grows, and the expert cache warms.
_BASELINE_ROWS = 8, 16, 32, 64, 128  # while drafts go on without a break, in turn
_EXPIRY_STEPS = 512  # so that a size that was slow for a passing reason is tried again
_LEAST_SECONDS = 1e-6
_WASTED_SHARE = 0.02  # of the time, which may go to weighing drafts that are then not checked
_MOST_WASTED_SECONDS = 0.005  # in a row


class EstimatedCosts:
    """From the model's shape and placement alone, so that the same request always makes the same passes."""

    def __init__(self, runner: Runner) -> None:
        self._picked_share = runner.spec.top_k / runner.spec.experts
        layers = runner.layer_experts.values()
        in_ram = 1 - sum(len(layer.on_gpu) for layer in layers) / max(1, sum(layer.count for layer in layers))
        self._expert_share = (1 - _DENSE_SHARE) * max(in_ram, _LEAST_EXPERT_COST)

    def _time(self, rows: int) -> float:
        """With uniform routing, which is the worst case."""
        distinct_experts = (1 - (1 - self._picked_share) ** rows) / self._picked_share
        return _DENSE_SHARE + self._expert_share * distinct_experts + _ROW_ARITHMETIC * (rows - 1)

    def step(self, sequences: int, rows: int) -> float:
        return self._time(rows) / self._time(sequences)

    def head_pass(self, sequences: int) -> float:
        """Of the MTP head, for one draft of each sequence."""
        return _HEAD_PASS

    def wants_plain_step(self, sequences: int) -> bool:
        return False

    def note_step(self, sequences: int, rows: int, seconds: float) -> None:
        pass

    def note_head_pass(self, sequences: int, seconds: float) -> None:
        pass

    def note_prompt(self) -> None:
        """A pass had part of a prompt in it."""

    def note_wasted(self, seconds: float) -> None:
        """Drafts were weighed for so long, and none was worth checking."""


@dataclass
class _Timing:
    samples: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=_SAMPLES))
    typical: float = 0
    noted_at: int = 0  # in steps

    def add(self, sample: float, now: int) -> None:
        self.samples.append(sample)
        self.typical = statistics.median_low(self.samples)
        self.noted_at = now


class MeasuredCosts(EstimatedCosts):
    """Times every step, drafting included. A size that has not run lately is scaled from the nearest that has."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._steps = 0
        self._answers: dict[tuple[int, int], float] = {}
        self._rows_since_plain = 0
        self._baselines = 0  # that were asked for, since drafts last paused
        self._waste_allowance = _MOST_WASTED_SECONDS
        self._counted_seconds = 0.0  # of the current step: its head passes, or all its drafting if that was wasted
        self._plain_seconds: dict[int, _Timing] = collections.defaultdict(_Timing)  # by sequences
        self._head_seconds: dict[int, _Timing] = collections.defaultdict(_Timing)
        self._ratios: dict[int, dict[int, _Timing]] = collections.defaultdict(dict)  # by sequences, and then by rows

    def step(self, sequences: int, rows: int) -> float:
        """The GPU idles while drafts are weighed, so an answer is kept until a timing changes it."""
        if (sequences, rows) not in self._answers:
            self._answers[sequences, rows] = self._scaled_from_nearest(sequences, rows)
        return self._answers[sequences, rows]

    def _scaled_from_nearest(self, sequences: int, rows: int) -> float:
        estimate = super().step(sequences, rows)
        ratios = self._ratios[sequences]
        recent = [size for size, timing in ratios.items() if timing.samples]
        if not recent:
            return estimate
        nearest = min(recent, key=lambda size: abs(size - rows))
        # The lower of two guesses, so that a size which might be better gets tried.
        by_experts = (estimate - 1) / (super().step(sequences, nearest) - 1)
        by_rows = (rows - sequences) / (nearest - sequences)
        timing = ratios[nearest]
        doubt = _DOUBT if len(timing.samples) < _LEAST_SAMPLES else 0
        extra = max(0.0, timing.typical - 1 - doubt)
        return 1 + extra * min(by_experts, by_rows)

    def head_pass(self, sequences: int) -> float:
        head = self._head_seconds[sequences]
        if len(head.samples) < 2:  # the first records its graph
            return _HEAD_PASS
        return head.typical / self._plain_seconds[sequences].typical

    def wants_plain_step(self, sequences: int) -> bool:
        if self._waste_allowance < 0:
            return True
        return len(self._plain_seconds[sequences].samples) < _LEAST_SAMPLES or self._baseline_is_due()

    def _baseline_is_due(self) -> bool:
        return self._rows_since_plain >= _BASELINE_ROWS[min(self._baselines, len(_BASELINE_ROWS) - 1)]

    def note_step(self, sequences: int, rows: int, seconds: float) -> None:
        seconds = max(seconds - self._counted_seconds, _LEAST_SECONDS)  # a step that failed has left its count
        self._counted_seconds = 0
        self._waste_allowance = min(self._waste_allowance + _WASTED_SHARE * seconds, _MOST_WASTED_SECONDS)
        self._steps += 1
        if self._steps % _EXPIRY_STEPS == 0:
            self._forget_old_ratios()
        plain = self._plain_seconds[sequences]
        ratios = self._ratios[sequences]
        if rows == sequences:
            plain.add(seconds, self._steps)
            self._baselines = self._baselines + 1 if self._baseline_is_due() else 0
            self._rows_since_plain = 0
            return
        self._rows_since_plain += rows
        self._answers.clear()
        if rows in ratios and plain.samples:
            # A baseline that lags behind a model that speeds up would make drafts look cheap.
            ratios[rows].add(seconds / min(plain.typical, plain.samples[-1]), self._steps)
        else:
            ratios[rows] = _Timing()  # the first step of a size records its graph, and does not count

    def _forget_old_ratios(self) -> None:
        for ratios in self._ratios.values():
            for timing in ratios.values():
                if self._steps - timing.noted_at >= _EXPIRY_STEPS:
                    timing.samples.clear()
        self._answers.clear()

    def note_head_pass(self, sequences: int, seconds: float) -> None:
        self._head_seconds[sequences].add(seconds, self._steps)
        self._counted_seconds += seconds

    def note_prompt(self) -> None:
        """A new text has another length, and misses the expert cache more often, so plain steps are timed anew."""
        self._plain_seconds.clear()
        self._baselines = 0

    def note_wasted(self, seconds: float) -> None:
        self._counted_seconds = seconds
        self._waste_allowance -= min(seconds, _MOST_WASTED_SECONDS)  # a longer one has recorded a graph


def step_costs(runner: Runner) -> EstimatedCosts:
    """Timing may only choose the passes where that cannot make two equal calls give different bits."""
    varies_anyway = bool(runner.backend.store.caches)  # an expert cache follows the clock too
    return MeasuredCosts(runner) if runner.batch_invariant or varies_anyway else EstimatedCosts(runner)
