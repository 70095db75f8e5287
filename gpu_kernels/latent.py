"""Multi-head latent attention over a paged cache [pages, 64, rank + rotary]: a token's latent, and its rotated key.

Queries come already multiplied into the latent space, so all heads attend to one key, whose latent is the value too.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels import attention
from gpu_kernels.attention import PAGE, Inputs, cached, rotated, uncached
from gpu_kernels.target import await_inputs, chain, target


@triton.jit(do_not_specialize=["table_width"])
def _store(a: Inputs, table_width: tl.tensor, RANK: tl.constexpr, ROTARY: tl.constexpr, CHAINED: tl.constexpr) -> None:
    await_inputs(CHAINED)
    token, column = tl.program_id(0), tl.zeros((1, 1), tl.int32)
    position, source = tl.load(a.positions + token), a.qkv + token.to(tl.int64) * (RANK + ROTARY)
    page = tl.load(a.page_table + tl.load(a.sequences + token) * table_width + position // PAGE).to(tl.int64)
    row = a.cache + (page * PAGE + position % PAGE) * (RANK + ROTARY)
    lanes, turning = (
        tl.arange(0, triton.next_power_of_2(RANK)),
        tl.arange(0, max(16, triton.next_power_of_2(ROTARY)))[None, :],
    )
    tl.store(row + lanes, cached(tl.load(source + lanes, mask=lanes < RANK), a.cache), mask=lanes < RANK)
    key = rotated(source + RANK + column, a.rope + position * ROTARY + column, None, 0.0, column == 0, ROTARY, ROTARY)
    tl.store(row + RANK + turning, cached(key, a.cache), mask=turning < ROTARY)


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    a: Inputs, absorbed: tl.tensor, turning: tl.tensor, spans: tl.tensor, out: tl.tensor, sizes: tl.tensor,
    scale: tl.tensor, table_width: tl.tensor, HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr,
    STRIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Rows are a span's tokens times heads. Without `spans`, each token is of another sequence; `out` takes parts."""
    await_inputs(CHAINED)
    TYPE: tl.constexpr = absorbed.dtype.element_ty
    span, split, splits = tl.num_programs(1) - 1 - tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if spans is None:
        first, count = span, 1
    else:
        first, count = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
    if tl.program_id(0) * ROWS >= count * HEADS:
        return
    start, pages = tl.load(a.positions + first), a.page_table + tl.load(a.sequences + first) * table_width
    rows, slots = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, KEYS)
    lanes = tl.arange(0, max(16, triton.next_power_of_2(RANK)))[None, :]
    others = tl.arange(0, max(16, triton.next_power_of_2(ROTARY)))[None, :]
    own, place, present = first.to(tl.int64) * HEADS + rows, start + rows // HEADS, rows < count * HEADS
    end = (start + tl.minimum((tl.program_id(0) * ROWS + ROWS - 1) // HEADS, count - 1)) // KEYS + 1
    share, part = tl.cdiv(end, splits), own * splits + split
    if spans is None:  # noqa: SIM102 - one test is made when compiling, the other when running
        if split * share >= end:
            tl.store(sizes + part, -float("inf"), mask=present)
            return

    q = tl.load(absorbed + own * RANK + lanes, mask=present & (lanes < RANK), other=0.0)
    q_turned = rotated(turning + own * STRIDE, a.rope + place * ROTARY, None, 0.0, present, ROTARY, ROTARY).to(TYPE)
    peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, lanes.shape[1]), tl.float32)
    for index in range(split * share, tl.minimum((split + 1) * share, end)):
        page = tl.load(pages + index * KEYS // PAGE).to(tl.int64)
        keys = a.cache + (page * PAGE + (index * KEYS + slots[:, None]) % PAGE) * (RANK + ROTARY)
        latents = uncached(tl.load(keys + lanes, mask=lanes < RANK, other=0), TYPE)
        scores = tl.dot(q_turned, uncached(tl.load(keys + RANK + others, mask=others < ROTARY, other=0), TYPE).T)
        scores = tl.where(index * KEYS + slots[None, :] <= place, tl.dot(q, latents.T, scores) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade, shares = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        sums = tl.dot(shares.to(TYPE), latents, sums * fade[:, None])
        peak, total = higher, total * fade + tl.sum(shares, 1)

    tl.store(out + part * RANK + lanes, sums / tl.maximum(total, 1e-30)[:, None], mask=present & (lanes < RANK))
    if spans is None:
        tl.store(sizes + part, (peak + tl.log2(total))[:, None], mask=present)


def attend(
    a: Inputs, absorbed: Tensor, turning: Tensor, spans: Tensor | None, span_tokens: int, scale: float
) -> Tensor:
    """Add the rows of `a.qkv` to the cache, and attend: [tokens, heads, rank].

    absorbed  [tokens, heads, rank], contiguous
    turning   [tokens, heads, rotary]: the queries' parts for RoPE, a view of the ends of whole heads
    """
    (tokens, heads, rank), rotary, device = absorbed.shape, turning.shape[2], absorbed.device
    out, table_width, roomy = (
        absorbed.new_empty(absorbed.shape),
        a.page_table.shape[1],
        target(device).shared_bytes > 200 << 10,
    )
    _store[(tokens,)](a, table_width, rank, rotary, **chain(device))
    rows, warps = (16, 4) if spans is None else (64, 8) if roomy else (32, 4)
    if spans is None:
        splits = attention.splits(tokens * triton.cdiv(heads, rows), device)
        grid = triton.cdiv(heads, rows), tokens, splits
        parts, sizes = a.rope.new_empty(tokens * heads, splits, rank), a.rope.new_empty(tokens * heads, splits)
    else:
        grid, parts, sizes = (triton.cdiv(min(tokens, span_tokens) * heads, rows), len(spans), 1), out, None
    numbers = scale * math.log2(math.e), table_width, heads, rank, rotary, turning.stride(1), rows, 32 if roomy else 16
    _attend[grid](a, absorbed, turning, spans, parts, sizes, *numbers, num_warps=warps, num_stages=3, **chain(device))
    if sizes is not None:
        attention.merge(parts, sizes, out)
    return out
