"""Worker threads, and the jobs that they run."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cpu_kernels import scheduler, topology
from cpu_kernels.isa import Isa
from cpu_kernels.jit import Kernel
from cpu_kernels.memory import Workspace, allocate

MAX_THREADS = 1024
STATE_BYTES = scheduler.SHARES + scheduler.LINE * MAX_THREADS


class Team(NamedTuple):
    first_rank: int
    node: int | None  # None where the layout is not the machine's own


class Stage(NamedTuple):
    kernel: Kernel
    arguments: np.ndarray  # one record
    tasks: int  # an earlier stage of the job may rewrite it
    keep: Any = None  # whatever owns the addresses in the arguments
    foresee: Kernel | None = None  # runs on each worker that has ended its part; see `scheduler.expect`


class Job:
    """Stages that run in order. A job may run any number of times."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = list(stages)
        rows = [
            (s.kernel.address, s.arguments.ctypes.data, s.tasks, s.foresee.address if s.foresee else 0)
            for s in self.stages
        ]
        self._table = np.array([*rows, (0, 0, 0, 0)], scheduler.STAGE)
        self.address: int = self._table.ctypes.data


def _serve(state: np.ndarray, memory: object, rank: int, cpus: set[int] | None) -> None:
    """Holds the pool's memory, but not the pool, so that an unused pool is collected and stops its threads."""
    if cpus:
        os.sched_setaffinity(0, cpus)
    scheduler.serve(state.ctypes.data, rank, 0)


def _stop(state: np.ndarray, threads: list[threading.Thread]) -> None:
    state[: scheduler.SETTINGS.itemsize].view(scheduler.SETTINGS)["stopped"] = 1
    scheduler.ring(state.ctypes.data, 0)
    for thread in threads:
        thread.join()


def _assign(threads: int, nodes: int, caller_works: bool) -> tuple[list[Team], list[set[int] | None]]:
    """Teams of neighbouring ranks, and the CPUs of each rank.

    A pool that fills the machine pins its workers, and leaves the first core to Python. A smaller one probably shares
    the machine, perhaps with another pool, so a worker is held to its node at most.
    """
    real = topology.cores_by_node()
    cores = [(node, core) for node, members in real.items() for core in members][not caller_works :]
    spread = [cores[rank * len(cores) // threads] for rank in range(threads)] if cores else []
    owners = [node for node, _ in spread]
    if nodes > 1 and len(set(owners)) == nodes:
        teams = [Team(owners.index(node), node) for node in dict.fromkeys(owners)]
        places: list[set[int] | None] = [set().union(*real[node]) for node in owners]
    else:
        teams, places = [Team(team * threads // nodes, None) for team in range(nodes)], [None] * threads
    return teams, [core for _, core in spread] if threads == len(cores) else places


class Pool:
    """`threads` workers that run one job at a time, in a team for each of `nodes` NUMA nodes.

    With `caller_works`, the thread that calls `sync` is one of them. Without, all run in the background, and a GPU can
    start jobs by itself if `state` is STATE_BYTES of zeroed memory that it reaches.
    """

    def __init__(
        self, threads: int, isa: Isa, caller_works: bool = True, nodes: int = 1, state: np.ndarray | None = None
    ) -> None:
        self.most_threads, self.isa, self.caller_works = threads, isa, caller_works
        self.teams = _assign(threads, nodes, caller_works)[0]
        self.workspace = Workspace()
        self.state = allocate(STATE_BYTES) if state is None else state
        self._recorded: list[Stage] | None = None
        self._address = self.state.ctypes.data
        self._scratch = allocate(threads * scheduler.SCRATCH_BYTES)
        self._done = self.state[scheduler.DONE :][:8].view(np.int64)
        self._job: Job | None = None
        self._hints: list[Job] = []
        self._start(threads)

    def resize(self, threads: int) -> None:
        """To at most as many as at first, between jobs. Jobs and the experts' memory stay valid."""
        self.close()
        self._start(min(threads, self.most_threads))

    def _start(self, threads: int) -> None:
        self.threads, caller_works = threads, self.caller_works
        places = _assign(threads, min(threads, len(self.teams)), caller_works)[1]
        # Spin through the gaps between the layers and tokens of a request; a GPU leaves longer ones.
        spin_ns = 2_000_000 if caller_works else 30_000_000
        settings = self.state[: scheduler.SETTINGS.itemsize].view(scheduler.SETTINGS)
        settings[0] = (threads, self._scratch.ctypes.data, spin_ns, 10_000_000, 0)
        self._done[0] = 1
        scheduler.serve(self._address, 0, 1)  # compiles here, where an error or Ctrl-C reaches the caller
        self.wake()

        memory = self._scratch, self._hints
        workers = [
            threading.Thread(target=_serve, args=(self.state, memory, rank, cpus), name="hybrid-moe", daemon=True)
            for rank, cpus in list(enumerate(places))[caller_works:]
        ]
        for worker in workers:
            worker.start()
        self.close = weakref.finalize(self, _stop, self.state, workers)

    def wake(self) -> None:
        """Have the workers spinning, for jobs that a GPU is about to start."""
        scheduler.ring(self._address, 0)

    def hint(self, stage: Stage) -> int:
        """What to write to `scheduler.HINT` for this stage. It is kept for good, so it must not keep the pool."""
        self._hints.append(Job([stage]))
        return self._hints[-1].address

    def submit(self, job: Job) -> None:
        """Start a job and return at once. Its arrays must be left alone until `sync` returns."""
        self.sync()
        self._job = job  # kept even if Ctrl-C unwinds the caller, since the workers still write to its arrays
        scheduler.ring(self._address, job.address)

    def sync(self) -> None:
        """Wait for the job that is running, whoever started it."""
        if self.caller_works and not self._done[0]:
            scheduler.serve(self._address, 0, 1)
        while not self._done[0]:
            time.sleep(0)
        self._job = None

    def run(self, job: Job) -> None:
        self.submit(job)
        self.sync()

    def launch(self, stages: list[Stage], wait: bool = True) -> None:
        """Run stages now, unless they are being recorded."""
        if self._recorded is None:
            (self.run if wait else self.submit)(Job(stages))
        else:
            self._recorded += stages

    def record(self, function: Callable[[], Any]) -> tuple[Job, Any]:
        """All that `function` launches as one job, the CPU's counterpart of a CUDA graph, and what it returns."""
        self._recorded = []
        try:
            result = function()
            return Job(self._recorded), result
        finally:
            self._recorded = None
