"""The expert cache's part in a decode step: take slots for some of a layer's misses, and fill them from pinned RAM."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain

_COPY_WORDS = 4096  # that a program copies in one round
_COPY_PROGRAMS = 16  # fill the link. More only make the hand-off queue behind their reads
_PICKS = tl.constexpr(256)  # that a program reads in one round


class SlotTable(NamedTuple):
    """Which expert has which slot. Experts of all layers are numbered in one run. All int32."""

    table: Tensor  # [experts]: a slot, or -1
    owners: Tensor  # [slots]: an expert, or -1
    counts: Tensor  # [2]: the length of `spare`, and how many of those slots were taken
    spare: Tensor  # slots that misses may take, in turn and round again
    quotas: Tensor  # for each number of misses, how many to take


@triton.jit
def _assign(
    slot_table: SlotTable, experts: tl.tensor, slots: tl.tensor, evicted: tl.tensor, admitted: tl.tensor,
    taken: tl.tensor,
) -> None:  # fmt: skip
    tl.store(slot_table.table + evicted, -1, mask=evicted >= 0)
    tl.store(slot_table.table + experts, slots, mask=admitted)
    tl.store(slot_table.owners + slots, experts, mask=admitted)
    tl.store(slot_table.counts + 1, taken)


@triton.jit(do_not_specialize=["ids", "noted", "first_expert", "picks"])
def _take(
    ids: tl.tensor, noted: tl.tensor, on_gpu: SlotTable, on_host: SlotTable, jobs: tl.tensor, first_expert: tl.tensor,
    picks: tl.tensor, EXPERTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    BINS: tl.constexpr = max(32, triton.next_power_of_2(EXPERTS))
    pick_counts = tl.zeros((BINS,), tl.int32)
    for first_pick in range(0, picks, _PICKS):
        pick = first_pick + tl.arange(0, _PICKS)
        picked = tl.load(ids + pick, mask=pick < picks, other=-1)
        tl.store(noted + pick, picked, mask=pick < picks)
        if jobs is not None:
            pick_counts += tl.histogram(tl.maximum(picked, 0), BINS, mask=picked >= 0)
    if jobs is not None:
        experts = tl.arange(0, BINS)
        absent = tl.load(on_gpu.table + first_expert + experts, mask=experts < EXPERTS, other=0) < 0
        missed = ((pick_counts > 0) & absent).to(tl.int32)
        spare_count = tl.load(on_gpu.counts)
        taken = tl.load(on_gpu.counts + 1)
        job_count = tl.minimum(tl.load(on_gpu.quotas + tl.sum(missed)), spare_count)
        tl.store(jobs, job_count)
        if job_count > 0:
            job = tl.cumsum(missed) - 1
            admitted = (missed > 0) & (job < job_count)
            slots = tl.load(on_gpu.spare + (taken + job) % spare_count, mask=admitted, other=0)
            evicted = tl.load(on_gpu.owners + slots, mask=admitted, other=-1)
            tl.debug_barrier()  # all threads have read the table before any changes it
            tl.store(jobs + 1 + 2 * job, experts, mask=admitted)
            tl.store(jobs + 2 + 2 * job, slots, mask=admitted)
            _assign(on_gpu, first_expert + experts, slots, evicted, admitted, taken + job_count)
            _assign(on_host, first_expert + experts, slots, evicted, admitted, taken + job_count)


def take(
    ids: Tensor,
    noted: Tensor,
    on_gpu: SlotTable,
    on_host: SlotTable,
    jobs: Tensor | None,
    first_expert: int,
    experts: int,
) -> None:
    """Copy a layer's ids to `noted`. With `jobs`, also give slots to its quota of misses, in both copies of the table.

    jobs          int32: receives their count, and then the id and the slot of each. `fetch` must follow
    first_expert  the number of the layer's first expert in the tables
    """
    _take[(1,)](ids, noted, on_gpu, on_host, jobs, first_expert, ids.numel(), EXPERTS=experts, **chain(ids.device))


@triton.jit
def _fetch(
    jobs: tl.tensor, runs: tl.tensor, slots: tl.tensor, SLOT_WORDS: tl.constexpr, WORDS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    run = runs + 4 * tl.program_id(1)
    address = tl.load(run)
    expert_stride = tl.load(run + 1)
    first_word = tl.load(run + 2) // 4
    word_count = tl.load(run + 3) // 4
    rounds = tl.cdiv(word_count.to(tl.int32), WORDS)  # for each expert
    await_inputs(CHAINED)
    for index in range(tl.program_id(0), tl.load(jobs) * rounds, tl.num_programs(0)):
        job = jobs + 1 + 2 * (index // rounds)
        expert = tl.load(job)
        slot = tl.load(job + 1)
        source = tl.multiple_of((address + expert * expert_stride).to(tl.pointer_type(tl.int32)), 16)
        destination = tl.multiple_of(slots + slot.to(tl.int64) * SLOT_WORDS + first_word, 16)
        words = index % rounds * WORDS + tl.arange(0, WORDS)
        inside = words < word_count // 16 * 16  # the rounding changes nothing, but lets Triton use wide loads
        tl.store(destination + words, tl.load(source + words, mask=inside), mask=inside)


def fetch(jobs: Tensor, runs: Tensor, slots: Tensor) -> None:
    """Copy the experts in `jobs` into int32 slots [any, words].

    runs  int64 [any, 4]: the address of expert 0's part, the step to the next expert, the part's place in a slot, and
          its length. All are multiples of 64 bytes
    """
    grid = (_COPY_PROGRAMS, len(runs))
    _fetch[grid](jobs, runs, slots, SLOT_WORDS=slots.stride(0), WORDS=_COPY_WORDS, num_warps=8, **chain(slots.device))
