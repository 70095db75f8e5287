"""Shares a long prompt's experts between the CPU and the PCIe link, so that both end together."""

from dataclasses import dataclass

import numpy as np

_RING_BYTES = 256 << 20
_RING_GROUPS = 2  # each group costs Python a round of launches, which is what bounds a short prompt
_PYTHON_SECONDS = 0.001
_CAUTION = 1.15  # an expert too many on the CPU costs several times what one too few does


def ring_shape(expert_bytes: int, experts: int) -> tuple[int, int]:
    """Groups in the ring on the GPU, and experts in a group. One group computes while the other fills."""
    return _RING_GROUPS, max(1, min(-(-experts // _RING_GROUPS), _RING_BYTES // _RING_GROUPS // expert_bytes))


@dataclass(frozen=True)
class Costs:
    """Seconds for a byte of weights, measured while both devices read the RAM."""

    link: float
    rows: tuple[int, ...]  # rising
    cpu: tuple[float, ...]  # with that many rows an expert
    alone: float  # the CPU with one row an expert, while the link is idle

    def on_cpu(self, counts: np.ndarray) -> np.ndarray:
        return np.interp(counts, self.rows, self.cpu) * np.maximum(1, counts / self.rows[-1]) * (counts > 0)


def _pause(costs: Costs, mail_bytes: int) -> float:
    """Seconds a layer in which a CPU with a share gets no expert done: Python's turn, attention, and the mail."""
    return _PYTHON_SECONDS + 3 * mail_bytes * costs.link


def choose_streamed(costs: Costs, counts: np.ndarray, early: int, expert_bytes: int, mail_bytes: int) -> np.ndarray:
    """The experts to copy to the GPU, in rising order, from the rows of those in RAM but for `early` ones under way.

    A copy costs the same for any number of rows, so the busiest go. If the CPU has any share, `mail_bytes` of
    activations cross the link as well.
    """
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    link = costs.link * expert_bytes * (early + np.arange(len(order) + 1))
    cpu = _CAUTION * expert_bytes * costs.on_cpu(counts[order])[::-1].cumsum()[::-1] + _pause(costs, mail_bytes)
    seconds = np.append(np.maximum(cpu, link[:-1] + mail_bytes * costs.link), link[-1])
    return np.sort(order[: seconds.argmin()])


def head_start(costs: Costs, streamed: int, shared: bool, expert_bytes: int, mail_bytes: int) -> int:
    """How many of the next layer's experts to copy before their rows are known, to use the link during attention.

    Such a copy may be of an expert with few rows or none, so where the CPU has a share, only the pause is covered.
    """
    return min(streamed, round(1.5 * _pause(costs, mail_bytes) / (costs.link * expert_bytes))) if shared else streamed
