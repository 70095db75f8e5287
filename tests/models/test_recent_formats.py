"""The recent families in the quantized layouts that they are published in, against the same values as floats."""

import re
import shutil

import pytest
import torch

from tests.checkpoints import edit_json, edit_tensors, error, token_by_token
from tests.engine.scripting import EXACT
from tests.models.hf.test_published_layouts import E2M1
from tests.models.test_recent_families import ALL_EXPERTS, ALL_KEYS, build, load

FP8 = torch.float8_e4m3fn


def fp8_blocks(name, weight):
    """The tensors that stand for a matrix, and its values."""
    scales = 2.0 ** torch.randint(-8, -5, [-(-side // 32) for side in weight.shape])
    by_weight = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / by_weight).to(FP8)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * by_weight


def fp8_by_tensor(name, weight):
    """Of a matrix, or of each in a stack."""
    scales = 2.0 ** torch.randint(-8, -5, (len(weight), 1, 1) if weight.ndim == 3 else ())
    codes = (weight / scales).to(FP8)
    input_scale = f"{name}_activation_scale" if weight.ndim == 3 else name.replace(".weight", ".activation_scale")
    return {name: codes, f"{name}_scale_inv": scales, input_scale: scales.clone()}, codes.float() * scales


def nvfp4(name, weight):
    codes = torch.randint(16, weight.shape)
    scales = torch.randint(4, 12, (len(weight), weight.shape[1] // 16)).float()
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    stored = {name: packed, f"{name}_scale": scales.to(FP8), f"{name}_scale_2": torch.tensor(2.0**-8)}
    stored[name.replace(".weight", ".input_scale")] = torch.tensor(1.0)
    return stored, E2M1[codes] * scales.repeat_interleave(16, 1) * 2.0**-8


PROJECTIONS = r"(_proj|_mqa|_proj_qkv|_proj_z|indexer\.wq_b|indexer\.wk)(\.weight)?$"
ROUTED = r"\.experts\.\d"
BLOCKS = fp8_blocks, PROJECTIONS, {"quant_method": "fp8", "weight_block_size": [32, 32]}
MODELOPT = nvfp4, ROUTED, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
LAYOUTS = {
    "deepseek_v32": BLOCKS,
    "glm_moe_dsa": BLOCKS,
    "glm5_next_text": BLOCKS,
    "qwen4_exp_text": BLOCKS,
    "mistral4": (fp8_by_tensor, PROJECTIONS, {"quant_method": "fp8", "activation_scheme": "static"}),
    "gemma4_text": MODELOPT,
    "nemotron_h": MODELOPT,
}


def split_experts(tensors):
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        module, _, stack = name.rpartition(".")
        kinds = stack.split("_")[:-1]
        for index, matrices in enumerate(tensors.pop(name)):
            for kind, matrix in zip(kinds, matrices.chunk(len(kinds)), strict=True):
                tensors[f"{module}.{index}.{kind}_proj.weight"] = matrix.clone()


@pytest.mark.parametrize("case", LAYOUTS)
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [(EXACT, 1e-4), pytest.param({"num_gpu_experts": 3}, 0.05, marks=pytest.mark.gpu)],
    ids=["exact", "split"],
)
def test_every_token_matches_the_same_values_as_floats(tmp_path, case, settings, tolerance):
    quantize, pattern, description = LAYOUTS[case]
    floats = tmp_path / "floats"
    build(case, hidden_size=64, moe_intermediate_size=48, **ALL_EXPERTS | ALL_KEYS).save_pretrained(floats)
    if case != "mistral4":
        edit_tensors(floats, split_experts)
    stored = {}

    def round_weights(tensors):
        for name in [name for name in tensors if re.search(pattern, name)]:
            parts, tensors[name] = quantize(name, tensors[name])
            stored.update(parts)

    edit_tensors(floats, round_weights)
    assert any(".experts." in name for name in stored)
    quantized = shutil.copytree(floats, tmp_path / "quantized")
    edit_tensors(quantized, lambda tensors: tensors.update(stored))
    edit_json(quantized / "config.json", quantization_config=description)
    ids = torch.randint(2, 128, (24,), generator=torch.Generator().manual_seed(0))
    expected = load(floats, **EXACT)(ids[None])[0, 19:]
    assert error(token_by_token(load(quantized, **settings), ids, prompt=20), expected) < tolerance
