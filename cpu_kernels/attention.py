"""Causal attention over a paged cache whose pages are packed bfloat16 matrices, so the matmul microkernel runs it.

For one key-value head, a page of 64 positions holds, with D the head size padded to a multiple of 32:

    keys    2 panels of 32 positions by D inputs
    values  D / 32 panels of 32 outputs by 64 positions
"""

from typing import Any

import numpy as np

from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import call3, call6, filled, floats, int32s, int64s, record, uint16s
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.layout import BLOCK, PANEL, Format, Layout, ceil_div
from cpu_kernels.matmul import describe, matrix_at
from cpu_kernels.pool import Pool, Stage
from cpu_kernels.rows import rms_norm

PAGE = 64
MAX_ROWS = 256  # tokens of a span times the heads of a group
_JOB, _job_at = record(
    "qkv out cache rope q_norm k_norm sinks positions sequences page_table spans "
    "matrix heads kv_heads head_dim rotary group table_width window span_count",
    "scale epsilon",
)
_MASKED = -1e30


def group_size(heads: int, kv_heads: int) -> int:
    return max(size for size in range(1, 17) if heads // kv_heads % size == 0)


def page_bytes(kv_heads: int, head_dim: int) -> int:
    return kv_heads * 2 * PAGE * ceil_div(head_dim, BLOCK) * BLOCK * 2


@helper
def _page(job: Any, token: int, index: int, head: int) -> int:
    page = int32s(job.page_table)[int32s(job.sequences)[token] * job.table_width + index]
    return job.cache + (page * job.kv_heads + head) * 4 * PAGE * BLOCK * matrix_at(job.matrix).blocks


@Kernel
def _rotate_and_store(arguments: int, token: int, scratch: int) -> int:
    job = _job_at(arguments)
    size, half, padded = job.head_dim, job.rotary // 2, matrix_at(job.matrix).blocks * BLOCK
    position = int32s(job.positions)[token]
    row, turns = job.qkv + 4 * token * (job.heads + 2 * job.kv_heads) * size, floats(job.rope + 8 * position * half)
    for head in range(job.heads + job.kv_heads):
        at = row + 4 * head * size
        if job.q_norm:
            rms_norm(at, job.q_norm if head < job.heads else job.k_norm, at, size, job.epsilon)
        x = floats(at)
        for i in range(half):
            x[i], x[half + i] = (
                x[i] * turns[i] - x[half + i] * turns[half + i],
                x[half + i] * turns[i] + x[i] * turns[half + i],
            )

    slot, line, halves = position % PAGE, scratch + 128, scratch + 128 + 4 * padded
    for head in range(2 * job.kv_heads):
        for i in range(padded):
            floats(line)[i] = floats(row)[(job.heads + head) * size + i] if i < size else 0
        for i in range(0, padded, 16):
            v.store_bf16(halves + 2 * i, v.load(line + 4 * i))
        page = _page(job, token, position // PAGE, head % job.kv_heads)
        if head < job.kv_heads:
            keys = int32s(page + slot // PANEL * 2 * PANEL * padded + slot % PANEL * 4)
            for pair in range(padded // 2):
                keys[pair * PANEL] = int32s(halves)[pair]
        else:
            values = uint16s(page + 2 * PAGE * padded + slot // 2 * 4 * PANEL + slot % 2 * 2)
            for i in range(padded):
                values[i // PANEL * PAGE * PANEL + i % PANEL * 2] = uint16s(halves)[i]
    return 0


@Kernel
def _attend(arguments: int, task: int, scratch: int) -> int:
    """One span and a group of heads that share a key-value head, page by page, with a running softmax."""
    job = _job_at(arguments)
    matrix, size, group = matrix_at(job.matrix), job.head_dim, job.group
    head, span = task // job.span_count, task % job.span_count
    first, tokens = int32s(job.spans)[2 * span], int32s(job.spans)[2 * span + 1]
    rows, blocks, start = tokens * group, matrix.blocks, int32s(job.positions)[first]
    padded = blocks * BLOCK
    query_table, share_table, line = scratch + 128, scratch + 128 + 8 * MAX_ROWS, scratch + 128 + 16 * MAX_ROWS
    peaks = line + 4 * max(padded, PAGE)
    fades, totals = peaks + 4 * MAX_ROWS, peaks + 8 * MAX_ROWS
    scores = totals + 64 * rows
    shares = scores + 4 * PAGE * rows
    queries = shares + 4 * PAGE * rows
    sums = queries + 4 * padded * rows

    for row in range(rows):
        query = floats(
            job.qkv + 4 * size * ((first + row // group) * (job.heads + 2 * job.kv_heads) + head * group + row % group)
        )
        for i in range(padded):
            floats(line)[i] = query[i] * job.scale if i < size else 0
            floats(sums)[row * padded + i] = 0
        int64s(query_table)[row] = queries + row * blocks * matrix.block_bytes
        int64s(share_table)[row] = shares + row * 2 * matrix.block_bytes
        call3(matrix.encode, line, int64s(query_table)[row], blocks)
        floats(peaks)[row] = _MASKED / 2
        v.store(totals + 64 * row, v.splat(0.0))
        if job.sinks:  # a score with no value
            floats(peaks)[row], floats(totals + 64 * row)[0] = floats(job.sinks)[head * group + row % group], 1

    for index in range(max(0, start - job.window + 1) // PAGE, (start + tokens - 1) // PAGE + 1):
        page, upper = _page(job, first, index, head * group * job.kv_heads // job.heads), scores + 4 * PANEL * rows
        call6(matrix.dot, page, query_table, rows, scores, blocks, blocks)
        call6(matrix.dot, page + 2 * PANEL * padded, query_table, rows, upper, blocks, blocks)
        for row in range(rows):
            low, high, last = scores + 4 * PANEL * row, upper + 4 * PANEL * row, start + row // group - index * PAGE
            if last < PAGE - 1 or last >= job.window:
                for i in range(PAGE):
                    if i > last or i <= last - job.window:
                        floats(low if i < PANEL else high)[i % PANEL] = _MASKED
            a, b, c, d = v.load(low), v.load(low + 64), v.load(high), v.load(high + 64)
            peak = max(floats(peaks)[row], v.largest(v.maximum(v.maximum(a, b), v.maximum(c, d))))
            fade, top = v.exp(v.splat(floats(peaks)[row] - peak)), v.splat(peak)
            floats(peaks)[row], floats(fades)[row] = peak, v.largest(fade)
            a, b, c, d = v.exp(a - top), v.exp(b - top), v.exp(c - top), v.exp(d - top)
            v.store(totals + 64 * row, v.load(totals + 64 * row) * fade + a + b + c + d)
            v.store(line, a)
            v.store(line + 64, b)
            v.store(line + 128, c)
            v.store(line + 192, d)
            call3(matrix.encode, line, int64s(share_table)[row], 2)
        for block in range(blocks):
            call6(matrix.dot, page + 2 * PAGE * (padded + block * PANEL), share_table, rows, scores, 2, 2)
            for row in range(rows):
                target, fade = sums + 4 * (row * padded + block * PANEL), v.splat(floats(fades)[row])
                v.store(target, v.load(target) * fade + v.load(scores + 4 * PANEL * row))
                v.store(target + 64, v.load(target + 64) * fade + v.load(scores + 4 * PANEL * row + 64))

    for row in range(rows):
        out = floats(job.out + 4 * size * ((first + row // group) * job.heads + head * group + row % group))
        inverse = np.float32(1) / v.total(v.load(totals + 64 * row))
        for i in range(size):
            out[i] = floats(sums)[row * padded + i] * inverse
    return 0


def attention(
    pool: Pool, heads: int, kv_heads: int, scale: float, window: int, epsilon: float, **arrays: np.ndarray
) -> list[Stage]:
    """Normalize and rotate queries and keys in place, add keys and values to the cache, and attend.

    qkv             [tokens, (heads + 2 * kv_heads) * head_dim]  float32, as is out [tokens, heads * head_dim]
    cache           [pages, page_bytes]    uint8, zeroed at first
    rope            [positions, rotary]    float32: cosines, then sines, for the start of each head
    q_norm, k_norm  [head_dim]             float32, optional, as are sinks [heads]
    positions       [tokens]               int32, as are sequences [tokens] and page_table [sequences, pages]
    spans           [count, 2]             int32: first token and length of runs of neighbouring positions

    A token sees the last `window` positions, its own included.
    """
    head_dim, spans, group = arrays["out"].shape[1] // heads, len(arrays["spans"]), group_size(heads, kv_heads)
    arguments = filled(
        _JOB,
        matrix=describe(Layout(Format("bfloat16"), PAGE, head_dim), pool.isa).ctypes.data,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rotary=arrays["rope"].shape[1],
        group=group,
        table_width=arrays["page_table"].shape[1],
        window=window,
        span_count=spans,
        scale=scale,
        epsilon=epsilon,
        **{name: array.ctypes.data for name, array in arrays.items()},
    )
    return [
        Stage(_rotate_and_store, arguments, len(arrays["qkv"]), arrays),
        Stage(_attend, arguments, spans * heads // group),
    ]
