"""Gated DeltaNet, as cpu_kernels/recurrent.py describes it, but with states [slots, heads, value_dim, key_dim].

A program keeps a few rows of one head's state in registers, and walks its sequence's tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain, target

_PROGRAM_CHANNELS = tl.constexpr(128)


@triton.jit
def _inputs(
    x: tl.tensor, tail: tl.tensor, tokens: tl.tensor, mask: tl.tensor, fresh: tl.tensor, WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr, TAIL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Those of a run's `tokens`, which lie in the tail if they are negative. A `fresh` sequence's tail is zeros."""
    from_run = tl.load(x + tokens.to(tl.int64) * WIDTH, mask=mask & (tokens >= 0), other=0.0).to(tl.float32)
    from_tail = tl.load(tail + (tokens + TAIL) * CHANNELS, mask=mask & (tokens < 0) & ~fresh, other=0.0)
    return from_run + from_tail


@triton.jit(do_not_specialize=["runs", "positions", "snapshots"])
def _convolve(
    x: tl.tensor, filters: tl.tensor, tails: tl.tensor, bias: tl.tensor, runs: tl.tensor, positions: tl.tensor,
    snapshots: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    TOKENS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Only a run's first program reads its tail, so that one may replace it."""
    TAIL: tl.constexpr = TAPS - 1
    channels = tl.program_id(2) * _PROGRAM_CHANNELS + tl.arange(0, _PROGRAM_CHANNELS)[None, :]
    weights = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(filters + tap * CHANNELS + channels, mask=channels < CHANNELS),)  # type: ignore[assignment]
    sums = tl.zeros((TOKENS, _PROGRAM_CHANNELS), tl.float32)
    if bias is not None:
        sums += tl.load(bias + channels, mask=channels < CHANNELS)
    await_inputs(CHAINED)
    run = runs + 3 * tl.program_id(1)
    first = tl.load(run).to(tl.int64)
    count = tl.load(run + 1)
    slot = tl.load(run + 2)
    if tl.program_id(0) * TOKENS >= count:
        return
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    mask = (tokens < count) & (channels < CHANNELS)
    fresh = tl.load(positions + first) == 0
    snapshot = tl.load(snapshots + first + tokens, mask=tokens < count, other=-1)
    inputs = x + first * WIDTH + channels
    tail = tails + slot * (TAIL * CHANNELS) + channels

    # All loads go out before the first store, which they would otherwise wait for.
    taps = tl.arange(0, triton.next_power_of_2(TAIL))[:, None]
    in_tail = (taps < TAIL) & (channels < CHANNELS) & (tl.program_id(0) == 0)
    new_tail = _inputs(inputs, tail, count + taps - TAIL, in_tail, fresh, WIDTH, CHANNELS, TAIL)
    by_tap = ()
    for tap in tl.static_range(TAPS):
        by_tap += (_inputs(inputs, tail, tokens + tap - TAIL, mask, fresh, WIDTH, CHANNELS, TAIL),)  # type: ignore[assignment]
    for tap in tl.static_range(TAPS):
        sums += weights[tap] * by_tap[tap]
        if tap > 0:  # all of a token's inputs but the oldest are the tail after it
            tl.store(tails + (snapshot * TAIL + tap - 1) * CHANNELS + channels, by_tap[tap], mask & (snapshot >= 0))
    tl.store(out + (first + tokens) * CHANNELS + channels, sums / (1 + tl.exp(-sums)), mask=mask)
    tl.debug_barrier()
    tl.store(tail + taps * CHANNELS, new_tail, mask=in_tail)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit(do_not_specialize=["runs", "positions", "snapshots"])
