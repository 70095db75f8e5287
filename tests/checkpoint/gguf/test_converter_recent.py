"""As test_converter.py, for the families with several residual streams, sparse attention or Mamba-2.

Their sources are compared with transformers in tests/models, so here our decoder runs both sides.
"""

import json
import re

import pytest
import torch

import hybrid_moe
from tests.checkpoint.gguf.converting import convert, mtp_logits, write_as_floats, write_tokenizer
from tests.checkpoints import edit_json, edit_tensors, error
from tests.engine.scripting import EXACT
from tests.engine.test_recent_mtp import REFERENCES
from tests.models.families import typical_error
from tests.models.test_recent_families import ALL_EXPERTS, ALL_KEYS, CASES, build

IDS = torch.randint(3, 288, (1, 150), generator=torch.Generator().manual_seed(0))
WITH_MTP = ["qwen4_exp_text", "nemotron_h latent", "glm_moe_dsa"]  # the converter drops DeepSeek-V4's
CHANGES = {  # what the converter takes for granted
    "qwen4_exp_text": {"ple_layer_ids": [3], "seed": 5, "ple_embed_dim": 256, "linear_value_head_dim": 32},
    "nemotron_h": {"hybrid_override_pattern": "ME*EME", "mamba_num_heads": 8},
    "glm5_next_text": {"linear_num_heads": 4},
}
QUANTIZED = ["qwen4_exp_text", "nemotron_h latent", "glm5_next_text"]


def publish_deepseek_v4(folder):
    """DeepSeek's own names, its FP4 experts and its config keys."""

    def change(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name)
            name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
            name = name.replace("lm_head", "head").replace("attn.norm", "attn.kv_norm")
            if re.search(r"\.experts\.\d", name):
                rows, columns = tensor.shape
                exponents = torch.randint(120, 123, (rows, columns // 32), dtype=torch.uint8)
                tensors[name.replace(".weight", ".scale")] = exponents.view(torch.float8_e8m0fnu)
                tensor = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            tensors[name] = tensor

    edit_tensors(folder, change)
    case = CASES["deepseek_v4"]
    config = json.loads((folder / "config.json").read_text())
    rope_dim = int(config["head_dim"] * config.pop("partial_rotary_factor"))
    for key in ("rope_parameters", "layer_types", "mlp_layer_types"):
        del config[key]
    config |= {key: case[key] for key in ("compress_ratios", "num_hash_layers")}
    config["rope_scaling"] = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 32}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config | {"qk_rope_head_dim": rope_dim, "expert_dtype": "fp4"}))


def publish_glm5_next(folder):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    sizes = {"num_heads": text["linear_num_heads"], "head_dim": text["linear_head_dim"]}
    text["linear_attn_config"] = sizes | {"short_conv_kernel_size": 4, "gate_lower_bound": -3.0}
    edit_json(folder / "config.json", text_config=text | {"mla_use_nope": True, "first_k_dense_replace": 1})


def write_source(folder, case, **changes):
    changes |= {"vocab_size": 288, **CHANGES.get(case, {})}
    if case in WITH_MTP:
        REFERENCES[case](folder, case, changes)
        edit_json(folder / "config.json", num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    else:
        build(case, **changes).save_pretrained(folder)
    write_tokenizer(folder)
    if case == "deepseek_v4":
        publish_deepseek_v4(folder)
    if case == "glm5_next_text":
        publish_glm5_next(folder)
    if case in ("deepseek_v32", "glm_moe_dsa"):
        edit_json(folder / "config.json", scoring_func="sigmoid")


FAMILIES = [*WITH_MTP, "deepseek_v32", "deepseek_v4", "nemotron_h", "glm5_next_text"]


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    """The folders of the sources, by case. Beside each is its GGUF file."""
    root = tmp_path_factory.mktemp("converted")
    folders = {case: root / case.replace(" ", "_") for case in [*FAMILIES, *(f"{case} q8" for case in QUANTIZED)]}
    for case in FAMILIES:
        write_source(folders[case], case)
    for case in QUANTIZED:
        write_source(folders[f"{case} q8"], case, **ALL_EXPERTS, **ALL_KEYS)
    convert(llama_cpp, [f"{folder} {'--outtype q8_0' if 'q8' in case else ''}" for case, folder in folders.items()])
    return folders


@pytest.mark.parametrize("case", FAMILIES)
def test_a_converted_file_gives_the_logits_of_its_source(converted, case):
    model = hybrid_moe.load(f"{converted[case]}.gguf", **EXACT)
    assert hasattr(model._session.runner, "decoder")
    assert error(model(IDS), hybrid_moe.load(converted[case], **EXACT)(IDS)) < 1e-4


@pytest.mark.parametrize("case", WITH_MTP)
def test_a_converted_mtp_layer_drafts_as_its_source_does(converted, case):
    expected = mtp_logits(converted[case], IDS[0, :40])
    assert error(mtp_logits(f"{converted[case]}.gguf", IDS[0, :40]), expected) < 1e-4


@pytest.mark.parametrize("case", QUANTIZED)
def test_quantized_files_give_the_logits_of_their_values(converted, case, tmp_path):
    path = f"{converted[f'{case} q8']}.gguf"
    write_as_floats(path, tmp_path / "floats.gguf")
    ids = IDS[:, :40]
    expected = hybrid_moe.load(tmp_path / "floats.gguf", **EXACT)(ids)
    exact_tolerance = 0.01 if case == "glm5_next_text" else 1e-4  # MLA holds kv_b_proj in bfloat16
    assert error(hybrid_moe.load(path, **EXACT)(ids), expected) < exact_tolerance
    assert typical_error(hybrid_moe.load(path)(ids), expected) < 0.1
