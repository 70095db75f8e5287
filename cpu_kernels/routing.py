"""Chooses each token's experts from its router's logits."""

import math
from dataclasses import asdict, dataclass

import numpy as np

from cpu_kernels.intrinsics import filled, floats, int32s, record
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.pool import Stage

_ROUTE, _route_at = record("logits correction ids weights experts top_k renormalize sigmoid groups top_groups", "scale")
_OUT, _TAKEN = -1e38, -3e38


@dataclass(frozen=True)
class Routing:
    """A token takes the `top_k` experts of the highest score plus correction, within its best `top_groups` groups.

    A group counts as its best expert, or with `sigmoid` scores as its best two. The weights are the scores alone.
    """

    top_k: int
    renormalize: bool = True
    sigmoid: bool = False  # otherwise a softmax
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@helper
def _best(values: int, count: int) -> int:
    """After a NaN it is still an index."""
    best = 0
    for index in range(count):
        if floats(values)[index] > floats(values)[best]:
            best = index
    return best


@Kernel
def _route(arguments: int, row: int, scratch: int) -> int:
    job = _route_at(arguments)
    count, size = job.experts, job.experts // job.groups
    logits, shares, keys = floats(job.logits + 4 * row * count), floats(scratch + 128), scratch + 128 + 4 * count
    ids, weights = int32s(job.ids + 4 * row * job.top_k), floats(job.weights + 4 * row * job.top_k)
    top, total, chosen, worths = logits[_best(job.logits + 4 * row * count, count)], 0.0, 1e-20, keys + 4 * count
    for expert in range(count):
        shares[expert] = 1 / (1 + math.exp(-logits[expert])) if job.sigmoid else math.exp(logits[expert] - top)
        total += shares[expert]
        floats(keys)[expert] = shares[expert] + (floats(job.correction)[expert] if job.correction else 0)
    for group in range(job.groups if job.top_groups < job.groups else 0):
        first, second = _OUT, _OUT
        for expert in range(group * size, (group + 1) * size):
            first, second = max(first, floats(keys)[expert]), max(second, min(first, floats(keys)[expert]))
        floats(worths)[group] = -first - second * job.sigmoid
    for _ in range(job.groups - job.top_groups):
        worst = _best(worths, job.groups)
        floats(worths)[worst] = _TAKEN
        for expert in range(worst * size, (worst + 1) * size):
            floats(keys)[expert] = _OUT
    for k in range(job.top_k):
        best = _best(keys, count)
        ids[k], weights[k], floats(keys)[best] = best, shares[best], _TAKEN
        chosen += shares[best]
    for k in range(job.top_k):
        weights[k] *= job.scale / (chosen if job.renormalize else 1 if job.sigmoid else total)
    return 0


def route(
    logits: np.ndarray, routing: Routing, correction: np.ndarray | None, ids: np.ndarray, weights: np.ndarray
) -> Stage:
    """From float32 logits [tokens, experts] to int32 ids and float32 weights [tokens, top_k]."""
    arrays = {"logits": logits, "ids": ids, "weights": weights, "correction": correction}
    addresses = {name: array.ctypes.data for name, array in arrays.items() if array is not None}
    return Stage(_route, filled(_ROUTE, **addresses, **asdict(routing), experts=logits.shape[1]), len(logits), arrays)
