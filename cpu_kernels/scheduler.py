"""The loop that workers run, without Python: claim tasks, advance the job, sleep when there is none.

A job is a run of stages that ends with a null kernel. A stage is `tasks` calls of `kernel(arguments, task, scratch)`.
Each worker gets a contiguous share of a stage's tasks, so that it streams through memory, and then takes tasks from
the far end of other shares. There is no barrier: whoever finishes a stage's last task opens the next stage, so a worker
that is slow or descheduled delays only the task it holds. A worker that has nothing to claim fetches into its cache the
weights that it expects to read next, so that the RAM does not idle between stages, or while the GPU has its turn.

The pool's state is a page of words, each on cache lines of its own. To start a job, clear DONE and write the job's
address to BELL. A GPU kernel can do both. It can also write to HINT the address of a stage, whose `foresee` each worker
then runs once, as soon as it has nothing else to do.
"""

from typing import Any

from cpu_kernels.intrinsics import (
    call3,
    clock,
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

STAGE, stage_at = record("kernel arguments tasks foresee")
SETTINGS, settings_at = record("workers scratch spin_ns poll_ns stopped")
_STAGE_BYTES = STAGE.itemsize

LINE = 128  # the CPU fetches cache lines in pairs
BELL, DONE, HINT, CURRENT, REMAINING, ALARM, SLEEPERS, SHARES = (LINE * index for index in range(1, 9))
SCRATCH_BYTES = 6 << 20  # for each worker. Its first word is zero whenever the worker joins a stage
_HOUR_NS, _TURN_NS = 3600 * 10**9, 300_000
_FETCH_STEP = 1024  # bytes between two looks for work
_WORKERS, _HINTED, _RANGES = 2, 3, 4  # words of the scratch
NEAR, FAR, _RANGE_COUNT = 0, 2, 6  # the first range of a worker's next stage, and of a hint


@helper
def following(scratch: int, steps: int) -> Any:
    """A later stage of the job, for a stage of one task that decides how many tasks the others have."""
    return stage_at(int64s(scratch)[1] + steps * _STAGE_BYTES)


@helper
def expect(scratch: int, index: int, address: int, nbytes: int) -> None:
    """For `foresee(arguments, rank, scratch)`: set one of the ranges that this worker fetches, in order, while idle."""
    int64s(scratch)[_RANGES + 2 * index], int64s(scratch)[_RANGES + 2 * index + 1] = address, address + nbytes


@helper
def first_task(scratch: int, rank: int, tasks: int) -> int:
    """For `foresee`: where a worker's share of a stage would start."""
    return rank * tasks // int64s(scratch)[_WORKERS]


@helper
def _pass_time(pool: int, rank: int, scratch: int) -> None:
    words, hint = int64s(scratch), load_acquire(pool + HINT)
    if hint != words[_HINTED]:
        words[_HINTED] = hint
        call3(stage_at(hint).foresee, stage_at(hint).arguments, rank, scratch)
    for at in range(_RANGES, _RANGES + 2 * _RANGE_COUNT, 2):
        if words[at] < words[at + 1]:
            for address in range(words[at], words[at] + _FETCH_STEP, 64):
                prefetch(address)
            words[at] += _FETCH_STEP
            return
    pause()


@helper
def _rouse(pool: int) -> None:
    fetch_add(pool + ALARM, 1)
    if load_acquire(pool + SLEEPERS):
        wake_sleepers(pool + ALARM)


@helper
def _open(pool: int, address: int, scratch: int) -> None:
    """Run stages of one task here, up to the first that is worth sharing."""
    while stage_at(address).kernel:
        stage = stage_at(address)
        if stage.tasks > 1:
            tasks, workers = stage.tasks, settings_at(pool).workers
            store_release(pool + CURRENT, address)
            store_release(pool + REMAINING, tasks)
            for rank in range(workers):
                first, end = rank * tasks // workers, (rank + 1) * tasks // workers
                store_release(pool + SHARES + LINE * rank, first << 32 | end)
            if load_acquire(pool + SLEEPERS):
                _rouse(pool)
            return
        if stage.tasks:
            int64s(scratch)[0], int64s(scratch)[1] = 0, address
            call3(stage.kernel, stage.arguments, 0, scratch)
        address += _STAGE_BYTES
    store_release(pool + DONE, 1)


@helper
def _claim(share: int, from_front: bool) -> int:
    """A task of the current stage, or -1. The stage cannot end while a claim is held, so no claim is ever stale."""
    while True:
        word = load_acquire(share)
        first, end = word >> 32, word & 0xFFFFFFFF
        if first >= end:
            return -1
        if replace_if(share, word, word + (1 << 32) if from_front else word - 1):
            return first if from_front else end - 1


@helper
def _work(pool: int, rank: int, scratch: int, steal: bool) -> bool:
    """Run tasks until none is left to claim. Without `steal`, start only if this worker's own share has one."""
    workers, finished, address = settings_at(pool).workers, 0, 0
    for step in range(workers):
        share = pool + SHARES + LINE * ((rank + step) % workers)
        while True:
            task = _claim(share, step == 0)
            if task < 0:
                break
            if not finished:
                address = load_acquire(pool + CURRENT)
                int64s(scratch)[0] = 0
                for index in range(NEAR, FAR):
                    expect(scratch, index, 0, 0)
            call3(stage_at(address).kernel, stage_at(address).arguments, task, scratch)
            finished += 1
        if not (finished or steal):
            break
    if finished and stage_at(address).foresee:  # before the claims are given up, since then the job may be freed
        call3(stage_at(address).foresee, stage_at(address).arguments, rank, scratch)
    if finished and fetch_add(pool + REMAINING, -finished) == finished:
        _open(pool, address + _STAGE_BYTES, scratch)
    return finished > 0


@Kernel
def serve(pool: int, rank: int, until_done: int) -> int:
    """Be worker `rank`, until the pool stops or, with `until_done`, until the current job ends."""
    settings = settings_at(pool)
    scratch = settings.scratch + rank * SCRATCH_BYTES
    int64s(scratch)[_WORKERS] = settings.workers
    idle, since, yielded, alarm = 0, clock(), 0, load_acquire(pool + ALARM)
    while (load_acquire(pool + DONE) if until_done else settings.stopped) == 0:
        # Idle workers mostly watch their own share. All of them watching all shares would slow every hand-over.
        thorough = idle % 64 == 63
        job = load_acquire(pool + BELL) if thorough or rank == 0 else 0
        if job and replace_if(pool + BELL, job, 0):
            _open(pool, job, scratch)
            idle = 0
        elif _work(pool, rank, scratch, thorough):
            idle = 0
            # If another program wants this core, give it up now. Once the time slice ran out, the kernel would take it
            # in the middle of a task, and every worker would wait for that task.
            if not until_done and clock() - yielded > _TURN_NS:
                yield_core()
                yielded = clock()
        else:
            idle += 1
            _pass_time(pool, rank, scratch)
            if idle % 1024 == 0:
                yield_core()
                if idle == 1024 or alarm != load_acquire(pool + ALARM):
                    since, alarm = clock(), load_acquire(pool + ALARM)
                elif not until_done and clock() - since > settings.spin_ns:
                    fetch_add(pool + SLEEPERS, 1)
                    # A GPU can ring the bell but cannot wake anyone, so one sleeper looks now and then.
                    sleep_on(pool + ALARM, alarm & 0xFFFFFFFF, settings.poll_ns if rank == 0 else _HOUR_NS)
                    fetch_add(pool + SLEEPERS, -1)
                    idle += 1023
    return 0


@Kernel
def ring(pool: int, job: int) -> int:
    """Start `job`, or with 0 only wake the workers."""
    if job:
        store_release(pool + DONE, 0)
        store_release(pool + BELL, job)
    _rouse(pool)
    return 0
