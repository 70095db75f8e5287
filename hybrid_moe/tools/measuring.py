"""Times prefill and decode, and compares the CPU experts with a plain read of the RAM."""

import collections
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cpu_kernels import topology
from cpu_kernels.bandwidth import read_bandwidth
from cpu_kernels.memory import allocate
from hybrid_moe.backends.batch import Batch
from hybrid_moe.engine.decoder_runner import DecoderRunner
from hybrid_moe.engine.graphs import PADDED_ROWS
from hybrid_moe.engine.request import Request
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.sampling import Logits, Sampler
from hybrid_moe.engine.scheduler import Scheduler
from hybrid_moe.models.parts.moe import Router

PREDICTED = 0.85  # of its picks, by the next layer's router on this layer's input, in Qwen3-30B-A3B
_READ_BYTES = 2 << 30


@dataclass(frozen=True)
class Decode:
    """What a decode step took, as a mean over the timed tokens."""

    seconds: float
    cpu_expert_seconds: float
    cpu_expert_bytes: float
    distinct_cpu_experts: int  # over all timed tokens
    cpu_experts: int


@dataclass(frozen=True)
class _ForcedRouter:
    """Runs the real router, for its time, and gives these ids [any, top_k] in place of its own."""

    real: Router
    ids: Tensor
    predicted_ids: Tensor

    def route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        _, weights = self.real.route(x, batch)
        return self.ids[: len(x)], weights

    def predict(self, x: Tensor) -> Tensor:
        self.real.predict(x)
        return self.predicted_ids[: len(x)]


class ForcedRouting:
    """Replaces the routers' picks, which still cost their time, with uniform ones.

    A model with random weights soon repeats itself, and would then run from the L3 cache. The prediction of a layer's
    picks is forced too: each is right with the chance `predicted`.
    """

    def __init__(self, runner: DecoderRunner, predicted: float = PREDICTED) -> None:
        spec = runner.spec
        self.predicted = predicted
        self._rng = np.random.default_rng(0)
        self._experts = spec.experts
        self._script = np.zeros((0, spec.depth, spec.top_k), np.int32)
        self._ids = torch.zeros(2, spec.depth, runner.chunk, spec.top_k, dtype=torch.int32, device=runner.device)
        for index in spec.routed_layers:
            moe = runner.decoder.moe_layers[index]
            moe.router = _ForcedRouter(moe.router, *self._ids[:, index])
        self.apply(self.draw(runner.chunk))
        runner.capture()

    def script(self, picks: np.ndarray | None) -> None:
        """The next tokens take these picks [tokens, depth, top_k], but where they are -1."""
        self._script = self._script[:0] if picks is None else picks

    def draw(self, tokens: int) -> Tensor:
        """Picks and their prediction: [2, depth, tokens, top_k]."""
        _, depth, _, top_k = self._ids.shape
        shuffled = self._rng.random((depth, tokens, self._experts), np.float32).argpartition(top_k - 1)
        picks = shuffled[:, :, :top_k]
        wrong_picks = shuffled[:, :, -top_k:]
        scripted = self._script[:tokens].swapaxes(0, 1)
        self._script = self._script[tokens:]
        np.copyto(picks[:, : scripted.shape[1]], scripted, where=scripted >= 0)
        prediction = np.where(self._rng.random(picks.shape) < self.predicted, picks, wrong_picks)
        return torch.from_numpy(np.stack([picks, prediction]).astype(np.int32)).to(self._ids.device)

    def apply(self, picks: Tensor) -> None:
        """The next pass takes what `draw` returned."""
        self._ids[:, :, : picks.shape[2]] = picks


def _random_prompt(runner: Runner, tokens: int) -> list[int]:
    return np.random.default_rng(tokens).integers(runner.spec.vocabulary, size=tokens).tolist()


def untimed_passes(runner: Runner, tokens: int) -> int:
    """The first pass of a prompt compiles. On a GPU, a short one's second captures its graph."""
    return 2 if runner.device.type == "cuda" and tokens <= max(PADDED_ROWS) else 1


def time_prefill(runner: Runner, tokens: int, repeats: int = 3) -> float:
    """The median seconds for a prompt of random tokens, after the passes that compile and capture."""
    prompt = _random_prompt(runner, tokens)
    untimed = untimed_passes(runner, tokens)
    seconds = []
    for _ in range(untimed + repeats):
        scheduler = Scheduler(runner)
        start = time.perf_counter()
        scheduler.complete([Request(list(prompt), 1)])
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[untimed:]))


def time_decode(runner: Runner, context: int, tokens: int, forced: ForcedRouting | None) -> Decode:
    """Greedy generation of `tokens` tokens after a prompt of `context` random ones."""
    if forced and context <= runner.chunk:
        forced.apply(forced.draw(context))
    step_picks = collections.deque(forced.draw(tokens).split(1, dim=2) if forced else ())
    greedy = Sampler()
    times: list[float] = []

    def force_next_step() -> None:
        if forced and step_picks:
            forced.apply(step_picks.popleft())

    def sample(logits: Logits) -> int:
        token = greedy(logits)
        if not times:
            runner.reset_stats()
            # On a GPU, on_token comes a step late, while the device works, so that forcing picks costs no time.
            if runner.device.type == "cuda":
                force_next_step()
        times.append(time.perf_counter())
        return token

    request = Request(_random_prompt(runner, context), tokens + 1, sample, on_token=lambda token: force_next_step())
    Scheduler(runner).complete([request])

    layers = runner.layer_experts.values()
    cpu_nanoseconds = sum(int(layer.cpu.stats["nanoseconds"][0]) for layer in layers)
    cpu_bytes = sum(int(layer.cpu.stats["experts_read"][0]) * layer.layout.nbytes for layer in layers)
    return Decode(
        seconds=(times[-1] - times[0]) / tokens,
        cpu_expert_seconds=cpu_nanoseconds / 1e9 / tokens,
        cpu_expert_bytes=cpu_bytes / tokens,
        distinct_cpu_experts=sum(int(np.count_nonzero(layer.cpu.picks)) for layer in layers),
        cpu_experts=sum(len(layer.on_cpu) for layer in layers),
    )


def plain_read(runner: Runner) -> float:
    """Bytes a second that the same workers read from RAM, with no arithmetic."""
    memory = allocate(min(_READ_BYTES, topology.available_ram() // 2))
    memory[::4096] = 1  # untouched pages would all be one page of zeros
    return read_bandwidth(runner.pool, [memory])
