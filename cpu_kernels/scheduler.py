"""The loop that workers run, without Python: claim tasks, advance the job, sleep when there is none.

A job is a run of stages that ends with a null kernel. A stage is a number of calls of `kernel(arguments, task,
scratch)`. That number is read from memory when the stage opens, so an earlier stage can decide it. Each worker gets a
contiguous share of a stage's tasks, so that it streams through memory, and then steals the far half of another
share. There is no barrier: whoever finishes a stage's last task opens the next stage, so a worker that is slow or
descheduled delays only the tasks it holds. A worker that has nothing to claim prefetches the weights that it expects to
read next, so that the RAM does not idle between stages, or while the GPU has its turn.

The pool's state is a page of words, each on cache lines of its own. To start a job, clear DONE and write the job's
address to BELL. A GPU kernel can do both. It can also write to HINT the address of a stage, whose `predict` kernel each
worker then runs once, as soon as it has nothing else to do.
"""

from typing import Any

from cpu_kernels.intrinsics import (
    call3,
    clock,
    fence,
    fetch_add,
    int64s,
    load_acquire,
    pause,
    prefetch,
    record,
    replace_if,
    sleep_on,
    store_release,
    wake_sleepers,
    yield_core,
)
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.scratch import PREFETCH_RANGE, PREFETCH_RANGES, RANGES, SCRATCH_BYTES, header_at, prefetch_range_at

STAGE, stage_at = record(
    "kernel arguments "
    "task_count "  # the address of an int64
    "predict"  # 0, or a kernel(arguments, rank, scratch) that calls `prefetch_when_idle`
)
SETTINGS, settings_at = record("workers scratch spin_ns poll_ns stopped")
_STAGE_BYTES = STAGE.itemsize
_RANGE_BYTES = PREFETCH_RANGE.itemsize

# The words of the pool's state, which starts with SETTINGS.
LINE = 128  # the CPU fetches cache lines in pairs
BELL = 1 * LINE  # the address of a job that waits to start
DONE = 2 * LINE  # 1 once the last job has ended
HINT = 3 * LINE
CURRENT = 4 * LINE  # the address of the open stage
REMAINING = 5 * LINE  # its unfinished tasks
ALARM = 6 * LINE  # the futex on which workers sleep
SLEEPERS = 7 * LINE
SHARES = 8 * LINE  # a line for each worker: its first unclaimed task in the high 32 bits, and its end in the low ones
_STOLEN = 8  # the offset in that line of a second such run: the tasks that the worker has stolen

# An idle worker prefetches its ranges in order: two for the next stage, and then those of a hint.
NEXT_STAGE_RANGES = 0
HINT_RANGES = 2

_HOUR_NS = 3600 * 10**9
_TIME_SLICE_NS = 300_000
_PREFETCH_STEP = 1024  # bytes between two looks for work
_CLAIMED_PART = 64  # of what is left of a run
_SPINS_BETWEEN_STEALS = 64
_SPINS_BETWEEN_YIELDS = 1024


@helper
def _range(scratch: int, index: int) -> Any:
    return prefetch_range_at(scratch + RANGES + index * _RANGE_BYTES)


@helper
def prefetch_when_idle(scratch: int, index: int, address: int, nbytes: int) -> None:
    """Set one of this worker's ranges."""
    _range(scratch, index).start = address
    _range(scratch, index).end = address + nbytes


@helper
def first_task(scratch: int, rank: int, tasks: int) -> int:
    """Where a worker's share of a stage of this many tasks starts."""
    return rank * tasks // header_at(scratch).workers


@helper
def _join_stage(scratch: int) -> None:
    """Forget what another stage left in the scratch."""
    header_at(scratch).gathered_unit = -1
    header_at(scratch).decoded_panel = 0
    header_at(scratch).later_weights = 0
    header_at(scratch).has_tiles = 0


@helper
def _idle(pool: int, rank: int, scratch: int) -> None:
    hint = load_acquire(pool + HINT)
    if hint != header_at(scratch).last_hint:
        header_at(scratch).last_hint = hint
        call3(stage_at(hint).predict, stage_at(hint).arguments, rank, scratch)
    for index in range(PREFETCH_RANGES):
        pending = _range(scratch, index)
        if pending.start < pending.end:
            for address in range(pending.start, pending.start + _PREFETCH_STEP, 64):
                prefetch(address)
            pending.start += _PREFETCH_STEP
            return
    pause()


@helper
def _wake(pool: int) -> None:
    fetch_add(pool + ALARM, 1)
    if load_acquire(pool + SLEEPERS):
        wake_sleepers(pool + ALARM)


@helper
def _open(pool: int, address: int, scratch: int) -> None:
    """Run stages of one task here, up to the first that is worth sharing."""
    while stage_at(address).kernel:
        stage = stage_at(address)
        tasks = int64s(stage.task_count)[0]
        if tasks > 1:
            workers = settings_at(pool).workers
            store_release(pool + CURRENT, address)
            store_release(pool + REMAINING, tasks)
            for rank in range(workers):
                first = rank * tasks // workers
                end = (rank + 1) * tasks // workers
                store_release(pool + SHARES + LINE * rank, first << 32 | end)
            if load_acquire(pool + SLEEPERS):
                _wake(pool)
            return
        if tasks:
            _join_stage(scratch)
            call3(stage.kernel, stage.arguments, 0, scratch)
            fence()
        address += _STAGE_BYTES
    store_release(pool + DONE, 1)


