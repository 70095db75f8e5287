"""Passes a layer's input to the CPU through pinned memory, and sums the results of both devices.

With `Flags`, the GPU starts the CPU's job and waits for it by itself, so a CUDA graph can hold both kernels. Without,
the caller runs that job between them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import arrives_last, await_inputs, chain, counters, target

_BLOCK = tl.constexpr(1024)  # values that a program sums or copies
_PICKS = tl.constexpr(256)  # that a program reads in one round


class Mailbox(NamedTuple):
    """The CPU job's input and output, in pinned memory. There is room for at least the tokens of any call."""

    x: Tensor  # float32 [tokens, hidden]
    ids: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # float32 [tokens, top_k]
    reply: Tensor  # float32 [tokens, hidden]
    tokens: Tensor  # int64 [1]: rows in use


class Flags(NamedTuple):
    """The words through which the devices signal. All int64 [1]. The first three are in pinned memory."""

    bell: Tensor  # the GPU writes a job's address here to start it
    done: Tensor  # the CPU sets it when the job has ended
    failed: Tensor  # set for good when a wait passes its deadline
    gave_up: Tensor  # the same on the GPU, so that later waits end at once
    pending: Tensor  # whether the CPU has picks of the current layer, and has not answered yet


@triton.jit
def _fence(NATIVE: tl.constexpr) -> None:
    """Make the stores of all this program's threads visible to the CPU before any later one."""
    if NATIVE:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def _on_cpu(experts: tl.tensor, table: tl.tensor) -> tl.tensor:
    """Whether each id is of an expert that has no slot. An id of -1 is of no expert."""
    return tl.load(table + experts, mask=experts >= 0, other=0) < 0


@triton.jit
def _any_on_cpu(ids: tl.tensor, picks: tl.tensor, table: tl.tensor) -> tl.tensor:
    misses = tl.zeros((_PICKS,), tl.int32)
    for first_pick in range(0, picks, _PICKS):
        pick = first_pick + tl.arange(0, _PICKS)
        misses |= _on_cpu(tl.load(ids + pick, mask=pick < picks, other=-1), table).to(tl.int32)
    return tl.max(misses) > 0


@triton.jit(do_not_specialize=["table", "job"])
def _dispatch(
    x: tl.tensor, ids: tl.tensor, weights: tl.tensor, table: tl.tensor, mailbox: Mailbox, flags: Flags, job: tl.int64,
    arrivals: tl.tensor, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, NATIVE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    token = tl.program_id(0)
    tokens = tl.num_programs(0)
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))
    row = token.to(tl.int64) * HIDDEN + columns
    picks = token * TOP_K + choices
    values = tl.load(x + row, mask=columns < HIDDEN)
    pick_weights = tl.load(weights + picks, mask=choices < TOP_K)
    experts = tl.load(ids + picks, mask=choices < TOP_K, other=-1)
    cpu_experts = tl.where(_on_cpu(experts, table), experts, -1)
    token_needs_cpu = tl.max(cpu_experts) >= 0
    if flags is not None:
        pending = token_needs_cpu
        if tokens > 1 and not token_needs_cpu:
            pending = _any_on_cpu(ids, tokens * TOP_K, table)
        tl.store(flags.pending, pending.to(tl.int64))
        if not pending:
            return
        tl.store(flags.done, 0)
    tl.store(mailbox.x + row, values.to(tl.float32), mask=(columns < HIDDEN) & token_needs_cpu)
    tl.store(mailbox.ids + picks, cpu_experts, mask=choices < TOP_K)
    tl.store(mailbox.weights + picks, pick_weights, mask=choices < TOP_K)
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
    _dispatch[(len(x),)](
        x,
        ids,
        weights,
        table,
        mailbox,
        flags,
        job,
        counters(x.device),
        HIDDEN=x.shape[1],
        TOP_K=ids.shape[1],
        NATIVE=target(x.device).native,
        **chain(x.device),
    )


@triton.jit
def _poll(word: tl.tensor) -> tl.tensor:
    """A word of pinned memory in the program's first warp, and 1 in the others.

    Reads of one address cross the link one after another, so each further warp would add a microsecond to a wait.
    """
    ASSEMBLY: tl.constexpr = """{
        .reg .b32 thread;
        .reg .b64 value;
        .reg .pred first_warp;
        mov.u32 thread, %tid.x;
        setp.lt.u32 first_warp, thread, 32;
        mov.b64 value, 1;
        @first_warp ld.acquire.sys.global.b64 value, [$1];
        mov.b64 $0, value;
    }"""
    return tl.inline_asm_elementwise(ASSEMBLY, "=l,l", [word], tl.int64, False, 1)


