"""Causal attention over a paged cache [pages, kv_heads, 2, 64, head_dim], with the query and key norms and RoPE.

A program serves all query heads of one key-value head, so a page is read once for the group. In a decode step the
pages are split among programs, and a second kernel merges their parts.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain, target

PAGE = tl.constexpr(64)
_MOST_SPLITS = 64  # of one token's pages


class Inputs(NamedTuple):
    qkv: Tensor  # [tokens, (heads + 2 * kv_heads) * head_dim]
    cache: Tensor  # zeroed at first, since masked positions are still multiplied
    rope: Tensor  # float32 [positions, rotary]: cosines, then sines
    positions: Tensor  # int32 [tokens]
    sequences: Tensor  # int32 [tokens]: rows of the page table
    page_table: Tensor  # int32 [sequences, pages]


@triton.jit
def cached(values: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """A cache of int8 holds FP8, which Ampere cannot convert by itself. Values past 448 saturate."""
    if cache.dtype.element_ty == tl.int8:
        bits = (tl.clamp(values.to(tl.float32), -448.0, 448.0) / 256).to(tl.float16).to(tl.int16, bitcast=True)
        values = (((bits & 0x7FFF) + 0x3F + ((bits >> 7) & 1)) >> 7 | (bits >> 8) & 0x80).to(tl.int8)
    return values


@triton.jit
def uncached(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if values.dtype == tl.int8:
        values = (((values.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True) * 256).to(TYPE)
    return values


@triton.jit
def rotated(
    heads: tl.tensor, turns: tl.tensor, norm: tl.tensor, epsilon: tl.tensor, present: tl.tensor, DIM: tl.constexpr,
    ROTARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows of float32, from a column of pointers to heads and one of pointers to their rows of the RoPE table."""
    lanes = tl.arange(0, max(16, triton.next_power_of_2(DIM)))[None, :]
    partners, turning = (lanes + ROTARY // 2) % ROTARY, present & (lanes < ROTARY)
    x = tl.load(heads + lanes, mask=present & (lanes < DIM), other=0.0).to(tl.float32)
    y = tl.load(heads + partners, mask=turning, other=0.0).to(tl.float32)
    cos = tl.load(turns + lanes % (ROTARY // 2), mask=turning, other=1.0)
    sin = tl.load(turns + lanes % (ROTARY // 2) + ROTARY // 2, mask=turning, other=0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + epsilon)
        x *= factor * tl.load(norm + lanes, mask=lanes < DIM, other=0.0)
        y *= factor * tl.load(norm + partners)
    return x * cos + tl.where(lanes < ROTARY // 2, -y, y) * sin


@triton.jit
def _store(
    a: Inputs, token: tl.tensor, head: tl.tensor, norm: tl.tensor, epsilon: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr,
) -> None:  # fmt: skip
    """`head` is a column of key-value heads."""
    position, lanes = tl.load(a.positions + token), tl.arange(0, max(16, triton.next_power_of_2(DIM)))[None, :]
    page = tl.load(a.page_table + tl.load(a.sequences + token) * table_width + position // PAGE).to(tl.int64)
    source = a.qkv + (token.to(tl.int64) * (HEADS + 2 * KV_HEADS) + HEADS + head) * DIM
    slots, mask = (
        a.cache + ((page * KV_HEADS + head) * 2 * PAGE + position % PAGE) * DIM + lanes,
        (head < KV_HEADS) & (lanes < DIM),
    )
    values = tl.load(source + KV_HEADS * DIM + lanes, mask=mask)
    keys = rotated(source, a.rope + position * ROTARY + head * 0, norm, epsilon, head < KV_HEADS, DIM, ROTARY)
    tl.store(slots, cached(keys, a.cache), mask=mask)
    tl.store(slots + PAGE * DIM, cached(values, a.cache), mask=mask)


@triton.jit(do_not_specialize=["table_width"])
def _store_all(
    a: Inputs, norm: tl.tensor, epsilon: tl.tensor, table_width: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr,
) -> None:  # fmt: skip
    heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
    _store(a, tl.program_id(0), heads, norm, epsilon, table_width, HEADS, KV_HEADS, DIM, ROTARY)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, sizes: tl.tensor, out: tl.tensor, splits: tl.tensor, DIM: tl.constexpr, MOST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A head has `splits` parts, each with the log2 of its total weight. A part with no pages is not written."""
    each, lanes = tl.arange(0, MOST)[:, None], tl.arange(0, triton.next_power_of_2(DIM))
    at = tl.program_id(0) * splits + each
    await_inputs(CHAINED)
    logs = tl.load(sizes + at, mask=each < splits, other=-float("inf"))
    values = tl.load(parts + at * DIM + lanes, mask=(each < splits) & (lanes < DIM))
    shares = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(tl.where(shares == 0, 0.0, values * shares), 0) / tl.sum(shares)
    tl.store(out + tl.program_id(0) * DIM + lanes, merged, mask=lanes < DIM)


@triton.jit(do_not_specialize=["table_width", "window"])
def _attend(
    a: Inputs, spans: tl.tensor, out: tl.tensor, sizes: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor,
    sinks: tl.tensor, epsilon: tl.tensor, scale: tl.tensor, table_width: tl.tensor, window: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Without `spans`, each token is of another sequence: its key and value are stored here, and `out` takes parts."""
    await_inputs(CHAINED)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = max(16, triton.next_power_of_2(DIM))
    TYPE: tl.constexpr = a.qkv.dtype.element_ty  # type: ignore[attr-defined]
    span = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # the longest first
    head, split, splits = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.num_programs(1)
    if spans is None:
        first, count = span, 1
    else:
        first, count = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
    start, pages = tl.load(a.positions + first), a.page_table + tl.load(a.sequences + first) * table_width
    low, high = tl.maximum(start - window + 1, 0) // PAGE, (start + count - 1) // PAGE + 1
    rows, lanes, slots = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :], tl.arange(0, PAGE)
    token, query, place = (first + rows // GROUP).to(tl.int64), head * GROUP + rows % GROUP, start + rows // GROUP
    present, part = rows < count * GROUP, (token * HEADS + query) * splits + split
    if spans is None:
        share, end = tl.cdiv(high - low, splits), high
        low, high = low + split * share, tl.minimum(low + (split + 1) * share, end)
        if low >= high:
            tl.store(sizes + part, -float("inf"), mask=present)
            return
        if high == end:
            column = head + tl.zeros((1, 1), tl.int32)
            _store(a, first, column, k_norm, epsilon, table_width, HEADS, KV_HEADS, DIM, ROTARY)

    source = a.qkv + (token * (HEADS + 2 * KV_HEADS) + query) * DIM
    q = rotated(source, a.rope + place * ROTARY, q_norm, epsilon, present, DIM, ROTARY).to(TYPE)
    tl.debug_barrier()  # the new key and value are visible past it

    peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a score with no value, which one part counts
        peak = tl.load(sinks + head * GROUP + tl.arange(0, ROWS) % GROUP) * 1.4426950408889634
        total += (split == 0).to(tl.float32)
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for index in range(low, high):
        keys = (
            a.cache
            + (tl.load(pages + index).to(tl.int64) * KV_HEADS + head) * (2 * PAGE * DIM)
            + slots[:, None] * DIM
            + lanes
        )
        scores = tl.dot(q, uncached(tl.load(keys, mask=lanes < DIM, other=0), TYPE).T) * scale
        age = (place - index * PAGE) - slots[None, :]
        scores = tl.where(age.to(tl.uint32, bitcast=True) < window, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade, shares = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        values = uncached(tl.load(keys + PAGE * DIM, mask=lanes < DIM, other=0), TYPE)
        sums = tl.dot(shares.to(values.dtype), values, sums * fade[:, None])
        peak, total = higher, total * fade + tl.sum(shares, 1)

    tl.store(out + part * DIM + lanes, sums / tl.maximum(total, 1e-30)[:, None], mask=present & (lanes < DIM))
    if spans is None:
        tl.store(sizes + part, (peak + tl.log2(total))[:, None], mask=present)


def span_rows(head_dim: int, device: torch.device) -> int:
    """The most tokens of a span, times the query heads of a key-value head."""
    return 128 if head_dim <= 128 and target(device).shared_bytes > 128 << 10 else 64


def splits(programs: int, device: torch.device) -> int:
    """Into how many parts to cut each token's pages, so that this many programs become enough to fill the GPU."""
    return max(1, min(_MOST_SPLITS, target(device).processors // programs))


def merge(parts: Tensor, sizes: Tensor, out: Tensor) -> None:
    _merge[(len(parts),)](parts, sizes, out, *parts.shape[1:], _MOST_SPLITS, num_warps=4, **chain(out.device))


def attention(
    a: Inputs,
    spans: Tensor | None,
    norms: Sequence[Tensor],
    sinks: Tensor | None,
    epsilon: float,
    scale: float,
    window: int,
) -> Tensor:
    """Add keys and values to the cache, and attend: [tokens, heads * head_dim].

    spans  int32 [count, 2]: first token and length of runs of neighbouring positions. None if each token is of a
           different sequence. A token sees the last `window` positions, its own included.
    norms  the weights of the query and key norms, or empty
    """
    (tokens, columns), (_, kv_heads, _, _, dim), device = a.qkv.shape, a.cache.shape, a.qkv.device
    heads, width, table_width = columns // dim - 2 * kv_heads, triton.next_power_of_2(dim), a.page_table.shape[1]
    out, group = a.qkv.new_empty(tokens, heads * dim), triton.next_power_of_2(heads // kv_heads)
    (q_norm, k_norm), shape = norms or (None, None), (heads, kv_heads, dim, a.rope.shape[1])
    if spans is None:
        count = splits(tokens * kv_heads, device)
        grid, rows = (tokens * kv_heads, count), max(16, group)
        parts, sizes = a.rope.new_empty(tokens * heads, count, dim), a.rope.new_empty(tokens * heads, count)
    else:
        grid, rows, parts, sizes = (len(spans) * kv_heads, 1), span_rows(dim, device), out, None
        _store_all[(tokens,)](a, k_norm, epsilon, table_width, *shape)
    stages = max(1, min(5, (target(device).shared_bytes - 2 * rows * width) // (256 * width)))
    tensors = a, spans, parts, sizes, q_norm, k_norm, sinks
    numbers = epsilon, scale * math.log2(math.e), table_width, window, *shape, rows
    _attend[grid](*tensors, *numbers, num_warps=8 if rows == 128 else 4, num_stages=stages, **chain(device))
    if sizes is not None:
        merge(parts, sizes, out)
    return out
