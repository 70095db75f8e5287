import gc
import threading
import time

import numpy as np
import pytest

from cpu_kernels import scheduler
from cpu_kernels.intrinsics import fetch_add, int64s, load_acquire, pause
from cpu_kernels.isa import supported
from cpu_kernels.jit import Kernel
from cpu_kernels.pool import Job, Pool, Stage


@Kernel
def _count(counts, task, scratch):
    fetch_add(counts + 8 * task, 1)
    return 0


@Kernel
def _first_waits_for_the_rest(words, task, scratch):
    """words = [tasks finished, tasks that the first one waits for]"""
    while task == 0 and load_acquire(words) < int64s(words)[1]:
        pause()
    fetch_add(words, 1)
    return 0


@Kernel
def _thief_stalls(words, task, scratch):
    """words = [tasks finished, whether task 25 has begun]. Task 0 holds its worker, so another steals from 25 on."""
    if task == 25:
        fetch_add(words + 8, 1)
    while (task == 0 and not load_acquire(words + 8)) or (task == 25 and load_acquire(words) < 99):
        pause()
    fetch_add(words, 1)
    return 0


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("threads", "caller_works"), [(1, True), (1, False), (5, True), (5, False)])
def test_every_task_runs_once(threads, caller_works):
    pool = Pool(threads, supported()[0], caller_works)
    sizes = [3, 0, 1, 1000, 2, 17]
    counts = np.zeros((len(sizes), 1001), np.int64)
    job = Job(Stage(_count, row, size) for row, size in zip(counts, sizes, strict=True))
    for _ in range(200):
        pool.run(job)
    assert np.array_equal(counts, 200 * (np.arange(1001) < np.array(sizes)[:, None]))


def test_others_take_the_share_of_a_stalled_worker():
    words = np.array([0, 99])
    Pool(2, supported()[0]).run(Job([Stage(_first_waits_for_the_rest, words, 100)]))
    assert words[0] == 100


def test_others_take_back_what_a_stalled_worker_has_stolen():
    words = np.array([0, 0])
    Pool(2, supported()[0]).run(Job([Stage(_thief_stalls, words, 100)]))
    assert words[0] == 100


def test_submit_returns_before_the_job_ends():
    pool = Pool(2, supported()[0])
    words = np.array([0, 5])
    pool.submit(Job([Stage(_first_waits_for_the_rest, words, 1)]))
    assert words[0] == 0
    words[0] = 5
    pool.sync()
    assert words[0] == 6


def test_idle_workers_sleep_and_wake():
    pool = Pool(3, supported()[0], caller_works=False)
    counts = np.zeros(9, np.int64)
    wait_until(lambda: pool.state[scheduler.SLEEPERS] == 3)
    pool.run(Job([Stage(_count, counts, 9)]))
    assert counts.all()


def test_a_dropped_pool_ends_its_threads():
    before = set(threading.enumerate())
    pool = Pool(4, supported()[0])
    workers = set(threading.enumerate()) - before
    del pool
    gc.collect()
    assert len(workers) == 3
    assert not any(worker.is_alive() for worker in workers)


def test_each_idle_worker_takes_a_hint_once():
    pool = Pool(3, supported()[0], caller_works=False)
    counts = np.zeros((2, 3), np.int64)
    for row in counts:
        pool.state[scheduler.HINT :][:8].view(np.int64)[0] = pool.hint(Stage(_count, row, 0, predict=_count))
        pool.wake()
        wait_until(row.all)
    assert (counts == 1).all()
