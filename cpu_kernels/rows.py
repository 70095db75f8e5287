"""The row-by-row steps of a decoder layer: the residual sum with its norm, and the choice of experts."""

import math

import numpy as np

from cpu_kernels.intrinsics import filled, floats, int32s, record
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.pool import Stage

_NORM, _norm_at = record("residual delta weight out width", "delta_scale epsilon")
_ROUTE, _route_at = record("logits ids weights experts top_k renormalize")
_COPY, _copy_at = record("source target width stride")


@helper
def rms_norm(source: int, weight: int, target: int, width: int, epsilon: float) -> None:
    values, squares = floats(source), np.float32(0)
    for i in range(width):
        squares += values[i] * values[i]
    factor = np.float32(1 / math.sqrt(squares / width + epsilon))
    for i in range(width):
        floats(target)[i] = values[i] * factor * floats(weight)[i]


@Kernel
def _add_norm(arguments: int, row: int, scratch: int) -> int:
    job = _norm_at(arguments)
    offset, scale = 4 * row * job.width, job.delta_scale
    if job.delta:
        residual, delta = floats(job.residual + offset), floats(job.delta + offset)
        for i in range(job.width):
            residual[i] += scale * delta[i]
    rms_norm(job.residual + offset, job.weight, job.out + offset, job.width, job.epsilon)
    return 0


def add_norm(
    residual: np.ndarray,
    delta: np.ndarray | None,
    delta_scale: float,
    weight: np.ndarray,
    epsilon: float,
    out: np.ndarray,
) -> Stage:
    """residual += delta_scale * delta, then out = its RMS norm times weight. All float32 and contiguous."""
    arguments = filled(
        _NORM,
        residual=residual.ctypes.data,
        delta=0 if delta is None else delta.ctypes.data,
        weight=weight.ctypes.data,
        out=out.ctypes.data,
        width=len(weight),
        delta_scale=delta_scale,
        epsilon=epsilon,
    )
    return Stage(_add_norm, arguments, len(residual), (residual, delta, weight, out))


@Kernel
def _route(arguments: int, row: int, scratch: int) -> int:
    job = _route_at(arguments)
    logits, shares = floats(job.logits + 4 * row * job.experts), floats(scratch + 128)
    ids, weights = int32s(job.ids + 4 * row * job.top_k), floats(job.weights + 4 * row * job.top_k)
    top, total, chosen = logits[0], 0.0, 0.0
    for expert in range(job.experts):
        top = max(top, logits[expert])
    for expert in range(job.experts):
        shares[expert] = math.exp(logits[expert] - top)
        total += shares[expert]
    for k in range(job.top_k):
        best = 0
        for expert in range(job.experts):
            if shares[expert] > shares[best]:
                best = expert
        ids[k], weights[k] = best, shares[best]
        chosen += shares[best]
        shares[best] = -1
    for k in range(job.top_k):
        weights[k] /= chosen if job.renormalize else total
    return 0


def route(logits: np.ndarray, renormalize: bool, ids: np.ndarray, weights: np.ndarray) -> Stage:
    """The largest softmax shares of float32 logits [tokens, experts], as int32 ids and float32 weights [tokens, k]."""
    arguments = filled(
        _ROUTE,
        logits=logits.ctypes.data,
        ids=ids.ctypes.data,
        weights=weights.ctypes.data,
        experts=logits.shape[1],
        top_k=ids.shape[1],
        renormalize=renormalize,
    )
    return Stage(_route, arguments, len(logits), (logits, ids, weights))


@Kernel
def _copy(arguments: int, row: int, scratch: int) -> int:
    job = _copy_at(arguments)
    for i in range(job.width):
        floats(job.target + row * job.stride)[i] = floats(job.source)[row * job.width + i]
    return 0


def copy(source: np.ndarray, target: np.ndarray) -> Stage:
    """From contiguous float32 rows to some columns of a wider array."""
    addresses = {"source": source.ctypes.data, "target": target.ctypes.data}
    arguments = filled(_COPY, **addresses, width=source.shape[1], stride=target.strides[0])
    return Stage(_copy, arguments, len(source), (source, target))
