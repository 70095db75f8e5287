"""Passes a layer's input to the CPU through pinned memory, and sums the results of both devices.

With `Flags`, the GPU starts the CPU's job and waits for it by itself, so a CUDA graph can hold both kernels. Without,
the caller runs that job between them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import arrives_last, await_inputs, chain, counters, target


class Mailbox(NamedTuple):
    """In pinned memory. The float32 and int32 arrays have room for at least the tokens of any call."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    reply: Tensor
    tokens: Tensor  # int64 [1]


class Flags(NamedTuple):
    """All int64 [1]. The first three are in pinned memory."""

    bell: Tensor
    done: Tensor
    failed: Tensor  # set for good when a wait passes its deadline
    gave_up: Tensor  # the same on the GPU, so that later waits end at once
    pending: Tensor  # whether the CPU has any pick of the current layer


@triton.jit
def _fence(NATIVE: tl.constexpr) -> None:
    """Make the stores of all this program's threads visible to the CPU before any later one."""
    if NATIVE:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["job"])
def _dispatch(
    x: tl.tensor, ids: tl.tensor, weights: tl.tensor, table: tl.tensor, mailbox: Mailbox, flags: Flags, job: tl.int64,
    arrivals: tl.tensor, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, PICKS: tl.constexpr, NATIVE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    token, tokens = tl.program_id(0), tl.num_programs(0)
    columns, choices = tl.arange(0, triton.next_power_of_2(HIDDEN)), tl.arange(0, triton.next_power_of_2(TOP_K))
    row, picks = token.to(tl.int64) * HIDDEN + columns, token * TOP_K + choices
    values, shares = tl.load(x + row, mask=columns < HIDDEN), tl.load(weights + picks, mask=choices < TOP_K)
    experts = tl.load(ids + picks, mask=choices < TOP_K, other=-1)
    experts = tl.where(tl.load(table + experts, mask=experts >= 0, other=0) < 0, experts, -1)
    if flags is not None:
        if choices.shape[0] >= PICKS:
            pending = tl.max(experts) >= 0
        else:
            everyones = tl.load(ids + tl.arange(0, PICKS), mask=tl.arange(0, PICKS) < tokens * TOP_K, other=-1)
            pending = tl.min(tl.load(table + everyones, mask=everyones >= 0, other=0)) < 0
        tl.store(flags.pending, pending.to(tl.int64))
        if not pending:
            return
        tl.store(flags.done, 0)
    tl.store(mailbox.x + row, values.to(tl.float32), mask=(columns < HIDDEN) & (tl.max(experts) >= 0))
    tl.store(mailbox.ids + picks, experts, mask=choices < TOP_K)
    tl.store(mailbox.weights + picks, shares, mask=choices < TOP_K)
    tl.store(mailbox.tokens, tokens.to(tl.int64), mask=token == 0)
    if flags is not None:
        _fence(NATIVE)
        if tokens == 1:
            tl.store(flags.bell, job)
        elif arrives_last(arrivals, tokens):
            _fence(NATIVE)
            tl.store(flags.bell, job)


def dispatch(
    x: Tensor, ids: Tensor, weights: Tensor, table: Tensor, mailbox: Mailbox, flags: Flags | None = None, job: int = 0
) -> None:
    """Fill the mailbox. Picks of experts that have a slot in `table` become -1. With flags, start the CPU's `job`."""
    picks = max(triton.next_power_of_2(ids.numel()), 1 if len(x) == 1 else 256) if flags else 0
    shape = x.shape[1], ids.shape[1], picks
    _dispatch[(len(x),)](
        x,
        ids,
        weights,
        table,
        mailbox,
        flags,
        job,
        counters(x.device),
        *shape,
        target(x.device).native,
        **chain(x.device),
    )


@triton.jit
def _await(flags: Flags, nanoseconds: tl.tensor, NATIVE: tl.constexpr) -> None:
    done, waited = tl.load(flags.gave_up), tl.zeros((), tl.int64)
    start = tl.extra.cuda.globaltimer() if NATIVE else waited
    while (done == 0) & (waited < nanoseconds):
        if NATIVE:
            done = tl.inline_asm_elementwise(
                "ld.acquire.sys.global.b64 $0, [$1];", "=l,l", [flags.done], tl.int64, False, 1
            )
            waited = tl.extra.cuda.globaltimer() - start
        else:
            done, waited = tl.load(flags.done), waited + 100_000
    if done == 0:
        tl.store(flags.gave_up, 1)
        tl.store(flags.failed, 1)


@triton.jit(do_not_specialize=["nanoseconds"])
def _wait(flags: Flags, nanoseconds: tl.int64, NATIVE: tl.constexpr) -> None:
    _await(flags, nanoseconds, NATIVE)


def wait(flags: Flags, seconds: float) -> None:
    """Hold back later kernels until a job that the host started has ended."""
    _wait[(1,)](flags, int(seconds * 1e9), target(flags.pending.device).native, num_warps=1)


@triton.jit(do_not_specialize=["nanoseconds"])
def _collect(
    results: tl.tensor, ids: tl.tensor, weights: tl.tensor, table: tl.tensor, reply: tl.tensor, flags: Flags,
    nanoseconds: tl.int64, out: tl.tensor, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    NATIVE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, inside, on_cpu = tl.zeros((BLOCK,), tl.float32), columns < HIDDEN, False
    for choice in tl.static_range(TOP_K):
        pick = token * TOP_K + choice
        expert = tl.load(ids + pick)
        slot = tl.load(table + expert, mask=expert >= 0, other=-1)
        on_cpu |= (expert >= 0) & (slot < 0)
        if results is not None:
            result = tl.load(results + pick * HIDDEN + columns, mask=inside & (slot >= 0), other=0.0)
            total += tl.load(weights + pick, mask=slot >= 0, other=0.0) * result.to(tl.float32)
    if reply is not None:
        if flags is not None:  # noqa: SIM102 - one test is made when compiling, the other when running
            if tl.load(flags.pending) != 0:
                _await(flags, nanoseconds, NATIVE)
        total += tl.load(reply + token * HIDDEN + columns, mask=inside & on_cpu, other=0.0, cache_modifier=".cv")
    tl.store(out + token * HIDDEN + columns, total, mask=inside)


def collect(
    results: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    table: Tensor,
    out: Tensor,
    reply: Tensor | None = None,
    flags: Flags | None = None,
    seconds: float = 0,
) -> Tensor:
    """out [tokens, hidden] = the weighted results [picks, hidden] of experts in `table`, plus the CPU's reply.

    With flags, wait up to `seconds` for that reply.
    """
    (tokens, hidden), block, native = out.shape, 1024, target(out.device).native
    arguments = results, ids, weights, table, reply, flags, int(seconds * 1e9), out, hidden, ids.shape[1], block, native
    _collect[tokens, triton.cdiv(hidden, block)](*arguments, **chain(out.device))
    return out


@triton.jit(do_not_specialize=["hint"])
def _post_misses(
    ids: tl.tensor, table: tl.tensor, out: tl.tensor, word: tl.tensor, hint: tl.int64, TOP_K: tl.constexpr,
    NATIVE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    at = tl.arange(0, triton.next_power_of_2(TOP_K))
    experts = tl.load(ids + at, mask=at < TOP_K, other=-1)
    missed = tl.load(table + experts, mask=experts >= 0, other=0) < 0
    tl.store(out + at, tl.where(missed, experts, -1), mask=at < TOP_K)
    if tl.max(missed.to(tl.int32)) > 0:
        _fence(NATIVE)
        tl.store(word, hint)


def post_misses(ids: Tensor, table: Tensor, out: Tensor, word: Tensor, hint: int) -> None:
    """Write one token's ids to pinned memory, with -1 for those that have a slot. If any has none, set `word` too."""
    arguments = ids, table, out, word, hint, min(ids.numel(), len(out)), target(ids.device).native
    _post_misses[(1,)](*arguments, num_warps=1, **chain(ids.device))


@triton.jit(do_not_specialize=["count"])
def _copy(source: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(source + at, mask=at < count), mask=at < count)


def copy(source: Tensor, out: Tensor) -> None:
    """Copy a little to or from pinned memory. The copy engine would first finish the weights that it is moving."""
    _copy[(triton.cdiv(out.numel(), 1024),)](source, out, out.numel())
