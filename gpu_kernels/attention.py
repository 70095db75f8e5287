"""Causal attention over a paged KV cache [pages, kv_heads, 2, 64, head_dim], with the query and key norms and RoPE.

A program serves all query heads of one key-value head, so a page is read once for the group. With few tokens the
pages are split among programs (split-KV, as in FlashDecoding), and a second kernel merges their partial results.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain, target

PAGE = tl.constexpr(64)  # positions in a page
_MOST_SPLITS = 64  # of one token's pages
_MERGED_COLUMNS = 128  # in a program. More would not fit its registers
_FEW_ROWS = 32  # a smaller tile, for steps that check a few drafts
_LOG2_E = tl.constexpr(1.4426950408889634)
# These are slices of one buffer, at offsets that follow the batch. Triton would compile a kernel for each alignment.
BATCH_ARGUMENTS = ["positions", "sequences", "page_table", "spans", "table_width"]


class Inputs(NamedTuple):
    """A layer's new tokens, its KV cache, and where the tokens belong in it."""

    qkv: Tensor  # [tokens, (heads + 2 * kv_heads) * head_dim]
    cache: Tensor  # zeroed at first, since masked positions are still multiplied
    rope: Tensor  # float32 [positions, rotary]: cosines, then sines
    positions: Tensor  # int32 [tokens]
    sequences: Tensor  # int32 [tokens]: rows of the page table
    page_table: Tensor  # int32 [sequences, pages]


class Partials(NamedTuple):
    """The results of split-KV, in float32. A split with no pages has a log-sum of -inf, and its output is unwritten."""

    outputs: Tensor  # [tokens * heads, splits, head_dim]
    log_sums: Tensor  # [tokens * heads, splits]: log2 of each split's softmax denominator


