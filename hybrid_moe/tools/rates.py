"""Measures how fast this machine reads weights and multiplies. Each rate is kept beside the compiled kernels."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from cpu_kernels import topology
from cpu_kernels.experts import CpuExperts
from cpu_kernels.layout import ExpertLayout
from cpu_kernels.pool import Job, Pool
from hybrid_moe.backends.hardware import Hardware
from hybrid_moe.backends.timing import gpu_read, graph_seconds, remembered

_READ_BYTES = 2 << 30  # far more than any L3 cache
_MATMUL_BYTES = 64 << 20
_MATMUL_ROWS = 64  # an expert
_MAX_LAYERS = 1024
_SECONDS = 2
_GPU_MATMUL_SIDE = 4096
_GPU_MATMUL_EFFICIENCY = 0.55  # of our grouped matmuls on quantized weights, against one large dense matmul


def expert_parameters(layout: ExpertLayout) -> int:
    return (layout.sides + 1) * layout.hidden * layout.intermediate


def _median_seconds(call: Callable[[], object]) -> float:
    times = [time.perf_counter()]
    while len(times) < 4 or times[-1] - times[0] < _SECONDS:
        call()
        times.append(time.perf_counter())
    return statistics.median(np.diff(times))


def _expert_seconds(hardware: Hardware, layout: ExpertLayout, top_k: int, rows: int, sample_bytes: int) -> float:
    """The time of one expert on `rows` tokens, in a run of layers that hold about `sample_bytes` together."""
    pool = Pool(hardware.threads, hardware.isa, True, hardware.nodes)
    sample_bytes = min(sample_bytes, topology.available_ram() // 2)
    depth = min(_MAX_LAYERS, max(1, sample_bytes // (top_k * layout.nbytes)))
    layers = [CpuExperts(pool, layout, top_k, range(top_k)) for _ in range(depth)]
    for layer in layers:
        for memory, _ in layer.slices:
            memory[:] = 0x30  # small and finite in every type
    x = np.ones((rows, layout.hidden), np.float32)
    out = np.empty_like(x)
    ids = np.tile(np.arange(top_k, dtype=np.int32), (rows, 1))
    weights = np.ones((rows, top_k), np.float32)
    job = Job(stage for layer in layers for stage in layer.stages(x, ids, weights, out))
    return _median_seconds(lambda: pool.run(job)) / (depth * top_k)


def cpu_read(hardware: Hardware, layout: ExpertLayout, top_k: int, again: bool) -> float:
    """Bytes a second at which the workers run one token's experts. Few cores may not keep up with the RAM."""

    def measure() -> float:
        return layout.nbytes / _expert_seconds(hardware, layout, top_k, 1, _READ_BYTES)

    key = "read", hardware.isa.name, hardware.threads, hardware.nodes, layout, top_k
    return remembered(key, measure, again, f"how fast the CPU reads {layout.up_format}")


def cpu_operations(hardware: Hardware, layout: ExpertLayout, top_k: int, again: bool) -> float:
    """Multiplies and adds a second, on a prompt."""

    def measure() -> float:
        seconds = _expert_seconds(hardware, layout, top_k, _MATMUL_ROWS, _MATMUL_BYTES)
        return 2 * _MATMUL_ROWS * expert_parameters(layout) / seconds

    key = "matmul", hardware.isa.name, hardware.threads, hardware.nodes, layout, top_k
    return remembered(key, measure, again, "how fast the CPU multiplies")


def gpu_memory_read(again: bool) -> float:
    """Bytes a second."""
    return remembered(torch.cuda.get_device_name(), gpu_read, again, "the GPU's memory")


def gpu_operations(again: bool) -> float:
    """Multiplies and adds a second."""

    def measure() -> float:
        matrix = torch.randn(_GPU_MATMUL_SIDE, _GPU_MATMUL_SIDE, dtype=torch.float16, device="cuda")
        return _GPU_MATMUL_EFFICIENCY * 2 * _GPU_MATMUL_SIDE**3 / graph_seconds(lambda: matrix @ matrix)

    return remembered(("matmul", torch.cuda.get_device_name()), measure, again, "how fast the GPU multiplies")


def pcie_copy(again: bool) -> float:
    """Bytes a second, from pinned RAM to the GPU."""

    def measure() -> float:
        source = torch.ones(128 << 20, dtype=torch.uint8, pin_memory=True)
        target = torch.empty_like(source, device="cuda")
        return source.nbytes / graph_seconds(lambda: target.copy_(source, non_blocking=True))

    return remembered(("pcie", torch.cuda.get_device_name()), measure, again, "the PCIe link")
