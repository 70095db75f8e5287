"""Shares a long prompt's experts between the CPU and the PCIe link, so that both end together."""

from dataclasses import dataclass

import numpy as np

_RING_BYTES, _RING_GROUPS = 256 << 20, 4


def ring_shape(expert_bytes: int, experts: int) -> tuple[int, int]:
    """Groups in the ring on the GPU, and experts in a group. One group computes while the others fill."""
    size = min(-(-experts // _RING_GROUPS), _RING_BYTES // _RING_GROUPS // expert_bytes)
    return (_RING_GROUPS, size) if size else (2, 1)


@dataclass(frozen=True)
class Costs:
    """Seconds for a byte of weights, measured while both devices read the RAM."""

    link: float
    rows: tuple[int, ...]  # rising
    cpu: tuple[float, ...]  # with that many rows an expert

    def on_cpu(self, counts: np.ndarray) -> np.ndarray:
        return np.interp(counts, self.rows, self.cpu) * np.maximum(1, counts / self.rows[-1]) * (counts > 0)


def choose_streamed(costs: Costs, counts: np.ndarray, expert_bytes: int, mail_bytes: int) -> np.ndarray:
    """The experts to copy to the GPU, in rising order, from the rows that each expert in RAM has.

    A copy costs the same for any number of rows, so the busiest go. If the CPU has any share, `mail_bytes` of
    activations cross the link as well.
    """
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    left = np.append(costs.on_cpu(counts[order])[::-1].cumsum()[::-1], 0)
    seconds = expert_bytes * np.maximum(left, costs.link * np.arange(len(left)))
    seconds[:-1] += mail_bytes * costs.link
    return np.sort(order[: seconds.argmin()])


def head_start(streamed: int, shared: bool, group: int, groups: int) -> int:
    """How many of the next layer's experts to copy before their rows are known, to use the link during attention.

    A layer that streamed all it needed is bound by the link, and its successor gets the whole ring. Where the CPU has a
    share, attention is short, and a blind copy may be of an expert that has few rows or none.
    """
    return min(streamed // 5, group) if shared else min(streamed, group * groups)
