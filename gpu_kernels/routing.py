"""Chooses each token's experts, and sorts the picks by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.matmul import Sorted
from gpu_kernels.target import arrives_last, await_inputs, chain, counters

_FEW_TOKENS = 16


@triton.jit
def _choose(
    logits: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    token, each = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    values = tl.load(logits + token * EXPERTS + each, mask=each < EXPERTS, other=-float("inf"), cache_modifier=".cg")
    shares = tl.exp(values - tl.max(values))
    # Shares are not negative, so they order as their bits do. Integers give valid, distinct ids even after a NaN.
    keys = tl.where(each < EXPERTS, shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    ranks = tl.full(each.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        first = each == tl.min(tl.where(keys == tl.max(keys), each, EXPERTS))
        ranks, keys = tl.where(first, rank, ranks), tl.where(first, -1, keys)
    chosen = ranks < TOP_K
    total = tl.sum(tl.where(chosen, shares, 0.0) if RENORMALIZE else shares)
    tl.store(ids + token * TOP_K + ranks, each, mask=chosen)
    tl.store(weights + token * TOP_K + ranks, shares / total, mask=chosen)


@triton.jit
def _score_and_choose(
    x: tl.tensor, router: tl.tensor, arrivals: tl.tensor, logits: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, HIDDEN: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token, expert, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, triton.next_power_of_2(HIDDEN))
    row = tl.load(router + expert * HIDDEN + columns, mask=columns < HIDDEN, other=0.0).to(tl.float32)
    await_inputs(CHAINED)
    values = tl.load(x + token * HIDDEN + columns, mask=columns < HIDDEN, other=0.0).to(tl.float32)
    tl.store(logits + token * EXPERTS + expert, tl.sum(row * values))
    if arrives_last(arrivals + token, EXPERTS):
        _choose(logits, ids, weights, EXPERTS, TOP_K, RENORMALIZE)


def route(x: Tensor, router: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The int32 ids and float32 weights [tokens, top_k] of the largest softmax shares of x @ router.T."""
    tokens, experts = len(x), len(router)
    ids, weights = (x.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    if tokens <= _FEW_TOKENS:
        logits = weights.new_empty(tokens, experts)
        arguments = x, router, counters(x.device), logits, ids, weights, experts, top_k, renormalize, x.shape[1]
        _score_and_choose[tokens, experts](*arguments, num_warps=1 if x.shape[1] <= 2048 else 4, **chain(x.device))
    else:
        logits = torch.mm(x, router.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ router.T.float()
        _choose[(tokens,)](logits, ids, weights, experts, top_k, renormalize, num_warps=1)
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
