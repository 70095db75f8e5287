"""Low-rank updates. One is bfloat16: A [rank, inputs], then B transposed [rank, outputs], both padded to blocks."""

import numpy as np

from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import filled, floats, int32s, record
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.layout import BLOCK, PANEL
from cpu_kernels.pool import Stage

_JOB, _job_at = record("x out updates choices last rank inputs outputs stride")


@helper
def padded(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK * BLOCK


@helper
def shrink(update: int, rank: int, row: int, inputs: int, line: int, target: int) -> None:
    """target[:rank] = A times a float32 row. `line` is scratch for that row."""
    for i in range(padded(inputs)):
        floats(line)[i] = floats(row)[i] if i < inputs else 0
    for r in range(rank):
        sums = v.splat(0.0)
        for i in range(0, padded(inputs), 16):
            sums = sums + v.load_bf16(update + 2 * (r * padded(inputs) + i)) * v.load(line + 4 * i)
        floats(target)[r] = v.total(sums)


@helper
def expand(update: int, rank: int, shrunk: int, inputs: int, outputs: int, panel: int, target: int) -> None:
    """Add one panel of B times what `shrink` gave to 32 floats."""
    low, high = v.load(target), v.load(target + 64)
    for r in range(rank):
        at, share = (
            update + 2 * (rank * padded(inputs) + r * padded(outputs) + panel * PANEL),
            v.splat(floats(shrunk)[r]),
        )
        low, high = low + share * v.load_bf16(at), high + share * v.load_bf16(at + 32)
    v.store(target, low)
    v.store(target + 64, high)


@Kernel
def _add(arguments: int, row: int, scratch: int) -> int:
    job = _job_at(arguments)
    choice, sums, shrunk = int32s(job.choices)[min(row, job.last)], scratch + 128, scratch + 256
    if choice >= 0:
        update, out = job.updates + choice * job.stride, floats(job.out + 4 * row * job.outputs)
        shrink(update, job.rank, job.x + 4 * row * job.inputs, job.inputs, shrunk + 4 * job.rank, shrunk)
        for panel in range(padded(job.outputs) // PANEL):
            v.store(sums, v.splat(0.0))
            v.store(sums + 64, v.splat(0.0))
            expand(update, job.rank, shrunk, job.inputs, job.outputs, panel, sums)
            for i in range(min(PANEL, job.outputs - panel * PANEL)):
                out[panel * PANEL + i] += floats(sums)[i]
    return 0


def add(x: np.ndarray, updates: np.ndarray, rank: int, choices: np.ndarray, out: np.ndarray) -> Stage:
    """out[t] += updates[choices[t]] of x[t], unless that choice is -1. The last choice stands for all later rows."""
    arrays = {"x": x, "out": out, "updates": updates, "choices": choices}
    sizes = {"inputs": x.shape[1], "outputs": out.shape[1], "stride": updates.strides[0], "last": len(choices) - 1}
    return Stage(
        _add, filled(_JOB, **{k: a.ctypes.data for k, a in arrays.items()}, **sizes, rank=rank), len(x), arrays
    )