def _delta_rule(
    x: tl.tensor, mixed: tl.tensor, rates: tl.tensor, steps: tl.tensor, states: tl.tensor, runs: tl.tensor,
    positions: tl.tensor, snapshots: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    KEY_CHANNELS: tl.constexpr = (CHANNELS - HEADS * VALUE) // 2
    SLOT_SIZE: tl.constexpr = HEADS * VALUE * KEY
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    head = tl.program_id(1)
    run = runs + 3 * tl.program_id(2)
    first = tl.load(run).to(tl.int64)
    count = tl.load(run + 1)
    slot = tl.load(run + 2).to(tl.int64)
    lanes = tl.arange(0, triton.next_power_of_2(KEY))
    cells = states + (head * VALUE + rows[:, None]) * KEY + lanes
    mask = (rows[:, None] < VALUE) & (lanes < KEY)
    state = tl.load(cells + slot * SLOT_SIZE, mask=mask & (tl.load(positions + first) > 0), other=0.0)
    rate = tl.load(rates + head)
    step_bias = tl.load(steps + head)

    queries = mixed + first * CHANNELS + head // (HEADS * KEY // KEY_CHANNELS) * KEY + lanes
    keys = queries + KEY_CHANNELS
    values = mixed + first * CHANNELS + 2 * KEY_CHANNELS + head * VALUE + rows
    strengths = x + (first + 1) * WIDTH - 2 * HEADS + head
    out += (first * HEADS + head) * VALUE + rows

    # Each token's inputs are asked for one round early, which hides the memory's latency.
    next_query = tl.load(queries, mask=lanes < KEY, other=0.0)
    next_key = tl.load(keys, mask=lanes < KEY, other=0.0)
    next_value = tl.load(values, mask=rows < VALUE, other=0.0)
    next_strength = tl.load(strengths)
    next_step = tl.load(strengths + HEADS)
    next_snapshot = tl.load(snapshots + first)
    for token in range(count):
        query = next_query.to(tl.float32)
        key = next_key.to(tl.float32)
        value = next_value.to(tl.float32)
        strength = 1 / (1 + tl.exp(-next_strength.to(tl.float32)))
        step = next_step.to(tl.float32) + step_bias
        snapshot = next_snapshot

        following = tl.minimum(token + 1, count - 1).to(tl.int64)
        next_query = tl.load(queries + following * CHANNELS, mask=lanes < KEY, other=0.0)
        next_key = tl.load(keys + following * CHANNELS, mask=lanes < KEY, other=0.0)
        next_value = tl.load(values + following * CHANNELS, mask=rows < VALUE, other=0.0)
        next_strength = tl.load(strengths + following * WIDTH)
        next_step = tl.load(strengths + following * WIDTH + HEADS)
        next_snapshot = tl.load(snapshots + first + following)

        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        state *= tl.exp(rate * softplus(step))
        state += ((value - tl.sum(state * key[None, :], 1)) * strength)[:, None] * key[None, :]
        tl.store(out, tl.sum(state * query[None, :], 1), mask=rows < VALUE)
        out += HEADS * VALUE
        if snapshot >= 0:
            tl.store(cells + snapshot.to(tl.int64) * SLOT_SIZE, state, mask=mask)
    tl.store(cells + slot * SLOT_SIZE, state, mask=mask)


def convolve(
    x: Tensor, filters: Tensor, tails: Tensor, bias: Tensor | None, runs: Tensor, positions: Tensor, snapshots: Tensor
) -> Tensor:
    """[tokens, channels], with SiLU. Rows that are in no run are not written."""
    tokens, width = x.shape
    taps, channels = filters.shape
    out = x.new_empty(tokens, channels)
    longest_run = tokens - len(runs) + 1
    block = 1 if longest_run == 1 else max(8, triton.next_power_of_2(taps))
    grid = triton.cdiv(longest_run, block), len(runs), triton.cdiv(channels, _PROGRAM_CHANNELS.value)
    sizes = width, channels, taps, block
    _convolve[grid](x, filters, tails, bias, runs, positions, snapshots, out, *sizes, **chain(x.device))
    return out


def recur(
    x: Tensor,
    filters: Tensor,
    rates: Tensor,
    steps: Tensor,
    tails: Tensor,
    states: Tensor,
    runs: Tensor,
    positions: Tensor,
    snapshots: Tensor,
) -> Tensor:
    """[tokens, heads * value_dim]. Rows that are in no run are not written."""
    tokens, width = x.shape
    channels = filters.shape[1]
    _, heads, value_dim, key_dim = states.shape
    metadata = runs, positions, snapshots
    mixed = convolve(x, filters, tails, None, *metadata)
    out = x.new_empty(tokens, heads * value_dim)

    rows = 8 if target(x.device).native else triton.next_power_of_2(value_dim)
    sizes = width, channels, heads, key_dim, value_dim, rows
    grid = triton.cdiv(value_dim, rows), heads, len(runs)
    _delta_rule[grid](x, mixed, rates, steps, states, *metadata, out, *sizes, num_warps=1, **chain(x.device))
    return out
