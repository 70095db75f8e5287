"""Sparse attention over paged caches of plain rows. hybrid_moe/backends/ops/sparse.py defines each step.

A program serves one token, and reads its count of rows from the token's position. So one CUDA graph suits any length,
and costs no more than that length needs. Arguments may be views of which only the last axis is contiguous.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels import attention
from gpu_kernels.attention import PAGE, from_cache_type, to_cache_type
from gpu_kernels.target import await_inputs, chain, target

_PLACES = ["page_table", "table_width", "positions", "sequences"]  # see `attention.BATCH_ARGUMENTS`
_LOG2_E = tl.constexpr(1.4426950408889634)
_SIGN = tl.constexpr(-(2**31))
_SCORED_ROWS = tl.constexpr(64)  # in a tile
_MAX_SCORES = 8 << 20  # that exist at once


class Paged(NamedTuple):
    """A cache [pages, rows, width] with a row for each `ratio` tokens, and where the tokens of a pass belong in it."""

    rows: Tensor
    ratio: int
    page_table: Tensor
    positions: Tensor
    sequences: Tensor

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int, Tensor, Tensor]:
        return self.rows, self.page_table, self.page_table.shape[1], self.positions, self.sequences


class Source(NamedTuple):
    """The rows that tokens attend to: the last `window`, or selected blocks and the rows after the last block."""

    cache: Paged
    window: int
    selection: Tensor | None
    block: int


@triton.jit
def _row_pointers(
    cache: tl.tensor, pages: tl.tensor, rows: tl.tensor, present: tl.tensor, RATIO: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """`pages` is a sequence's row of the page table."""
    PAGE_ROWS: tl.constexpr = (PAGE + RATIO - 1) // RATIO
    page = tl.load(pages + ((rows + 1) * RATIO - 1) // PAGE, mask=present, other=0).to(tl.int64)
    return cache + (page * PAGE_ROWS + rows % PAGE_ROWS) * WIDTH


@triton.jit(do_not_specialize=["positions"])
def _rotate(
    x: tl.tensor, positions: tl.tensor, table: tl.tensor, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, INVERSE: tl.constexpr, RATIO: tl.constexpr,
    PROGRAM_HEADS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    token = tl.program_id(0)
    heads = tl.program_id(1) * PROGRAM_HEADS + tl.arange(0, PROGRAM_HEADS)[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    mask = (heads < HEADS) & (pairs < HALF)
    turns = table + tl.load(positions + token) // RATIO * RATIO * (2 * HALF) + pairs
    cos = tl.load(turns, mask=pairs < HALF)
    sin = tl.load(turns + HALF, mask=pairs < HALF)
    if INVERSE:
        sin = -sin
    firsts = x + token.to(tl.int64) * TOKEN_STRIDE + heads * HEAD_STRIDE + (2 * pairs if INTERLEAVED else pairs)
    seconds = firsts + (1 if INTERLEAVED else HALF)
    first = tl.load(firsts, mask=mask).to(tl.float32)
    second = tl.load(seconds, mask=mask).to(tl.float32)
    tl.debug_barrier()  # a small tile is held by several threads at once
    tl.store(firsts, first * cos - second * sin, mask=mask)
    tl.store(seconds, second * cos + first * sin, mask=mask)


def rotate(x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, inverse: bool, ratio: int) -> None:
    tokens, heads, rotary = x.shape
    shape = x.stride(0), x.stride(1), heads, rotary // 2
    program_heads = 4 if target(x.device).native else triton.next_power_of_2(heads)  # a pair or so for each thread
    grid = tokens, triton.cdiv(heads, program_heads)
    _rotate[grid](x, positions, table, *shape, interleaved, inverse, ratio, program_heads, **chain(x.device))


@triton.jit(do_not_specialize=_PLACES)
def _store(
    cache: tl.tensor, page_table: tl.tensor, table_width: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    x: tl.tensor, TOKEN_STRIDE: tl.constexpr, RATIO: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    token = tl.program_id(0)
    length = tl.load(positions + token) + 1
    if length % RATIO != 0:
        return
    pages = page_table + tl.load(sequences + token) * table_width
    lanes = tl.arange(0, triton.next_power_of_2(WIDTH))
    values = tl.load(x + token.to(tl.int64) * TOKEN_STRIDE + lanes, mask=lanes < WIDTH)
    row = _row_pointers(cache, pages, length // RATIO - 1, length > 0, RATIO, WIDTH)
    tl.store(row + lanes, to_cache_type(values, cache), mask=lanes < WIDTH)


def store(x: Tensor, cache: Paged) -> None:
    _store[(len(x),)](*cache.arguments, x, x.stride(0), cache.ratio, x.shape[1], **chain(x.device))


@triton.jit(do_not_specialize=_PLACES)
def _pool(
    cache: tl.tensor, page_table: tl.tensor, table_width: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    bias: tl.tensor, out: tl.tensor, ROW_WIDTH: tl.constexpr, WIDTH: tl.constexpr, RATIO: tl.constexpr,
    MEMBERS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """MEMBERS is RATIO, or twice that if groups overlap."""
    await_inputs(CHAINED)
    token = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = out + token.to(tl.int64) * WIDTH + columns
    length = tl.load(positions + token) + 1
    if length % RATIO != 0:
        tl.store(outputs, 0.0, mask=columns < WIDTH)
        return
    members = tl.arange(0, MEMBERS)[:, None]
    rows = length - MEMBERS + members
    mask = (rows >= 0) & (columns < WIDTH)[None, :]
    lanes = members // RATIO * WIDTH + columns[None, :]
    pages = page_table + tl.load(sequences + token) * table_width
    pointers = _row_pointers(cache, pages, rows, rows >= 0, 1, ROW_WIDTH) + lanes
    values = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    if bias is None:
        pooled = tl.sum(values, 0) / RATIO
    else:
        gates = tl.load(pointers + ROW_WIDTH // 2, mask=mask, other=0.0).to(tl.float32)
        gates += tl.load(bias + members % RATIO * (ROW_WIDTH // 2) + lanes, mask=mask, other=0.0)
        gates = tl.where(rows >= 0, gates, -float("inf"))
        shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
        pooled = tl.sum(values * shares, 0) / tl.sum(shares, 0)
    tl.store(outputs, pooled, mask=columns < WIDTH)


def pool(cache: Paged, ratio: int, bias: Tensor | None, overlap: bool, out: Tensor) -> None:
    tokens, width = out.shape
    members = 2 * ratio if overlap else ratio
    columns = min(triton.next_power_of_2(width), 4096 // members)
    sizes = cache.rows.shape[2], width, ratio, members, columns
    _pool[tokens, triton.cdiv(width, columns)](*cache.arguments, bias, out, *sizes, **chain(out.device))


@triton.jit(do_not_specialize=[*_PLACES, "first_token", "capacity"])
def _score(
    cache: tl.tensor, page_table: tl.tensor, table_width: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    queries: tl.tensor, weights: tl.tensor, scores: tl.tensor, first_token: tl.tensor, capacity: tl.tensor,
    TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, WEIGHT_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, RATIO: tl.constexpr, COUNT: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    token = (first_token + tl.program_id(0)).to(tl.int64)
    row_count = (tl.load(positions + token) + 1) // RATIO
    if row_count <= COUNT:
        return
    heads = tl.arange(0, max(16, triton.next_power_of_2(HEADS)))[:, None]
    lanes = tl.arange(0, max(16, triton.next_power_of_2(WIDTH)))[None, :]
    query_pointers = queries + token * TOKEN_STRIDE + heads * HEAD_STRIDE + lanes
    query = tl.load(query_pointers, mask=(heads < HEADS) & (lanes < WIDTH), other=0.0)
    if weights is not None:
        head_weights = tl.load(weights + token * WEIGHT_STRIDE + heads, mask=heads < HEADS, other=0.0).to(tl.float32)
    pages = page_table + tl.load(sequences + token) * table_width
    for tile in range(tl.program_id(1), tl.cdiv(row_count, _SCORED_ROWS), tl.num_programs(1)):
        rows = tile * _SCORED_ROWS + tl.arange(0, _SCORED_ROWS)
        present = rows < row_count
        key_pointers = _row_pointers(cache, pages, rows, present, RATIO, WIDTH)[:, None] + lanes
        keys = tl.load(key_pointers, mask=present[:, None] & (lanes < WIDTH), other=0.0)
        by_head = tl.maximum(tl.dot(query, keys.T), 0.0)
        if weights is not None:
            by_head *= head_weights
        tl.store(scores + tl.program_id(0) * capacity + rows, tl.sum(by_head, 0), mask=present)


@triton.jit
def _sort_keys(scores: tl.tensor, present: tl.tensor) -> tl.tensor:
    """int32 in the order of these floats."""
    bits = tl.load(scores, mask=present, other=0.0).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["positions", "first_token", "capacity"])
def _keep_best(
    positions: tl.tensor, scores: tl.tensor, out: tl.tensor, first_token: tl.tensor, capacity: tl.tensor,
    RATIO: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Radix select finds the score of the last row that is kept, a byte at a time. Ties go to the earlier row."""
    await_inputs(CHAINED)
    token = (first_token + tl.program_id(0)).to(tl.int64)
    row_count = (tl.load(positions + token) + 1) // RATIO
    out += token * COUNT
    if row_count <= COUNT:
        all_rows = tl.arange(0, triton.next_power_of_2(COUNT))
        tl.store(out + all_rows, all_rows, mask=all_rows < row_count)
        return
    scores += tl.program_id(0) * capacity
    lanes = tl.arange(0, BLOCK)
    digits = tl.arange(0, 256)
    prefix = tl.zeros((), tl.int32)  # of the threshold, with its sign flipped
    wanted = tl.full((), COUNT, tl.int32)  # among the rows that match the prefix
    for byte in tl.static_range(4):
        histogram = tl.zeros((256,), tl.int32)
        for first in range(0, row_count, BLOCK):
            matches = first + lanes < row_count
            unsigned = _sort_keys(scores + first + lanes, matches) ^ _SIGN
            if byte > 0:
                matches &= ((unsigned ^ prefix) >> (32 - 8 * byte)) == 0
            histogram += tl.histogram((unsigned >> (24 - 8 * byte)) & 255, 256, mask=matches)
        above = tl.sum(histogram) - tl.cumsum(histogram)
        digit = tl.min(tl.where(above < wanted, digits, 255))
        wanted -= tl.sum(tl.where(digits > digit, histogram, 0))
        prefix |= digit << (24 - 8 * byte)

    threshold = prefix ^ _SIGN
    kept = tl.zeros((), tl.int32)
    for first in range(0, row_count, BLOCK):
        present = first + lanes < row_count
        keys = _sort_keys(scores + first + lanes, present)
        ties = present & (keys == threshold)
        keep = (present & (keys > threshold)) | (ties & (tl.cumsum(ties.to(tl.int32)) <= wanted))
        tl.store(out + kept + tl.cumsum(keep.to(tl.int32)) - 1, first + lanes, mask=keep)
        wanted -= tl.sum(ties.to(tl.int32))
        kept += tl.sum(keep.to(tl.int32))


def select(queries: Tensor, weights: Tensor | None, cache: Paged, count: int) -> Tensor:
    device = queries.device
    tokens, heads, width = queries.shape
    capacity = triton.cdiv(cache.page_table.shape[1] * PAGE.value, cache.ratio)
    at_once = min(tokens, max(1, _MAX_SCORES // capacity))
    scores = queries.new_empty(at_once, capacity, dtype=torch.float32)
    out = queries.new_empty(tokens, count, dtype=torch.int32)
    strides = queries.stride(0), queries.stride(1), 0 if weights is None else weights.stride(0)
    block = 4096 if target(device).native else 64
    for first in range(0, tokens, at_once):
        programs = min(at_once, tokens - first)
        grid = programs, triton.cdiv(2 * target(device).processors, programs)
        sizes = *strides, heads, width, cache.ratio, count
        _score[grid](*cache.arguments, queries, weights, scores, first, capacity, *sizes, **chain(device))
        _keep_best[(programs,)](
            cache.positions, scores, out, first, capacity, cache.ratio, count, block, num_warps=16, **chain(device)
        )
    return out


@triton.jit
def _accumulate(
    query: tl.tensor, rope_query: tl.tensor, rows: tl.tensor, present: tl.tensor, scale: tl.tensor, maximum: tl.tensor,
    denominator: tl.tensor, sums: tl.tensor, DIM: tl.constexpr, ROTARY: tl.constexpr, VALUE_OFFSET: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A step of the online softmax, in base 2, for pointers to a tile of rows."""
    lanes = tl.arange(0, query.shape[1])[None, :]
    mask = present[:, None] & (lanes < DIM)
    keys = from_cache_type(tl.load(rows[:, None] + lanes, mask=mask, other=0), query.dtype)
    scores = tl.dot(query, keys.T)
    if ROTARY > 0:
        rope_lanes = tl.arange(0, rope_query.shape[1])[None, :]
        rope_keys = tl.load(rows[:, None] + DIM + rope_lanes, mask=present[:, None] & (rope_lanes < ROTARY), other=0)
        scores = tl.dot(rope_query, from_cache_type(rope_keys, query.dtype).T, scores)
    scores = tl.where(present[None, :], scores * scale, -float("inf"))
    new_maximum = tl.maximum(maximum, tl.max(scores, 1))
    rescale = tl.exp2(maximum - new_maximum)
    weights = tl.exp2(scores - new_maximum[:, None])
    values = keys
    if VALUE_OFFSET > 0:
        values = from_cache_type(tl.load(rows[:, None] + VALUE_OFFSET + lanes, mask=mask, other=0), query.dtype)
    sums = tl.dot(weights.to(query.dtype), values, sums * rescale[:, None])
    return new_maximum, denominator * rescale + tl.sum(weights, 1), sums


@triton.jit(do_not_specialize=[*_PLACES, "recent_table", "window", "recent_window"])
def _attend_rows(
    cache: tl.tensor, page_table: tl.tensor, table_width: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    window: tl.tensor, selection: tl.tensor, recent_cache: tl.tensor, recent_table: tl.tensor, recent_window: tl.tensor,
    queries: tl.tensor, rope_queries: tl.tensor, sinks: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    scale: tl.tensor, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, ROPE_TOKEN_STRIDE: tl.constexpr,
    ROPE_HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr,
    VALUE_OFFSET: tl.constexpr, WIDTH: tl.constexpr, RATIO: tl.constexpr, SELECTED: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One token, and ROWS of the GROUP heads that share a key. With `log_sums`, that and `out` are `Partials`."""
    await_inputs(CHAINED)
    GROUP_PROGRAMS: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    TOKEN_PROGRAMS: tl.constexpr = HEADS // GROUP * GROUP_PROGRAMS
    token = (tl.program_id(0) // TOKEN_PROGRAMS).to(tl.int64)
    kv_head = tl.program_id(0) % TOKEN_PROGRAMS // GROUP_PROGRAMS
    in_group = tl.program_id(0) % GROUP_PROGRAMS * ROWS + tl.arange(0, ROWS)
    heads = kv_head * GROUP + in_group
    is_head = in_group < GROUP
    split = tl.program_id(1)
    splits = tl.num_programs(1)

    lanes = tl.arange(0, max(16, triton.next_power_of_2(DIM)))[None, :]
    query_pointers = queries + token * TOKEN_STRIDE + heads[:, None] * HEAD_STRIDE + lanes
    query = tl.load(query_pointers, mask=is_head[:, None] & (lanes < DIM), other=0.0)
    rope_query = query
    if ROTARY > 0:
        rope_lanes = tl.arange(0, max(16, triton.next_power_of_2(ROTARY)))[None, :]
        rope_pointers = rope_queries + token * ROPE_TOKEN_STRIDE + heads[:, None] * ROPE_HEAD_STRIDE + rope_lanes
        rope_query = tl.load(rope_pointers, mask=is_head[:, None] & (rope_lanes < ROTARY), other=0.0)
    maximum = tl.full((ROWS,), -1e30, tl.float32)
    denominator = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a score with no value, which one split counts
        maximum = tl.load(sinks + heads, mask=is_head, other=0.0) * _LOG2_E
        denominator += (split == 0).to(tl.float32)
    sums = tl.zeros((ROWS, lanes.shape[1]), tl.float32)

    length = tl.load(positions + token) + 1
    table_row = tl.load(sequences + token) * table_width
    row_count = length // RATIO
    if selection is None:
        count = tl.minimum(row_count, window)
    else:
        selected_count = tl.minimum(row_count // BLOCK, SELECTED) * BLOCK
        count = selected_count + row_count % BLOCK
    for tile in range(split, tl.cdiv(count, KEYS), splits):
        index = tile * KEYS + tl.arange(0, KEYS)
        rows = row_count - count + index
        if selection is not None:
            blocks = tl.load(selection + token * SELECTED + index // BLOCK, mask=index < selected_count, other=0)
            rows = tl.where(index < selected_count, blocks * BLOCK + index % BLOCK, rows)
        pointers = _row_pointers(cache, page_table + table_row, rows, index < count, RATIO, WIDTH) + kv_head * DIM
        maximum, denominator, sums = _accumulate(
            query, rope_query, pointers, index < count, scale, maximum, denominator, sums, DIM, ROTARY, VALUE_OFFSET
        )
    if recent_cache is not None:
        recent_count = tl.minimum(length, recent_window)
        for recent_tile in range(splits - 1 - split, tl.cdiv(recent_count, KEYS), splits):
            recent_rows = length - recent_count + recent_tile * KEYS + tl.arange(0, KEYS)
            seen = recent_rows < length
            recent = _row_pointers(recent_cache, recent_table + table_row, recent_rows, seen, 1, WIDTH) + kv_head * DIM
            maximum, denominator, sums = _accumulate(
                query, rope_query, recent, seen, scale, maximum, denominator, sums, DIM, ROTARY, VALUE_OFFSET
            )

    out_rows = (token * HEADS + heads) * splits + split
    result = sums / tl.maximum(denominator, 1e-30)[:, None]
    tl.store(out + out_rows[:, None] * DIM + lanes, result, mask=is_head[:, None] & (lanes < DIM))
    if log_sums is not None:
        log_sum = tl.where(denominator == 0, -float("inf"), maximum + tl.log2(tl.maximum(denominator, 1e-30)))
        tl.store(log_sums + out_rows, log_sum, mask=is_head)


def attend(
    queries: Tensor,
    rope_queries: Tensor | None,
    keys: Source,
    recent: Source | None,
    value_offset: int,
    sinks: Tensor | None,
    scale: float,
) -> Tensor:
    device = queries.device
    tokens, heads, dim = queries.shape
    kv_heads = max(1, value_offset // dim)
    group = heads // kv_heads
    large_tiles = target(device).shared_bytes > 200 << 10
    is_prompt = tokens >= target(device).processors
    rows = min(max(16, triton.next_power_of_2(group)), (64 if large_tiles else 32) if is_prompt else 16)
    programs = tokens * kv_heads * triton.cdiv(group, rows)
    splits = attention.split_count(programs, device)
    partials = attention.empty_partials(tokens * heads, splits, dim, device) if splits > 1 else None
    out = queries.new_empty(tokens, heads, dim)
    _attend_rows[programs, splits](
        *keys.cache.arguments,
        window=keys.window,
        selection=keys.selection,
        recent_cache=recent.cache.rows if recent else None,
        recent_table=recent.cache.page_table if recent else None,
        recent_window=recent.window if recent else 0,
        queries=queries,
        rope_queries=rope_queries,
        sinks=sinks,
        out=partials.outputs if partials else out,
        log_sums=partials.log_sums if partials else None,
        scale=scale * math.log2(math.e),
        TOKEN_STRIDE=queries.stride(0),
        HEAD_STRIDE=queries.stride(1),
        ROPE_TOKEN_STRIDE=0 if rope_queries is None else rope_queries.stride(0),
        ROPE_HEAD_STRIDE=0 if rope_queries is None else rope_queries.stride(1),
        HEADS=heads,
        GROUP=group,
        DIM=dim,
        ROTARY=0 if rope_queries is None else rope_queries.shape[2],
        VALUE_OFFSET=value_offset,
        WIDTH=keys.cache.rows.shape[2],
        RATIO=keys.cache.ratio,
        SELECTED=0 if keys.selection is None else keys.selection.shape[1],
        BLOCK=keys.block,
        ROWS=rows,
        KEYS=32 if large_tiles or dim <= 256 else 16,
        num_warps=8 if rows == 64 else 4,
        num_stages=2,
        **chain(device),
    )
    if partials:
        attention.merge(partials, out)
    return out
