"""The row-by-row steps of a decoder layer: the residual sum, norms, gates and copies. All on float32."""

import math

import numpy as np

from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import filled, floats, record
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.pool import Stage

_NORM, _norm_at = record("residual delta second weight out width", "delta_scale epsilon")
_VIEWS, _views_at = record("source target count width source_row source_part target_row target_part flag", "epsilon")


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
    for address in (job.delta, job.second):
        residual, delta = floats(job.residual + offset), floats(address + offset)
        for i in range(job.width if address else 0):
            residual[i] += scale * delta[i]
    rms_norm(job.residual + offset, job.weight, job.out + offset, job.width, job.epsilon)
    return 0


def add_norm(
    residual: np.ndarray, deltas: list[np.ndarray], scale: float, weight: np.ndarray, epsilon: float, out: np.ndarray
) -> Stage:
    """residual += scale * each of up to two deltas, then out = its RMS norm times weight. All are contiguous."""
    arrays = {"residual": residual, "weight": weight, "out": out} | dict(zip(("delta", "second"), deltas, strict=False))
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    arguments = filled(_NORM, **addresses, width=len(weight), delta_scale=scale, epsilon=epsilon)
    return Stage(_add_norm, arguments, len(residual), arrays)


def views(source: np.ndarray, target: np.ndarray, **others: float) -> np.ndarray:
    """A record of two arrays [rows, parts, width], of which only the last axis must be contiguous."""
    names = "source_row", "source_part", "target_row", "target_part"
    strides = dict(zip(names, (*source.strides[:2], *target.strides[:2]), strict=True))
    sizes = {"count": target.shape[1], "width": target.shape[2]}
    return filled(_VIEWS, source=source.ctypes.data, target=target.ctypes.data, **strides, **sizes, **others)


@helper
def parts_at(record: int, row: int, part: int) -> tuple[int, int]:
    """The addresses of a source and a target in a record from `views`."""
    job = _views_at(record)
    source = job.source + row * job.source_row + part * job.source_part
    return source, job.target + row * job.target_row + part * job.target_part


@Kernel
def _copy(arguments: int, row: int, scratch: int) -> int:
    for part in range(_views_at(arguments).count):
        source, target = parts_at(arguments, row, part)
        for i in range(_views_at(arguments).width):
            floats(target)[i] = floats(source)[i]
    return 0


def copy(source: np.ndarray, target: np.ndarray) -> Stage:
    return Stage(_copy, views(source, target), len(source), (source, target))


@Kernel
def _norm(arguments: int, row: int, scratch: int) -> int:
    job = _views_at(arguments)
    for part in range(job.count):
        target = parts_at(arguments, row, part)[1]
        rms_norm(target, job.source, target, job.width, job.epsilon)
    return 0


def norm(x: np.ndarray, weight: np.ndarray, epsilon: float) -> Stage:
    """The RMS norm of each part of x [rows, parts, width], in place."""
    return Stage(_norm, views(weight[None, None], x, epsilon=epsilon), len(x), (x, weight))


@Kernel
def _gate(arguments: int, row: int, scratch: int) -> int:
    job, (source, target) = _views_at(arguments), parts_at(arguments, row, 0)
    for first in range(0, job.width, 16):
        count, line = min(16, job.width - first), scratch + 128
        for i in range(count):
            floats(line)[i] = floats(source)[first + i]
        v.store(line, (v.load(line) if job.flag else v.splat(1.0)) * v.sigmoid(v.load(line)))
        for i in range(count):
            floats(target)[first + i] *= floats(line)[i]
    return 0


def gate(x: np.ndarray, gates: np.ndarray, silu: bool) -> Stage:
    """Multiply x [rows, width] in place by the sigmoid, or the SiLU, of gates of that shape."""
    return Stage(_gate, views(gates[:, None], x[:, None], flag=silu), len(x), (x, gates))