@triton.jit
def to_cache_type(values: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """A cache of int8 holds FP8 (e4m3), which Ampere cannot convert by itself. Values past 448 saturate."""
    if cache.dtype.element_ty == tl.int8:
        # Divided by 256, a float16 has the exponent field of e4m3.
        clamped = tl.clamp(values.to(tl.float32), -448.0, 448.0)
        bits = (clamped / 256).to(tl.float16).to(tl.int16, bitcast=True)
        magnitude = ((bits & 0x7FFF) + 0x3F + ((bits >> 7) & 1)) >> 7  # rounds to nearest even
        sign = (bits >> 8) & 0x80
        values = (magnitude | sign).to(tl.int8)
    return values


@triton.jit
def from_cache_type(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if values.dtype == tl.int8:
        bits = (values.to(tl.int16) << 7) & -0x4080
        values = (bits.to(tl.float16, bitcast=True) * 256).to(TYPE)
    return values


@triton.jit
def norm_and_rotate(
    heads: tl.tensor, rope_rows: tl.tensor, norm: tl.tensor, epsilon: tl.tensor, present: tl.tensor, DIM: tl.constexpr,
    ROTARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows of float32, from a column of pointers to heads and one of pointers to their rows of the RoPE table."""
    HALF: tl.constexpr = ROTARY // 2
    lanes = tl.arange(0, max(16, triton.next_power_of_2(DIM)))[None, :]
    partner_lanes = (lanes + HALF) % ROTARY
    rotates = present & (lanes < ROTARY)
    x = tl.load(heads + lanes, mask=present & (lanes < DIM), other=0.0).to(tl.float32)
    partner = tl.load(heads + partner_lanes, mask=rotates, other=0.0).to(tl.float32)
    cos = tl.load(rope_rows + lanes % HALF, mask=rotates, other=1.0)
    sin = tl.load(rope_rows + lanes % HALF + HALF, mask=rotates, other=0.0)
    if norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + epsilon)
        x *= inverse_rms * tl.load(norm + lanes, mask=lanes < DIM, other=0.0)
        partner *= inverse_rms * tl.load(norm + partner_lanes)
    return x * cos + tl.where(lanes < HALF, -partner, partner) * sin


@triton.jit
def _store_token(
    token_qkv: tl.tensor, cache: tl.tensor, rope: tl.tensor, position: tl.tensor, pages: tl.tensor, kv_heads: tl.tensor,
    norm: tl.tensor, epsilon: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:  # fmt: skip
    """Write one token's keys and values, for a column of `kv_heads`. `pages` is its row of the page table."""
    lanes = tl.arange(0, max(16, triton.next_power_of_2(DIM)))[None, :]
    page = tl.load(pages + position // PAGE).to(tl.int64)
    source = token_qkv + (HEADS + kv_heads) * DIM
    key_slots = cache + ((page * KV_HEADS + kv_heads) * 2 * PAGE + position % PAGE) * DIM + lanes
    present = kv_heads < KV_HEADS
    mask = present & (lanes < DIM)
    values = tl.load(source + KV_HEADS * DIM + lanes, mask=mask)
    rope_rows = rope + position * ROTARY + tl.zeros_like(kv_heads)
    keys = norm_and_rotate(source, rope_rows, norm, epsilon, present, DIM, ROTARY)
    tl.store(key_slots, to_cache_type(keys, cache), mask=mask)
    tl.store(key_slots + PAGE * DIM, to_cache_type(values, cache), mask=mask)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _store_tokens(
    qkv: tl.tensor, cache: tl.tensor, rope: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    page_table: tl.tensor, table_width: tl.tensor, norm: tl.tensor, epsilon: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    token = tl.program_id(0)
    token_qkv = qkv + token.to(tl.int64) * ((HEADS + 2 * KV_HEADS) * DIM)
    position = tl.load(positions + token)
    pages = page_table + tl.load(sequences + token) * table_width
    kv_heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
    _store_token(token_qkv, cache, rope, position, pages, kv_heads, norm, epsilon, HEADS, KV_HEADS, DIM, ROTARY)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor, log_sums: tl.tensor, out: tl.tensor, splits: tl.tensor, DIM: tl.constexpr,
    COLUMNS: tl.constexpr, MOST_SPLITS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    split = tl.arange(0, MOST_SPLITS)[:, None]
    lanes = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows = head * splits + split
    await_inputs(CHAINED)
    logs = tl.load(log_sums + rows, mask=split < splits, other=-float("inf"))
    values = tl.load(partials + rows * DIM + lanes, mask=(split < splits) & (lanes < DIM))
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(tl.where(weights == 0, 0.0, values * weights), 0) / tl.sum(weights)
    tl.store(out + head * DIM + lanes, merged, mask=lanes < DIM)


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "window"])
def _attend(
    qkv: tl.tensor, cache: tl.tensor, rope: tl.tensor, positions: tl.tensor, sequences: tl.tensor,
    page_table: tl.tensor, table_width: tl.tensor, spans: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, sinks: tl.tensor, epsilon: tl.tensor, scale: tl.tensor, window: tl.tensor,
    last_visible: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A program's rows are a span's tokens times the query heads of one key-value head, and a tile is KEYS positions.

    Without `spans` it is a decode step, whose new key and value are stored here. With `log_sums`, that and `out` are
    `Partials`.
    """
    await_inputs(CHAINED)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PADDED_DIM: tl.constexpr = max(16, triton.next_power_of_2(DIM))
    QKV_WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    TYPE: tl.constexpr = qkv.dtype.element_ty
    span = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # the one with the most keys starts first
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    if spans is None:
        first_token = span
        token_count = 1
    else:
        first_token = tl.load(spans + 2 * span)
        token_count = tl.load(spans + 2 * span + 1)
    first_position = tl.load(positions + first_token)
    pages = page_table + tl.load(sequences + first_token) * table_width
    first_tile = tl.maximum(first_position - window + 1, 0) // KEYS
    end_tile = (first_position + token_count - 1) // KEYS + 1

    rows = tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, PADDED_DIM)[None, :]
    tile_slots = tl.arange(0, KEYS)
    token = (first_token + rows // GROUP).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    position = first_position + rows // GROUP
    present = rows < token_count * GROUP
    if last_visible is not None:
        ahead = tl.where(present, tl.load(last_visible + token, mask=present) - position, 0)
        end_tile = tl.load(last_visible + first_token + token_count - 1) // KEYS + 1
    out_rows = (token * HEADS + head) * splits + split
    sequence_end = end_tile
    if log_sums is not None:
        split_tiles = tl.cdiv(end_tile - first_tile, splits)
        first_tile += split * split_tiles
        end_tile = tl.minimum(first_tile + split_tiles, sequence_end)
        if first_tile >= end_tile:
            tl.store(log_sums + out_rows, -float("inf"), mask=present)
            return
    if spans is None:  # noqa: SIM102 - one test is made when compiling, the other when running
        if end_tile == sequence_end:  # only this split reads the new token
            token_qkv = qkv + first_token.to(tl.int64) * QKV_WIDTH
            kv_heads = kv_head + tl.zeros((1, 1), tl.int32)
            _store_token(
                token_qkv, cache, rope, first_position, pages, kv_heads, k_norm, epsilon, HEADS, KV_HEADS, DIM, ROTARY
            )

    query_heads = qkv + token * QKV_WIDTH + head * DIM
    queries = norm_and_rotate(query_heads, rope + position * ROTARY, q_norm, epsilon, present, DIM, ROTARY).to(TYPE)
    tl.debug_barrier()  # the new key and value are visible past it

    # The online softmax, in base 2.
    maximum = tl.full((ROWS,), -1e30, tl.float32)
    denominator = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a score with no value, which one split counts
        maximum = tl.load(sinks + kv_head * GROUP + tl.arange(0, ROWS) % GROUP) * _LOG2_E
        denominator += (split == 0).to(tl.float32)
    sums = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    for tile in range(first_tile, end_tile):
        page_index = tile * KEYS // PAGE
        page = tl.load(pages + page_index).to(tl.int64)
        page_slots = tile_slots if KEYS == PAGE else tile_slots + (tile * KEYS - page_index * PAGE)
        key_slots = cache + (page * KV_HEADS + kv_head) * (2 * PAGE * DIM) + page_slots[:, None] * DIM + lanes
        keys = from_cache_type(tl.load(key_slots, mask=lanes < DIM, other=0), TYPE)
        scores = tl.dot(queries, keys.T) * scale
        # Unsigned, a key in the future is older than any window.
        age = (position - tile * KEYS) - tile_slots[None, :]
        visible = age.to(tl.uint32, bitcast=True) < window
        if last_visible is not None:
            visible = (age >= -ahead) & (age < window)
        scores = tl.where(visible, scores, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        rescale = tl.exp2(maximum - new_maximum)
        weights = tl.exp2(scores - new_maximum[:, None])
        values = from_cache_type(tl.load(key_slots + PAGE * DIM, mask=lanes < DIM, other=0), TYPE)
        sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None])
        maximum = new_maximum
        denominator = denominator * rescale + tl.sum(weights, 1)

    result = sums / tl.maximum(denominator, 1e-30)[:, None]
    tl.store(out + out_rows * DIM + lanes, result, mask=present & (lanes < DIM))
    if log_sums is not None:
        tl.store(log_sums + out_rows, (maximum + tl.log2(denominator))[:, None], mask=present)


def span_rows(head_dim: int, device: torch.device) -> int:
    """The most tokens of a span, times the query heads of a key-value head."""
    if head_dim > 256:
        return 32
    return 128 if head_dim <= 128 and target(device).shared_bytes > 128 << 10 else 64


def split_count(programs: int, device: torch.device) -> int:
    """Into how many splits to cut each token's pages, so that this many programs become enough to fill the GPU."""
    return max(1, min(_MOST_SPLITS, target(device).processors // programs))


def empty_partials(rows: int, splits: int, dim: int, device: torch.device) -> Partials:
    outputs = torch.empty(rows, splits, dim, dtype=torch.float32, device=device)
    return Partials(outputs, outputs.new_empty(rows, splits))


def merge(partials: Partials, out: Tensor) -> None:
    rows, splits, dim = partials.outputs.shape
    columns = min(_MERGED_COLUMNS, triton.next_power_of_2(dim))
    _merge[rows, triton.cdiv(dim, columns)](*partials, out, splits, dim, columns, _MOST_SPLITS, **chain(out.device))


def attention(
    inputs: Inputs,
    spans: Tensor | None,
    norms: Sequence[Tensor],
    sinks: Tensor | None,
    epsilon: float,
    scale: float,
    window: int,
    last_visible: Tensor | None = None,
) -> Tensor:
    """Add keys and values to the cache, and attend: [tokens, heads * head_dim].

    spans  int32 [count, 2]: first token and length of runs of neighbouring positions. None if each token is of a
           different sequence. A token sees the last `window` positions, its own included.
    norms  the weights of the query and key norms, or empty
    last_visible  int32 [tokens], with `spans`: a token also sees later positions up to this one
    """
    device = inputs.qkv.device
    tokens, qkv_width = inputs.qkv.shape
    _, kv_heads, _, _, dim = inputs.cache.shape
    heads = qkv_width // dim - 2 * kv_heads
    table_width = inputs.page_table.shape[1]
    q_norm, k_norm = norms or (None, None)
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "ROTARY": inputs.rope.shape[1]}
    out = inputs.qkv.new_empty(tokens, heads * dim)

    if spans is None:
        programs = tokens * kv_heads
        rows = max(16, triton.next_power_of_2(heads // kv_heads))
    else:
        programs = len(spans) * kv_heads
        rows = _FEW_ROWS if tokens * heads <= _FEW_ROWS * kv_heads else span_rows(dim, device)
        _store_tokens[(tokens,)](*inputs, table_width, k_norm, epsilon, **shape, **chain(device))
    splits = split_count(programs, device)
    partials = empty_partials(tokens * heads, splits, dim, device) if splits > 1 or spans is None else None

    # Shared memory holds the queries, and a tile of keys and of values for each stage of the pipeline.
    head_bytes = 2 * triton.next_power_of_2(dim)
    keys = PAGE.value if dim <= 256 else 32
    stages = (target(device).shared_bytes - rows * head_bytes) // (2 * keys * head_bytes)
    _attend[programs, splits](
        *inputs,
        table_width,
        spans,
        out=partials.outputs if partials else out,
        log_sums=partials.log_sums if partials else None,
        q_norm=q_norm,
        k_norm=k_norm,
        sinks=sinks,
        epsilon=epsilon,
        scale=scale * math.log2(math.e),
        window=window,
        last_visible=last_visible,
        ROWS=rows,
        KEYS=keys,
        num_warps=8 if rows == 128 or dim > 256 else 4,
        num_stages=max(1, min(5, stages)),
        **shape,
        **chain(device),
    )
    if partials:
        merge(partials, out)
    return out
