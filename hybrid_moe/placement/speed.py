"""A roofline model of decode and prefill at a short context: seconds, from bytes, operations and rates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpu_kernels.layout import ceil_div
from hybrid_moe.placement.budget import MemoryNeeds, Plan
from hybrid_moe.placement.profile import Picks, hit_rate

# From an H100 beside a Sapphire Rapids Xeon.
CPU_EFFICIENCY = 0.9  # the fraction of a plain read that the kernels reach
_GPU_EFFICIENCY = 0.8
_LAYER_SECONDS = 30e-6  # small kernels and the hand-off, in a decode step
_STREAMS_SECONDS = 35e-6  # more, in a layer with hyper-connections
_TOKEN_SECONDS = 550e-6  # sampling and the launch
_PREFETCHED_SHARE = 0.5  # of the GPU's turn in a layer, for which idle workers read experts that are then picked
_MOST_PREFETCH_SECONDS = 100e-6  # by then their caches are full
_PYTHON_SECONDS = 600e-6  # a layer, where a step cannot be replayed as a CUDA graph
_PREFILL_LAYER_SECONDS = 800e-6  # attention and the hand-off, in which no expert is read

# The expert cache on a routing trace of Qwen3-30B-A3B at top 6: for each fraction of the experts that the GPU holds,
# the fraction of picks that it served, less one for each copy.
_CACHE_SIZES = 0, 0.03, 0.06, 0.125, 0.25, 0.5, 0.75, 1
_CACHE_HIT_RATES = 0, 0.25, 0.37, 0.53, 0.72, 0.87, 0.94, 1

HitRates = Mapping[int, float]  # by layer: the fraction of picks that the GPU serves


@dataclass(frozen=True)
class CpuRates:
    """What all workers together do in a second."""

    expert_bytes: float  # read, with one token an expert
    dense_bytes: float
    operations: float  # multiplies and adds, with many tokens an expert
    ram_bytes: float  # the most that the workers and the GPU together can read


@dataclass(frozen=True)
class GpuRates:
    """What a GPU does in a second."""

    memory_bytes: float  # in a plain read
    operations: float
    pcie_bytes: float


@dataclass(frozen=True)
class Workload:
    """What one token asks of a model."""

    needs: MemoryNeeds
    top_k: int
    expert_parameters: int  # of one expert
    dense_parameters: int  # of all layers
    streams: int = 1  # residual streams
    prefetches: bool = False  # the next layer's picks are predicted


class Network(NamedTuple):
    """The link between ranks."""

    latency: float  # seconds
    bandwidth: float  # bytes a second


def placed_hit_rates(needs: MemoryNeeds, plan: Plan, picks: Picks | None) -> HitRates:
    """If the experts stay where the plan puts them. Without `picks`, every expert is as likely as any other."""
    return {
        layer: hit_rate({layer: picks[layer] if picks and layer in picks else np.ones(size.experts)}, plan.on_gpu)
        for layer, size in needs.layers.items()
    }


def cached_hit_rates(workload: Workload, plan: Plan, placed: HitRates) -> HitRates:
    """If picks repeat as much as they did in the trace."""
    hit_rates = dict(placed)
    for layer in plan.cached:
        slots = len(plan.on_gpu[layer])
        traced = float(np.interp(slots / workload.needs.layers[layer].experts, _CACHE_SIZES, _CACHE_HIT_RATES))
        hit_rates[layer] = max(placed[layer], min(traced, slots / workload.top_k))
    return hit_rates


def decode_seconds(workload: Workload, hit_rates: HitRates, cpu: CpuRates, gpu: GpuRates | None) -> float:
    """For one token of one sequence."""
    needs = workload.needs
    device_bytes = _GPU_EFFICIENCY * gpu.memory_bytes if gpu else cpu.dense_bytes
    layer_seconds = _LAYER_SECONDS + (_STREAMS_SECONDS if workload.streams > 1 else 0)
    dense_seconds = needs.depth * layer_seconds + (needs.dense + 2 * needs.state) / device_bytes
    prefetch_seconds = 0.0
    if gpu and workload.prefetches:
        prefetch_seconds = min(_PREFETCHED_SHARE * dense_seconds / needs.depth, _MOST_PREFETCH_SECONDS)
    seconds = _TOKEN_SECONDS + dense_seconds
    for layer, size in needs.layers.items():
        picked_bytes = workload.top_k * size.expert_bytes
        gpu_seconds = hit_rates[layer] * picked_bytes / device_bytes
        cpu_seconds = (1 - hit_rates[layer]) * picked_bytes / cpu.expert_bytes
        cpu_seconds -= min(prefetch_seconds, _PREFETCHED_SHARE * cpu_seconds)
        seconds += max(gpu_seconds, cpu_seconds)
    return seconds


def _pass_seconds(workload: Workload, plan: Plan, tokens: int, cpu: CpuRates, gpu: GpuRates | None) -> float:
    needs = workload.needs
    dense_operations = 2 * tokens * workload.dense_parameters
    expert_operations = 2 * tokens * workload.top_k * workload.expert_parameters  # of one layer
    if gpu:
        seconds = needs.dense / gpu.memory_bytes + dense_operations / gpu.operations
        seconds += needs.depth * _PREFILL_LAYER_SECONDS
    else:
        seconds = max(needs.dense / cpu.dense_bytes, dense_operations / cpu.operations)
    for layer, size in needs.layers.items():
        touched_experts = size.experts * (1 - (1 - workload.top_k / size.experts) ** tokens)
        touched_bytes = touched_experts * size.expert_bytes
        cpu_seconds = max(touched_bytes / cpu.expert_bytes, expert_operations / cpu.operations)
        if gpu is None:
            seconds += cpu_seconds
            continue
        # The CPU and the link divide the experts in RAM so that both end together.
        pcie_seconds = touched_bytes / gpu.pcie_bytes
        shared_seconds = max(1 / (1 / cpu_seconds + 1 / pcie_seconds), touched_bytes / cpu.ram_bytes)
        in_ram = 1 - len(plan.on_gpu[layer]) / size.experts
        gpu_seconds = max(touched_bytes / gpu.memory_bytes, expert_operations / gpu.operations)
        seconds += max(in_ram * shared_seconds, gpu_seconds)
    return seconds


def prefill_seconds(workload: Workload, plan: Plan, tokens: int, cpu: CpuRates, gpu: GpuRates | None) -> float:
    """For a prompt with uniform routing. Attention's own arithmetic, which grows with the context, is left out."""
    passes = ceil_div(tokens, plan.chunk)
    return passes * _pass_seconds(workload, plan, round(tokens / passes), cpu, gpu)


def hosts_at_once(top_k: int, hosts: int) -> float:
    """How many times sooner than one host they end a token's picks. The busiest host has more than its part."""
    picks_by_host = np.random.default_rng(0).multinomial(top_k, [1 / hosts] * hosts, size=2000)
    return top_k / picks_by_host.max(1).mean()


def tensor_parallel_seconds(depth: int, hidden: int, ranks: int, link: Network, graph: bool) -> float:
    """What ranks add to a decode step: two ring all-reduces of a float32 row in each layer."""
    all_reduce_seconds = 2 * (ranks - 1) * (link.latency + 4 * hidden / ranks / link.bandwidth)
    return depth * (2 * all_reduce_seconds + (0 if graph else _PYTHON_SECONDS))


def expert_parallel_seconds(needs: MemoryNeeds, hidden: int, ranks: int, link: Network) -> float:
    """What ranks add to a decode step: a header and a float32 row to each other rank, and a row back."""
    layer_seconds = 3 * link.latency + 2 * (ranks - 1) * 4 * hidden / link.bandwidth
    return len(needs.layers) * layer_seconds + needs.depth * _PYTHON_SECONDS