@triton.jit
def _await_cpu(flags: Flags, nanoseconds: tl.tensor, NATIVE: tl.constexpr) -> None:
    """Only the program's first warp waits."""
    done = tl.load(flags.gave_up)
    waited = tl.zeros((), tl.int64)
    start = tl.extra.cuda.globaltimer() if NATIVE else waited
    while (done == 0) & (waited < nanoseconds):
        if NATIVE:
            done = _poll(flags.done)
            waited = tl.extra.cuda.globaltimer() - start
        else:
            done = tl.load(flags.done)
            waited += 100_000  # about what a round takes in the interpreter, which has no clock
    if done == 0:
        tl.store(flags.gave_up, 1)
        tl.store(flags.failed, 1)


@triton.jit
def _await_reply(flags: Flags, nanoseconds: tl.tensor, NATIVE: tl.constexpr) -> None:
    """The first program waits for the CPU, and all wait for that program, through the GPU's own memory."""
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        if tl.load(flags.pending) != 0:
            _await_cpu(flags, nanoseconds, NATIVE)
        tl.atomic_xchg(flags.pending, 0, sem="release")
    if NATIVE:
        pending = tl.full((), 1, tl.int64)
        while pending != 0:
            ASSEMBLY: tl.constexpr = "ld.acquire.gpu.global.b64 $0, [$1];"
            pending = tl.inline_asm_elementwise(ASSEMBLY, "=l,l", [flags.pending], tl.int64, False, 1)


@triton.jit(do_not_specialize=["nanoseconds"])
def _wait(flags: Flags, nanoseconds: tl.int64, NATIVE: tl.constexpr) -> None:
    _await_cpu(flags, nanoseconds, NATIVE)


def wait(flags: Flags, seconds: float) -> None:
    """Hold back later kernels until the CPU's job has ended."""
    _wait[(1,)](flags, int(seconds * 1e9), target(flags.pending.device).native, num_warps=1)


@triton.jit(do_not_specialize=["table", "nanoseconds"])
def _collect(
    results: tl.tensor, ids: tl.tensor, weights: tl.tensor, table: tl.tensor, reply: tl.tensor, flags: Flags,
    nanoseconds: tl.int64, out: tl.tensor, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, NATIVE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    inside = columns < HIDDEN
    total = tl.zeros((_BLOCK,), tl.float32)
    token_needs_cpu = False
    for choice in tl.static_range(TOP_K):
        pick = token * TOP_K + choice
        expert = tl.load(ids + pick)
        slot = tl.load(table + expert, mask=expert >= 0, other=-1)
        token_needs_cpu |= (expert >= 0) & (slot < 0)
        if results is not None:
            result = tl.load(results + pick * HIDDEN + columns, mask=inside & (slot >= 0), other=0.0)
            total += tl.load(weights + pick, mask=slot >= 0, other=0.0) * result.to(tl.float32)
    if reply is not None:
        if flags is not None:
            _await_reply(flags, nanoseconds, NATIVE)
        replied = reply + token * HIDDEN + columns
        total += tl.load(replied, mask=inside & token_needs_cpu, other=0.0, cache_modifier=".cv")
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
    tokens, hidden = out.shape
    _collect[tokens, triton.cdiv(hidden, _BLOCK.value)](
        results,
        ids,
        weights,
        table,
        reply,
        flags,
        int(seconds * 1e9),
        out,
        HIDDEN=hidden,
        TOP_K=ids.shape[1],
        NATIVE=target(out.device).native,
        **chain(out.device),
    )
    return out


@triton.jit(do_not_specialize=["table", "hint"])
def _post_misses(
    ids: tl.tensor, table: tl.tensor, out: tl.tensor, hint_word: tl.tensor, hint: tl.int64, TOP_K: tl.constexpr,
    NATIVE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))
    experts = tl.load(ids + choices, mask=choices < TOP_K, other=-1)
    missed = _on_cpu(experts, table)
    tl.store(out + choices, tl.where(missed, experts, -1), mask=choices < TOP_K)
    if tl.max(missed.to(tl.int32)) > 0:
        _fence(NATIVE)
        tl.store(hint_word, hint)


def post_misses(ids: Tensor, table: Tensor, out: Tensor, hint_word: Tensor, hint: int) -> None:
    """Write one token's ids to pinned memory, with -1 for those that have a slot. If any has none, write `hint` too."""
    _post_misses[(1,)](
        ids,
        table,
        out,
        hint_word,
        hint,
        TOP_K=min(ids.numel(), len(out)),
        NATIVE=target(ids.device).native,
        num_warps=1,
        **chain(ids.device),
    )


@triton.jit(do_not_specialize=["source", "out", "count"])
def _copy(source: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    index = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(out + index, tl.load(source + index, mask=index < count), mask=index < count)


def copy(source: Tensor, out: Tensor) -> None:
    """Copy a little to or from pinned memory. The copy engine would first finish the weights that it is moving."""
    _copy[(triton.cdiv(out.numel(), _BLOCK.value),)](source, out, out.numel())
