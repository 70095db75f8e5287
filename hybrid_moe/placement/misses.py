"""Shares a decode step's misses between the CPU and the GPU, which first fetches its share across PCIe."""

import numpy as np

from hybrid_moe.placement.streaming import Costs

_FETCH_SLOWDOWN = 1.3  # of a kernel that reads pinned RAM, against the copy engine
_START_SECONDS = 15e-6  # on either device, if it has any share
_LEAD_SECONDS = 40e-6  # in which the CPU reads forecast misses, during attention, if they all stay its own
_LEAST_GAIN = 0.3  # a fetch waits behind background copies, and the host then edits the ledger between steps
_LEAST_COPY_COST = 1.0  # a copy also delays the hand-off, which shares the link
UNMEASURED = Costs(link=1.0, rows=(1,), cpu=(1e-11,), alone=1e-11)  # where the CPU plays the GPU: it takes no share


def quotas(costs: Costs, expert_bytes: int, most: int, share: float | str) -> np.ndarray:
    """For 0 to `most` misses in a layer, how many the GPU takes. `share` is from 0 to 1, or auto."""
    misses = np.arange(most + 1)
    if not isinstance(share, str):
        return np.floor(misses * share + 0.5).astype(np.int32)
    taken = misses[None, :]
    left, fetching = misses[:, None] - taken, taken * costs.link * expert_bytes * _FETCH_SLOWDOWN
    beside, alone = costs.cpu[0] * expert_bytes, costs.alone * expert_bytes
    cpu = np.minimum(left * beside, fetching) + np.maximum(left - fetching / beside, 0) * alone
    cpu = np.maximum(cpu - _LEAD_SECONDS * (taken == 0), cpu / 3)
    seconds = np.maximum(cpu + _START_SECONDS * (left > 0), fetching + _START_SECONDS * (taken > 0))
    return np.where(left < 0, np.inf, seconds * (1 + _LEAST_GAIN * (taken > 0))).argmin(1).astype(np.int32)


def copy_cost(costs: Costs) -> float:
    """The CPU's time, in misses, that one expert's copy takes by sharing the RAM."""
    return max(_LEAST_COPY_COST, costs.link * (1 / costs.alone - 1 / costs.cpu[0]))
