import json

import pytest
import torch
from safetensors.torch import load_file

import hybrid_moe
from tests.checkpoints import error, token_by_token

RUN = ["granitemoe_bf16", "mixtral_bf16"] + [
    f"qwen3_moe_{scheme}"
    for scheme in ("bf16", "bf16_fused", "w4a16_g32", "w4a16_g128", "w4a16_channel", "w8a16_channel", "w8a16_g128")
]


def check(fixtures, name, tolerance=None, **settings):
    tolerance = tolerance or json.loads((fixtures / "manifest.json").read_text())[name]["tolerance_weight_only"]
    model, expected = hybrid_moe.load(fixtures / name, **settings), load_file(fixtures / name / "expected.safetensors")
    assert error(model(expected["input_ids"]), expected["logits"]) < tolerance, settings
    steps = token_by_token(model, expected["input_ids"][0])
    assert error(steps, expected["logits"][0, 2:]) < tolerance, settings
    return steps


@pytest.mark.parametrize("name", RUN)
def test_logits_match_on_the_cpu(fixtures, name):
    check(fixtures, name, device="cpu")
    check(fixtures, name, 1e-4, device="cpu", moe_backend="torch")
    check(fixtures, name, device="cpu", moe_backend="torch", num_gpu_experts=2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUN)
def test_logits_match_at_every_placement_with_and_without_the_graph(fixtures, name):
    for count in (0, 1, 3, "all"):
        replayed, eager = (check(fixtures, name, num_gpu_experts=count, cuda_graph=graph) for graph in (True, False))
        assert torch.equal(replayed, eager)


def test_all_others_are_refused_and_never_run_wrong(fixtures):
    for name in json.loads((fixtures / "manifest.json").read_text()).keys() - RUN:
        with pytest.raises(hybrid_moe.CheckpointError):
            hybrid_moe.load(fixtures / name)
