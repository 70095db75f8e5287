"""Gated linear attention, as cpu_kernels/recurrent.py describes it, but with states [slots, heads, value_dim, key_dim].

A program keeps a few rows of one head's state in registers, and walks its sequence's tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain, target


@triton.jit
def _inputs(
    x: tl.tensor, tails: tl.tensor, at: tl.tensor, mask: tl.tensor, fresh: tl.tensor, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Those of a run's tokens `at`, which lie in the tail if they are negative."""
    own = tl.load(x + at.to(tl.int64) * WIDTH, mask=mask & (at >= 0), other=0.0).to(tl.float32)
    return own + tl.load(tails + (at + KEPT) * CHANNELS, mask=mask & (at < 0) & ~fresh, other=0.0)


@triton.jit
def _convolve(
    x: tl.tensor, filters: tl.tensor, tails: tl.tensor, runs: tl.tensor, positions: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Only a run's first program reads its tail, so that one may replace it."""
    await_inputs(CHAINED)
    run, channels = runs + 5 * tl.program_id(1), tl.program_id(2) * 128 + tl.arange(0, 128)[None, :]
    first, count, slot = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2)
    if tl.program_id(0) * TOKENS >= count:
        return
    KEPT: tl.constexpr = TAPS - 1
    tokens, fresh = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.load(positions + first) == 0
    x, own = x + first * WIDTH + channels, tails + slot * (KEPT * CHANNELS) + channels
    sums, mask = tl.zeros((TOKENS, 128), tl.float32), (tokens < count) & (channels < CHANNELS)
    for tap in tl.static_range(TAPS):
        weights = tl.load(filters + tap * CHANNELS + channels, mask=channels < CHANNELS)
        sums += weights * _inputs(x, own, tokens + tap - KEPT, mask, fresh, WIDTH, CHANNELS, KEPT)
    tl.store(out + (first + tokens) * CHANNELS + channels, sums / (1 + tl.exp(-sums)), mask=mask)
    if tl.program_id(0) == 0:
        taps, mark = tl.arange(0, triton.next_power_of_2(KEPT))[:, None], tl.load(run + 3)
        inside = (taps < KEPT) & (channels < CHANNELS)
        last = _inputs(x, own, count + taps - KEPT, inside, fresh, WIDTH, CHANNELS, KEPT)
        marked = _inputs(x, own, mark + taps - KEPT, inside & (mark > 0), fresh, WIDTH, CHANNELS, KEPT)
        tl.debug_barrier()
        tl.store(own + taps * CHANNELS, last, mask=inside)
        tl.store(tails + (tl.load(run + 4) * KEPT + taps) * CHANNELS + channels, marked, mask=inside & (mark > 0))


@triton.jit
def _delta_rule(
    x: tl.tensor, mixed: tl.tensor, rates: tl.tensor, steps: tl.tensor, states: tl.tensor, runs: tl.tensor,
    positions: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    KEYS: tl.constexpr = (CHANNELS - HEADS * VALUE) // 2
    rows, head, run = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), runs + 5 * tl.program_id(2)
    first, count, mark = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 3)
    lanes = tl.arange(0, triton.next_power_of_2(KEY))
    cells, mask = states + (head * VALUE + rows[:, None]) * KEY + lanes, (rows[:, None] < VALUE) & (lanes < KEY)
    own, spare = (
        tl.load(run + 2).to(tl.int64) * (HEADS * VALUE * KEY),
        tl.load(run + 4).to(tl.int64) * (HEADS * VALUE * KEY),
    )
    state = tl.load(cells + own, mask=mask & (tl.load(positions + first) > 0), other=0.0)
    rate, bias = tl.load(rates + head), tl.load(steps + head)
    queries = mixed + first * CHANNELS + head // (HEADS * KEY // KEYS) * KEY + lanes
    values, extras = (
        mixed + first * CHANNELS + 2 * KEYS + head * VALUE + rows,
        x + (first + 1) * WIDTH - 2 * HEADS + head,
    )
    out += (first * HEADS + head) * VALUE + rows
    # Each token's inputs are asked for one round early.
    q, k = tl.load(queries, mask=lanes < KEY, other=0.0), tl.load(queries + KEYS, mask=lanes < KEY, other=0.0)
    v, b, a = tl.load(values, mask=rows < VALUE, other=0.0), tl.load(extras), tl.load(extras + HEADS)
    for token in range(count):
        query, key, value = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
        strength, step = 1 / (1 + tl.exp(-b.to(tl.float32))), a.to(tl.float32) + bias
        later = tl.minimum(token + 1, count - 1).to(tl.int64)
        q = tl.load(queries + later * CHANNELS, mask=lanes < KEY, other=0.0)
        k = tl.load(queries + later * CHANNELS + KEYS, mask=lanes < KEY, other=0.0)
        v = tl.load(values + later * CHANNELS, mask=rows < VALUE, other=0.0)
        b, a = tl.load(extras + later * WIDTH), tl.load(extras + later * WIDTH + HEADS)
        query, key = query * tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY), key * tl.rsqrt(tl.sum(key * key) + 1e-6)
        small = tl.exp(-tl.abs(step))
        state *= tl.exp(
            rate * (tl.maximum(step, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small)))
        )
        state += ((value - tl.sum(state * key[None, :], 1)) * strength)[:, None] * key[None, :]
        tl.store(out, tl.sum(state * query[None, :], 1), mask=rows < VALUE)
        out += HEADS * VALUE
        if token + 1 == mark:
            tl.store(cells + spare, state, mask=mask)
    tl.store(cells + own, state, mask=mask)


def recur(
    x: Tensor,
    filters: Tensor,
    rates: Tensor,
    steps: Tensor,
    tails: Tensor,
    states: Tensor,
    runs: Tensor,
    positions: Tensor,
) -> Tensor:
    (tokens, width), (taps, channels), (_, heads, value_dim, key_dim) = x.shape, filters.shape, states.shape
    mixed, out = x.new_empty(tokens, channels), x.new_empty(tokens, heads * value_dim)
    block, rows = (
        max(8, triton.next_power_of_2(taps)),
        8 if target(x.device).native else triton.next_power_of_2(value_dim),
    )
    grid = triton.cdiv(tokens - len(runs) + 1, block), len(runs), triton.cdiv(channels, 128)
    _convolve[grid](x, filters, tails, runs, positions, mixed, width, channels, taps, block, **chain(x.device))
    tensors, sizes = (
        (x, mixed, rates, steps, states, runs, positions, out),
        (width, channels, heads, key_dim, value_dim),
    )
    _delta_rule[triton.cdiv(value_dim, rows), heads, len(runs)](*tensors, *sizes, rows, num_warps=1, **chain(x.device))
    return out