@helper
def _length(run: int) -> int:
    return (run & 0xFFFFFFFF) - (run >> 32)


@helper
def _claim(run: int) -> tuple[int, int]:
    """The first and the end of the next tasks of one of this worker's runs, or two zeros.

    A stage cannot end while they are held, so no claim is stale. A claim waits for all stores, so it takes a few tasks
    of a long run at once.
    """
    while True:
        word = load_acquire(run)
        if _length(word) <= 0:
            return 0, 0
        count = 1 + _length(word) // _CLAIMED_PART
        if replace_if(run, word, word + (count << 32)):
            return word >> 32, (word >> 32) + count


@helper
def _long_run(pool: int, rank: int) -> int:
    """The address of another worker's run that is at least half as long as any, or 0. Neighbours come first."""
    workers = settings_at(pool).workers
    chosen = 0
    chosen_length = 0
    for distance in range(1, workers):
        share = pool + SHARES + LINE * ((rank + distance) % workers)
        for run in range(share, share + 2 * _STOLEN, _STOLEN):
            length = _length(load_acquire(run))
            if length > 2 * chosen_length:
                chosen = run
                chosen_length = length
    return chosen


@helper
def _steal(pool: int, rank: int) -> tuple[int, int]:
    """Take the far half of a long run, and claim its first task as `_claim` does.

    A thief must first gather an expert's rows and wait for weights that it has not prefetched, so it steals seldom and
    much. Others may steal from that in turn.
    """
    while True:
        run = _long_run(pool, rank)
        if not run:
            return 0, 0
        word = load_acquire(run)
        count = (_length(word) + 1) // 2
        if count > 0 and replace_if(run, word, word - count):
            end = word & 0xFFFFFFFF
            store_release(pool + SHARES + LINE * rank + _STOLEN, (end - count + 1) << 32 | end)
            return end - count, end - count + 1


@helper
def _work(pool: int, rank: int, scratch: int, steal: bool) -> bool:
    """Run tasks until none is left to claim. Without `steal`, start only if this worker's own share has one."""
    share = pool + SHARES + LINE * rank
    finished = 0
    address = 0
    while True:
        first, end = _claim(share)
        if first == end and finished:
            first, end = _claim(share + _STOLEN)
        if first == end and (finished or steal):
            first, end = _steal(pool, rank)
        if first == end:
            break
        if not finished:
            address = load_acquire(pool + CURRENT)
            _join_stage(scratch)
            for index in range(NEXT_STAGE_RANGES, HINT_RANGES):
                prefetch_when_idle(scratch, index, 0, 0)
        for task in range(first, end):
            call3(stage_at(address).kernel, stage_at(address).arguments, task, scratch)
        finished += end - first
    if not finished:
        return False
    if stage_at(address).predict:  # before the claims are given up, since then the job may be freed
        call3(stage_at(address).predict, stage_at(address).arguments, rank, scratch)
    fence()  # tasks may write past the caches
    if fetch_add(pool + REMAINING, -finished) == finished:
        _open(pool, address + _STAGE_BYTES, scratch)
    return True


@helper
def _sleep(pool: int, rank: int, alarm: int) -> None:
    """A GPU can ring the bell but cannot wake anyone, so one sleeper looks now and then."""
    fetch_add(pool + SLEEPERS, 1)
    sleep_on(pool + ALARM, alarm & 0xFFFFFFFF, settings_at(pool).poll_ns if rank == 0 else _HOUR_NS)
    fetch_add(pool + SLEEPERS, -1)


@Kernel
def serve(pool: int, rank: int, until_done: int) -> int:
    """Be worker `rank`, until the pool stops or, with `until_done`, until the current job ends."""
    settings = settings_at(pool)
    scratch = settings.scratch + rank * SCRATCH_BYTES
    header_at(scratch).workers = settings.workers
    spins = 0
    idle_since = clock()
    last_yield = 0
    alarm = load_acquire(pool + ALARM)
    while (load_acquire(pool + DONE) if until_done else settings.stopped) == 0:
        # Idle workers mostly watch their own share. All of them watching all shares would slow every hand-over.
        steal = (spins + 1) % _SPINS_BETWEEN_STEALS == 0
        job = load_acquire(pool + BELL) if steal or rank == 0 else 0
        if job and replace_if(pool + BELL, job, 0):
            _open(pool, job, scratch)
            spins = 0
        elif _work(pool, rank, scratch, steal):
            spins = 0
            # If another program wants this core, give it up now. Once the time slice ran out, the kernel would take it
            # in the middle of a task, and every worker would wait for that task.
            if not until_done and clock() - last_yield > _TIME_SLICE_NS:
                yield_core()
                last_yield = clock()
        else:
            spins += 1
            _idle(pool, rank, scratch)
            if spins % _SPINS_BETWEEN_YIELDS == 0:
                yield_core()
                if spins == _SPINS_BETWEEN_YIELDS or alarm != load_acquire(pool + ALARM):
                    idle_since = clock()
                    alarm = load_acquire(pool + ALARM)
                elif not until_done and clock() - idle_since > settings.spin_ns:
                    _sleep(pool, rank, alarm)
                    spins += _SPINS_BETWEEN_YIELDS - 1  # look everywhere once, and then sleep again
    return 0


@Kernel
def ring(pool: int, job: int) -> int:
    """Start `job`, or with 0 only wake the workers."""
    if job:
        store_release(pool + DONE, 0)
        store_release(pool + BELL, job)
    _wake(pool)
    return 0
