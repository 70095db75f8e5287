"""Chooses each token's experts, and sorts the picks by expert."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.matmul import Sorted
from gpu_kernels.target import arrives_last, await_inputs, chain, constants, counters

_FEW_TOKENS = 16
_OUT, _TAKEN = tl.constexpr(1 - 2**31), tl.constexpr(-(2**31))


@triton.jit
def _ordered(values: tl.tensor) -> tl.tensor:
    """Integers in the order of these floats. They give valid, distinct ids even after a NaN."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _OUT + 1)


@triton.jit
def _in_best_groups(scores: tl.tensor, EXPERTS: tl.constexpr, ROUTING: tl.constexpr) -> tl.tensor:
    GROUPS: tl.constexpr = ROUTING.groups
    each, groups = tl.arange(0, scores.shape[0]), tl.arange(0, triton.next_power_of_2(GROUPS))
    member = (each // (EXPERTS // GROUPS))[None, :] == groups[:, None]
    own = tl.where(member & (each < EXPERTS)[None, :], scores[None, :], -1e38)
    worth = tl.max(own, 1)
    if ROUTING.sigmoid:
        first = tl.min(tl.where(own == worth[:, None], each[None, :], EXPERTS), 1)
        worth += tl.max(tl.where(each[None, :] == first[:, None], -1e38, own), 1)
    keys = _ordered(worth)
    ahead = (keys[None, :] > keys[:, None]) | ((keys[None, :] == keys[:, None]) & (groups[None, :] < groups[:, None]))
    kept = tl.sum((ahead & (groups < GROUPS)[None, :]).to(tl.int32), 1) < ROUTING.top_groups
    return tl.max((member & kept[:, None]).to(tl.int32), 0) > 0


@triton.jit
def _choose(
    logits: tl.tensor, bias: tl.tensor, correction: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, ROUTING: tl.constexpr,
) -> None:  # fmt: skip
    TOP_K: tl.constexpr = ROUTING.top_k
    token, each = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    values = tl.load(logits + token * EXPERTS + each, mask=each < EXPERTS, other=-float("inf"), cache_modifier=".cg")
    if bias is not None:
        values += tl.load(bias + each, mask=each < EXPERTS, other=0.0)
    shares = 1 / (1 + tl.exp(-values)) if ROUTING.sigmoid else tl.exp(values - tl.max(values))
    scores = shares if correction is None else shares + tl.load(correction + each, mask=each < EXPERTS, other=0.0)
    keys = _ordered(scores)
    if ROUTING.top_groups < ROUTING.groups:
        keys = tl.where(_in_best_groups(scores, EXPERTS, ROUTING), keys, _OUT)
    keys, ranks = tl.where(each < EXPERTS, keys, _TAKEN), tl.full(each.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        first = each == tl.min(tl.where(keys == tl.max(keys), each, EXPERTS))
        ranks, keys = tl.where(first, rank, ranks), tl.where(first, _TAKEN, keys)
    chosen = ranks < TOP_K
    if ROUTING.renormalize:
        shares /= tl.sum(tl.where(chosen, shares, 0.0)) + 1e-20
    elif not ROUTING.sigmoid:
        shares /= tl.sum(shares)
    tl.store(ids + token * TOP_K + ranks, each, mask=chosen)
    tl.store(weights + token * TOP_K + ranks, shares * ROUTING.scale, mask=chosen)


@triton.jit
def _score_and_choose(
    x: tl.tensor, router: tl.tensor, arrivals: tl.tensor, logits: tl.tensor, bias: tl.tensor, correction: tl.tensor,
    ids: tl.tensor, weights: tl.tensor, EXPERTS: tl.constexpr, ROUTING: tl.constexpr, HIDDEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token, expert, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, triton.next_power_of_2(HIDDEN))
    row = tl.load(router + expert * HIDDEN + columns, mask=columns < HIDDEN, other=0.0).to(tl.float32)
    await_inputs(CHAINED)
    values = tl.load(x + token * HIDDEN + columns, mask=columns < HIDDEN, other=0.0).to(tl.float32)
    tl.store(logits + token * EXPERTS + expert, tl.sum(row * values))
    if arrives_last(arrivals + token, EXPERTS):
        _choose(logits, bias, correction, ids, weights, EXPERTS, ROUTING)


def route(
    x: Tensor, router: Tensor, routing: Any, bias: Tensor | None = None, correction: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The int32 ids and float32 weights [tokens, top_k] for logits x @ router.T + bias. See cpu_kernels/routing.py."""
    tokens, experts = len(x), len(router)
    ids, weights = (x.new_empty(tokens, routing.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    rest, warps = (bias, correction, ids, weights, experts, constants(routing)), 1 if x.shape[1] <= 2048 else 4
    if tokens <= _FEW_TOKENS:
        arguments = x, router, counters(x.device), weights.new_empty(tokens, experts), *rest, x.shape[1]
        _score_and_choose[tokens, experts](*arguments, num_warps=warps, **chain(x.device))
    elif x.is_cuda and x.dtype == router.dtype:
        _choose[(tokens,)](torch.mm(x, router.T, out_dtype=torch.float32), *rest, num_warps=1)
    else:
        _choose[(tokens,)](x.float() @ router.T.float(), *rest, num_warps=1)
    return ids, weights


@triton.jit(do_not_specialize=["picks"])
def _sort(
    ids: tl.tensor, order: tl.tensor, counts: tl.tensor, picks: tl.tensor, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    await_inputs(CHAINED)
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, picks, BLOCK):
        found = tl.load(ids + start + lanes, mask=start + lanes < picks, other=-1)
        earlier += ((found >= 0) & (found < expert)).to(tl.int32)
    order += tl.sum(earlier)
    count = 0
    for start in range(0, picks, BLOCK):
        mine = tl.load(ids + start + lanes, mask=start + lanes < picks, other=-1) == expert
        tl.store(order + count + tl.cumsum(mine.to(tl.int32)) - 1, start + lanes, mask=mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)


def sort(ids: Tensor, experts: int) -> Sorted:
    """A stable sort of int32 ids [tokens, top_k], which leaves out -1."""
    picks = Sorted(ids.new_empty(ids.numel()), ids.new_empty(experts), ids)
    block = 512 if ids.numel() <= 1024 else 4096
    _sort[(experts,)](
        ids, picks.order, picks.counts, ids.numel(), block, num_warps=4 if block == 512 else 16, **chain(ids.device)
    )
    return picks
