"""How fast this machine reads weights. Each rate is measured once, and kept beside the compiled kernels."""

import contextlib
import hashlib
import logging
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from cpu_kernels import jit, topology
from cpu_kernels.experts import Experts
from cpu_kernels.layout import ExpertLayout
from cpu_kernels.pool import Job, Pool
from hybrid_moe.moe.hardware import Hardware

log = logging.getLogger(__name__)

_SAMPLE_BYTES, _SECONDS = 2 << 30, 2  # far more than any L3 cache


def _remembered(key: object, measure: Callable[[], float], again: bool) -> float:
    path = jit.cache_folder() / f"rate-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    with contextlib.suppress(OSError, ValueError):
        if not again and 0 < (rate := float(path.read_text())) < float("inf"):
            return rate
    log.info("Measuring this machine; later plans reuse the result")
    rate = float(measure())
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(repr(rate))
    return rate


def _time_experts(hardware: Hardware, layout: ExpertLayout, top_k: int) -> float:
    pool = Pool(hardware.threads, hardware.isa, True, hardware.nodes)
    calls = min(1024, max(1, min(_SAMPLE_BYTES, topology.available_ram() // 2) // (top_k * layout.nbytes)))
    layers = [Experts(pool, layout, top_k, range(top_k)) for _ in range(calls)]
    for layer in layers:
        for memory, _ in layer.slices:
            memory[:] = 0x30  # small and finite in every type
    x, out = np.ones((2, 1, layout.hidden), np.float32)
    ids, weights = np.arange(top_k, dtype=np.int32)[None], np.ones((1, top_k), np.float32)
    job, times = Job(stage for layer in layers for stage in layer.stages(x, ids, weights, out)), [time.perf_counter()]
    while len(times) < 4 or times[-1] - times[0] < _SECONDS:
        pool.run(job)
        times.append(time.perf_counter())
    return calls * top_k * layout.nbytes / statistics.median(np.diff(times))


def cpu_rate(hardware: Hardware, layout: ExpertLayout, top_k: int, again: bool) -> float:
    """Bytes a second at which the workers run one token's experts. Few cores may not keep up with the RAM."""
    key = hardware.isa.name, hardware.threads, hardware.nodes, layout, top_k
    return _remembered(key, lambda: _time_experts(hardware, layout, top_k), again)


def _time_gpu_read() -> float:
    memory, seconds = torch.ones(min(1 << 28, torch.cuda.mem_get_info()[0] // 8), device="cuda"), []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        memory.sum()  # keeps the GPU busy while the timed one is queued
        start.record()
        memory.sum()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1e3)
    return memory.nbytes / statistics.median(seconds)


def gpu_rate(again: bool) -> float:
    return _remembered(torch.cuda.get_device_name(), _time_gpu_read, again)
