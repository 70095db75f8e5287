"""Gated linear attention: a short causal convolution, and then the gated delta rule on a state for each head.

A row of the input holds queries, keys and values (the channels of the convolution), then the output's gates, then each
value head's write strength and its time step. A run is one sequence's tokens in a pass, as five int32: its first token,
their count, its slot of state, and after how many of them to copy the state into which other slot, if that is over 0.
"""

import math
from typing import Any

import numpy as np

from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import filled, floats, int32s, record
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.pool import Stage

_JOB, _job_at = record(
    "x mixed out filters rates steps tails states runs positions width channels taps key_heads heads key_dim value_dim"
)
_CHANNELS = 256  # in a task


@helper
def _run(job: Any, index: int) -> tuple[int, int, int, int, int, bool]:
    run = int32s(job.runs + 20 * index)
    return run[0], run[1], run[2], run[3], run[4], int32s(job.positions)[run[0]] == 0


@helper
def _copy(source: int, target: int, count: int) -> None:
    for i in range(count):
        floats(target)[i] = floats(source)[i] if source else 0


@Kernel
def _convolve(arguments: int, task: int, scratch: int) -> int:
    job = _job_at(arguments)
    parts, kept = (job.channels + _CHANNELS - 1) // _CHANNELS, job.taps - 1
    first, count, slot, mark, spare, fresh = _run(job, task // parts)
    start, line = task % parts * _CHANNELS, scratch + 128
    size, past = min(_CHANNELS, job.channels - start), line + 4 * _CHANNELS
    tails, inputs = job.tails + 4 * start, job.x + 4 * (first * job.width + start)
    for tap in range(kept):
        _copy(0 if fresh else tails + 4 * (slot * kept + tap) * job.channels, past + 4 * tap * _CHANNELS, size)
    for token in range(count):
        _copy(0, line, _CHANNELS)
        for tap in range(job.taps):
            at, taps = token + tap - kept, floats(job.filters + 4 * (tap * job.channels + start))
            source = floats(inputs + 4 * at * job.width if at >= 0 else past + 4 * (at + kept) * _CHANNELS)
            for i in range(size):
                floats(line)[i] += source[i] * taps[i]
        for address in range(line, line + 4 * size, 64):
            v.store(address, v.load(address) * v.sigmoid(v.load(address)))
        _copy(line, job.mixed + 4 * ((first + token) * job.channels + start), size)
    for end, target in ((count, slot), (mark, spare)):
        for tap in range(kept if end > 0 else 0):
            at = end + tap - kept
            origin = inputs + 4 * at * job.width if at >= 0 else past + 4 * (at + kept) * _CHANNELS
            _copy(origin, tails + 4 * (target * kept + tap) * job.channels, size)
    return 0


@helper
def _dot(a: int, b: int, count: int) -> Any:
    total = np.float32(0)
    for i in range(count):
        total += floats(a)[i] * floats(b)[i]
    return total


@Kernel
def _delta_rule(arguments: int, task: int, scratch: int) -> int:
    job = _job_at(arguments)
    first, count, slot, mark, spare, fresh = _run(job, task // job.heads)
    head, keys, size = task % job.heads, job.key_dim, job.value_dim
    state, read, found = (
        job.states + 4 * (slot * job.heads + head) * keys * size,
        scratch + 128,
        scratch + 128 + 4 * size,
    )
    if fresh:
        _copy(0, state, keys * size)
    for token in range(first, first + count):
        row, extras = (
            job.mixed + 4 * token * job.channels,
            floats(job.x + 4 * ((token + 1) * job.width - 2 * job.heads)),
        )
        query = row + 4 * keys * (head // (job.heads // job.key_heads))
        key, value = query + 4 * keys * job.key_heads, floats(row + 4 * (2 * keys * job.key_heads + head * size))
        step, key_scale = extras[job.heads + head] + floats(job.steps)[head], 1 / math.sqrt(_dot(key, key, keys) + 1e-6)
        fade = np.float32(math.exp(floats(job.rates)[head] * (max(step, 0) + math.log1p(math.exp(-abs(step))))))
        strength, out = (
            key_scale / (1 + math.exp(-extras[head])),
            floats(job.out + 4 * (token * job.heads + head) * size),
        )
        _copy(0, read, 2 * size)
        for k in range(keys):
            cells, weight = floats(state + 4 * k * size), floats(key)[k]
            for i in range(size):
                floats(read)[i] += cells[i] * weight
        for i in range(size):
            floats(read)[i] = (value[i] - floats(read)[i] * np.float32(fade * key_scale)) * np.float32(strength)
        for k in range(keys):
            cells, weight, asked = floats(state + 4 * k * size), floats(key)[k], floats(query)[k]
            for i in range(size):
                cells[i] = cell = cells[i] * fade + floats(read)[i] * weight
                floats(found)[i] += cell * asked
        scale = np.float32(1 / math.sqrt((_dot(query, query, keys) + 1e-6) * keys))
        for i in range(size):
            out[i] = floats(found)[i] * scale
        if token + 1 - first == mark:
            _copy(state, job.states + 4 * (spare * job.heads + head) * keys * size, keys * size)
    return 0


def recur(**arrays: np.ndarray) -> list[Stage]:
    """All are float32 but the last two. A sequence that is at position 0 starts from an empty state.

    x, mixed, out    [tokens, ...]: the input, scratch for the channels, and heads * value_dim outputs
    filters          [taps, channels]
    rates, steps     [heads]: -exp(A_log), and the time step's bias
    tails, states    [slots, taps - 1, channels] and [slots, heads, key_dim, value_dim]
    runs, positions  [count, 5] and [tokens]
    """
    (taps, channels), (_, heads, key_dim, value_dim) = arrays["filters"].shape, arrays["states"].shape
    sizes = {"taps": taps, "channels": channels, "heads": heads, "key_dim": key_dim, "value_dim": value_dim}
    sizes |= {"width": arrays["x"].shape[1], "key_heads": (channels - heads * value_dim) // (2 * key_dim)}
    job, runs = filled(_JOB, **sizes, **{name: a.ctypes.data for name, a in arrays.items()}), len(arrays["runs"])
    return [Stage(_convolve, job, runs * -(-channels // _CHANNELS), arrays), Stage(_delta_rule, job, runs * heads)]
