import random
import re
from dataclasses import replace

import pytest
import torch

from hybrid_moe import ConfigError
from hybrid_moe.backends.hardware import with_workers
from hybrid_moe.config import read_config
from hybrid_moe.loader.inspection import inspect_synthetic
from hybrid_moe.placement.budget import LayerSize, MemoryNeeds, plan_for_cpu, plan_for_gpu
from hybrid_moe.tools.shapes import synthetic_config

MIB, GIB = 1 << 20, 1 << 30
NEEDS = MemoryNeeds(
    dict.fromkeys(range(48), LayerSize(128, 2400 << 10)), 48, GIB, 600 * MIB, 96 << 10, 90 << 10, 256 * MIB, 40960
)


def spent(plan):
    return NEEDS.dense + plan.gpu_experts + plan.context * NEEDS.kv_per_token + plan.chunk * NEEDS.scratch_per_token


def test_auto_fills_what_is_free_and_no_more():
    for free in random.Random(0).sample(range(3 * GIB, 18 * GIB), 20):
        plan = plan_for_gpu(read_config(), NEEDS, free, 64 * GIB)
        counts = [len(ids) for ids in plan.on_gpu.values()]
        assert free - 400 * MIB < spent(plan) + NEEDS.ring < free
        assert max(counts) - min(counts) <= 1
        assert plan.gpu_experts + plan.cpu_experts == 48 * 128 * 2400 << 10


def test_listed_layers_are_served_before_those_on_auto():
    layers = {"0-3": {"num_gpu_experts": "all"}, 5: {"num_gpu_experts": 0}, 47: {"gpu_experts": [90, 5]}}
    plan = plan_for_gpu(read_config(layers=layers), NEEDS, 8 * GIB, 64 * GIB)
    assert [plan.on_gpu[layer] for layer in (3, 5, 47)] == [tuple(range(128)), (), (5, 90)]
    assert 0 < len(plan.on_gpu[4]) < 128
    assert plan.context == 32768


@pytest.mark.parametrize(
    ("free", "kv_per_token", "settings", "context"),
    [
        (12, 96 << 10, {}, 32768),
        (24, 96 << 10, {}, 65536),
        (12, 20 << 10, {}, 131072),
        (12, 20 << 10, {"num_gpu_experts": 70}, 32768),
        (40, 96 << 10, {}, 131072),
    ],
)
def test_the_default_context_grows_where_there_is_room_to_spare(free, kv_per_token, settings, context):
    needs = replace(NEEDS, kv_per_token=kv_per_token, context_limit=262144)
    assert plan_for_gpu(read_config(**settings), needs, free * GIB, 64 * GIB).context == context


def test_a_longer_context_never_crowds_a_model_out_of_the_ram():
    needs = replace(NEEDS, kv_per_token=20 << 10, context_limit=262144)
    assert plan_for_gpu(read_config(), needs, 12 * GIB, 8 * GIB).context == 32768


def test_the_count_that_a_refusal_suggests_fits():
    for free in random.Random(1).sample(range(3 * GIB, 17 * GIB), 20):
        with pytest.raises(ConfigError) as caught:
            plan_for_gpu(read_config(num_gpu_experts=127), NEEDS, free, 64 * GIB)
        count = int(re.search(r"Use (\d+) or fewer", str(caught.value))[1])
        assert spent(plan_for_gpu(read_config(num_gpu_experts=count), NEEDS, free, 64 * GIB)) < free


def test_a_gpu_too_small_for_the_dense_weights_names_the_fix():
    with pytest.raises(ConfigError, match="--quantize-dense int8"):
        plan_for_gpu(read_config(), NEEDS, GIB, 64 * GIB)


def test_a_model_may_fit_only_in_both_memories_together():
    assert plan_for_gpu(read_config(), NEEDS, 16 * GIB, 8 * GIB).cpu_experts < 6 * GIB
    with pytest.raises(ConfigError, match="of RAM"):
        plan_for_cpu(read_config(), NEEDS, 8 * GIB, stand_in=False)


def test_a_budget_caps_the_plan_unless_less_is_free():
    for budget in random.Random(2).sample(range(3000, 18000), 10):
        capped = plan_for_gpu(read_config(gpu_memory=f"{budget}MiB"), NEEDS, 80 * GIB, 64 * GIB)
        assert capped == plan_for_gpu(read_config(gpu_memory="80GiB"), NEEDS, budget * MIB, 64 * GIB)
        assert (budget - 400) * MIB < spent(capped) + NEEDS.ring < budget * MIB


@pytest.mark.parametrize("settings", [{}, {"max_context": 40000}, {"num_gpu_experts": 50}, {"num_gpu_experts": 3}])
def test_a_budget_too_small_is_told_the_smallest_that_works(settings):
    def plan(gibibytes):
        return plan_for_gpu(read_config(gpu_memory=f"{gibibytes:.1f}GiB", **settings), NEEDS, 80 * GIB, 64 * GIB)

    with pytest.raises(ConfigError, match="smallest gpu_memory") as caught:
        plan(0.5)
    least = float(re.search(r"works is ([\d.]+)GiB", str(caught.value))[1])
    assert spent(plan(least)) < least * GIB
    for tenths in range(5, round(10 * least)):
        with pytest.raises(ConfigError):
            plan(tenths / 10)


@pytest.mark.parametrize(("shape", "full_layers", "window"), [("gpt-oss-120b", 18, 128), ("gemma-4-26b-a4b", 5, 1024)])
@pytest.mark.parametrize("settings", [{}, {"max_batch": 1, "chunked_prefill_size": 128}], ids=["default", "least"])
def test_layers_with_a_sliding_window_keep_little_more_than_it(shape, full_layers, window, settings):
    tokens = 131072
    config = read_config(max_context=tokens, **settings)
    weights = inspect_synthetic(config, synthetic_config(shape, "int4", group=32)).model_weights
    needs = weights.needs(with_workers(config, torch.device("cuda"), "triton"))
    plan = plan_for_gpu(config, needs, 24 << 30, 256 << 30)
    spans = [attention.window or tokens for attention in weights.family.attention]
    assert sorted(spans) == [window] * (len(spans) - full_layers) + [tokens] * full_layers
    pairs = zip(spans, weights.family.attention, strict=True)
    least = sum(4 * span * attention.kv_heads * attention.head_dim for span, attention in pairs)
    rope_tables = 0 if settings else tokens * weights._rope_bytes
    assert least < plan.cache * needs.kv_per_token - rope_tables + needs.window_bytes(plan.window_pages) < 1.1 * least
    assert settings or plan.chunk == 8192
