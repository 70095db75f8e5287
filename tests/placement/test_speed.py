from dataclasses import replace

import numpy as np
import pytest

from hybrid_moe.placement import speed
from hybrid_moe.placement.budget import LayerSize, MemoryNeeds, Plan
from hybrid_moe.placement.speed import CpuRates, GpuRates, Workload

# Three layers of four experts of 100 MB, top 2, and no dense weights.
NEEDS = MemoryNeeds(dict.fromkeys(range(3), LayerSize(4, 10**8)), 3, 0, 0, 0, 0, 0, 4096)
WORKLOAD = Workload(NEEDS, top_k=2, expert_parameters=10**8, dense_parameters=0)
CPU = CpuRates(expert_bytes=1e9, dense_bytes=1e9, operations=1e11, ram_bytes=1e11)
GPU = GpuRates(memory_bytes=1e12, operations=1e15, pcie_bytes=1e9)


def holding(count, chunk=4096):
    return Plan(dict.fromkeys(range(3), tuple(range(count))), 4096, 4096, chunk, 0, 0)


def test_a_token_costs_the_bytes_that_the_cpu_reads():
    def seconds(plan, picks=None):
        return speed.decode_seconds(WORKLOAD, speed.placed_hit_rates(NEEDS, plan, picks), CPU, GPU)

    assert seconds(holding(0)) == pytest.approx(0.6, rel=0.01)
    assert seconds(holding(2)) == pytest.approx(0.3, rel=0.01)
    assert seconds(holding(2), dict.fromkeys(range(3), np.array([5, 4, 1, 0]))) == pytest.approx(0.06, rel=0.02)


def test_a_cache_serves_no_more_picks_than_it_has_slots():
    plan = replace(holding(1), cached=frozenset({0}))
    assert speed.cached_hit_rates(WORKLOAD, plan, speed.placed_hit_rates(NEEDS, plan, None)) == {
        0: 0.5,
        1: 0.25,
        2: 0.25,
    }


def test_a_prompt_is_bound_by_reading_arithmetic_the_link_or_the_ram():
    def seconds(tokens, plan=None, cpu=CPU, gpu=GPU):
        return pytest.approx(speed.prefill_seconds(WORKLOAD, plan or holding(0), tokens, cpu, gpu), rel=0.02)

    assert seconds(20, gpu=None) == 1.2  # every expert is read once
    assert seconds(1000, gpu=None) == 12  # 1.2e12 operations
    assert seconds(20) == 0.6  # the link takes half
    assert seconds(20, cpu=replace(CPU, ram_bytes=1.5e9)) == 0.8
    assert seconds(20, holding(2)) == 0.3
    assert seconds(40, holding(0, chunk=20)) == 1.2  # each pass reads them again


def test_workers_prefetch_only_during_a_gpus_turn():
    def saved(gpu):
        plain = speed.decode_seconds(WORKLOAD, dict.fromkeys(range(3), 0), CPU, gpu)
        return plain - speed.decode_seconds(replace(WORKLOAD, prefetches=True), dict.fromkeys(range(3), 0), CPU, gpu)

    assert saved(None) == 0 < saved(GPU) < 3 * speed._LAYER_SECONDS
