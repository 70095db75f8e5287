import json

import pytest
import torch
from safetensors.torch import load_file

import hybrid_moe
from hybrid_moe.cli import main
from tests.checkpoints import error, token_by_token

_SCHEMES = """
    bf16 bf16_fused w4a16_g32 w4a16_g128 w4a16_channel w4a16_asym w4a16_actorder w8a16_channel w8a16_g128 gptq
    gptq_desc_act awq w4a8_fp8 w4a8_int8 w8a8_int8 fp8_block fp8_dynamic fp8_static mixed modelopt_nvfp4 nvfp4 mxfp4
    mxfp8
"""
_FAMILIES = "granitemoe mixtral deepseek_v2 deepseek_v3 glm4_moe llama4_text olmoe qwen2_moe qwen3_next"
RUN = [*(f"qwen3_moe_{scheme}" for scheme in _SCHEMES.split()), *(f"{family}_bf16" for family in _FAMILIES.split())]
RUN += ["kimi_k2_w4a16_g32", "deepseek_v3_fp8_block", "gpt_oss_mxfp4"]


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
    # The library that made one fixture decodes its weights to bfloat16.
    check(fixtures, name, 0.005 if name == "qwen3_moe_nvfp4" else 1e-4, device="cpu", moe_backend="torch")
    check(fixtures, name, device="cpu", moe_backend="torch", num_gpu_experts=2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUN)
def test_logits_match_at_every_placement_with_and_without_the_graph(fixtures, name):
    for count in (0, "all"):
        check(fixtures, name, num_gpu_experts=count)
    check(fixtures, name, num_gpu_experts=1, miss_share=0.5)
    fixed = {"num_gpu_experts": 3, "placement": "static"}
    assert torch.equal(*(check(fixtures, name, cuda_graph=graph, **fixed) for graph in (True, False)))


@pytest.mark.parametrize("name", ["qwen3_moe_lora", "qwen3_moe_lora_fused"])
@pytest.mark.parametrize(
    "settings", [{"device": "cpu"}, {"moe_backend": "torch", "num_gpu_experts": 2}, {"num_gpu_experts": 3}], ids=str
)
def test_adapters_match(fixtures, name, settings):
    manifest, expected = (
        json.loads((fixtures / "manifest.json").read_text()),
        load_file(fixtures / name / "expected.safetensors"),
    )
    model = hybrid_moe.load(fixtures / manifest[name]["base"], lora={"tuned": fixtures / name}, **settings)
    assert error(model(expected["input_ids"], adapter="tuned"), expected["logits"]) < manifest[name]["tolerance"]
    assert {case for case in manifest if "lora" not in case} == set(RUN)


@pytest.mark.parametrize(
    "name", ["deepseek_v3_fp8_block", *(f"qwen3_moe_fp8_{s}" for s in ("block", "dynamic", "static"))]
)
def test_fp8_runs_once_it_is_converted(fixtures, tmp_path, name):
    assert (
        main(["quantize", str(fixtures / name), "--quantize=int8", "--quantize-group-size=32", f"--output={tmp_path}"])
        == 0
    )
    tolerance = json.loads((fixtures / "manifest.json").read_text())[name]["tolerance_weight_only"]
    expected = load_file(fixtures / name / "expected.safetensors")
    assert error(hybrid_moe.load(tmp_path, device="cpu")(expected["input_ids"]), expected["logits"]) < tolerance
