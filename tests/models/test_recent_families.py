"""Families with parts of their own, against transformers, over several pages and past each window and indexer."""

import copy
import functools
import shutil
from unittest.mock import Mock

import pytest
import torch
import transformers

import hybrid_moe
from hybrid_moe.cli import main
from tests.checkpoints import edit_tensors, error, token_by_token, write_tokenizer
from tests.engine.scripting import EXACT, scripted, worst_error
from tests.models.families import random_model, tiny_config, typical_error
from tests.models.hf.wrappers import Builder, wrapper_model

LENGTH = 200
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
MISTRAL_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
QUARTER_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
INDEXER = {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 48}  # with few heads, many keys would tie at 0
CASES = {  # sizes that are odd in the way that the published ones are
    "glm4_moe_lite": {"num_attention_heads": 5, "num_key_value_heads": 5, "qk_nope_head_dim": 48, "v_head_dim": 64},
    "mistral4": {"rope_parameters": MISTRAL_ROPE, "v_head_dim": 32, "n_group": 1},
    "gemma4_text": {
        "hidden_size": 88, "moe_intermediate_size": 44, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
        "num_key_value_heads": 2, "global_head_dim": 32, "num_global_key_value_heads": 1, "sliding_window": 70,
        "final_logit_softcapping": 3.0, "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "qwen4_exp_text": {
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32, "rope_parameters": QUARTER_ROPE,
        "linear_num_value_heads": 6, "output_gate_type": "sigmoid", "hc_lowrank": 20, "moe_intermediate_size": 40,
        "indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 4,
        "indexer_budget": 48, "ple_layer_ids": [1, 3], "ple_embed_dim": 80, "heads_per_ngram": 4,
        "ngram_vocab_size_base": 50, "split_ngram_parts": 4, "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "deepseek_v32": INDEXER | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm_moe_dsa": INDEXER | {"qk_nope_head_dim": 48, "v_head_dim": 64, "indexer_types": ["full", "shared"] * 2},
    "deepseek_v4": INDEXER | {
        "head_dim": 64, "num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 24, "index_topk": 12,
        "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 2, "swiglu_limit": 1.5, "sliding_window": 20,
        "rope_parameters": YARN,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "ME*-ME", "mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 2,
        "ssm_state_size": 16, "num_key_value_heads": 2, "moe_intermediate_size": 60, "routed_scaling_factor": 2.5,
        "moe_shared_expert_intermediate_size": 116,
    },
    "nemotron_h latent": {
        "hybrid_override_pattern": "MEE*", "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1,
        "ssm_state_size": 8, "moe_shared_expert_intermediate_size": 48, "moe_latent_size": 32,
    },
    "glm5_next_text": INDEXER | {
        "qk_rope_head_dim": 0, "linear_head_dim": 48, "linear_num_heads": 3, "index_kpool": 4, "swiglu_limit": 1.5,
        "layer_types": ["linear_attention", "full_attention"] * 2, "mlp_layer_types": ["dense"] + ["sparse"] * 3,
    },
}  # fmt: skip
ALL_EXPERTS = {"num_experts_per_tok": 8, "top_k_experts": 8, "n_group": 1}  # so that rounding cannot tip a near tie
ALL_KEYS = {"index_topk": 256, "indexer_budget": 256}  # likewise


def build(case, **changes):
    """The model in transformers. `changes` that the family lacks are left out."""
    kind = case.split()[0]
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    known = {*transformers.CONFIG_MAPPING[kind].__dataclass_fields__, *CASES[case]}
    changes = {key: value for key, value in changes.items() if key in known}
    config = tiny_config(kind, **copy.deepcopy({"max_position_embeddings": 512} | CASES[case] | changes))
    if kind == "glm5_next_text":  # it has no class without its vision tower
        return wrapper_model("glm5_next", config)
    builder = Builder(transformers.Mistral4ForCausalLM) if kind == "mistral4" else transformers.AutoModelForCausalLM
    model = random_model(config, builder)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), 8).argsort()[:, : table.shape[1]])
    return model


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """A checkpoint's folder, some ids, and their logits in transformers."""

    @functools.cache
    def write_once(case, all_experts=False, all_keys=False):
        model = build(case, **(ALL_EXPERTS if all_experts else {}), **(ALL_KEYS if all_keys else {}))
        ids = torch.randint(2, 128, (LENGTH,), generator=torch.Generator().manual_seed(0))
        logits = model(ids[None]).logits[0]
        folder = tmp_path_factory.mktemp("checkpoint")
        model.bfloat16().save_pretrained(folder)
        return folder, ids, logits

    return write_once


def load(folder, **settings):
    model = hybrid_moe.load(folder, **settings)
    assert hasattr(model._session.runner, "decoder"), "it took the slower path"
    return model


@pytest.mark.parametrize("kind", CASES)
def test_float32_matches_in_chunks_in_a_batch_and_from_the_prefix_cache(write, kind):
    folder, ids, expected = write(kind)
    model = load(folder, chunked_prefill_size=90, max_batch=3, **EXACT)
    assert worst_error([model(ids[None])[0]], expected) < 1e-4

    turns = [(125, 131), (190, 194), (140, 144), (3, 7)]
    runs = [scripted(ids[:length], prompt) for prompt, length in turns]
    scheduler = type(model._session.scheduler)(model._session.runner)
    scheduler.complete([runs[0][0]])
    scheduler.complete(request for request, _ in runs[1:])
    for (prompt, length), (_, rows) in zip(turns, runs, strict=True):
        assert worst_error(rows, expected[prompt - 1 : length]) < 1e-4
    assert runs[1][0].reused == 131


on_our_kernels = pytest.mark.parametrize(
    "settings", [{"device": "cpu"}, pytest.param({"num_gpu_experts": 3}, marks=pytest.mark.gpu)], ids=["cpu", "split"]
)


@pytest.mark.parametrize("kind", CASES)
@on_our_kernels
def test_our_kernels_match_at_every_token(write, kind, settings):
    folder, ids, expected = write(kind, all_experts=True, all_keys=True)
    model = load(folder, **settings)
    assert error(model(ids[None])[0], expected) < 0.04
    assert error(token_by_token(model, ids, prompt=120), expected[119:]) < 0.04


@pytest.mark.parametrize("kind", [kind for kind, sizes in CASES.items() if sizes.keys() & ALL_KEYS.keys()])
@on_our_kernels
def test_our_kernels_match_past_the_indexers_limit(write, kind, settings):
    """Rounding swaps a few keys at the edge of a selection, so the measure is what the selection itself changes."""
    folder, ids, expected = write(kind, all_experts=True)
    _, _, with_all_keys = write(kind, all_experts=True, all_keys=True)
    decoded = token_by_token(load(folder, **settings), ids, prompt=160)
    assert typical_error(decoded, expected[159:]) < typical_error(with_all_keys[159:], expected[159:]) / 4


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [(EXACT, 1e-4), ({"device": "cpu"}, 0.04), pytest.param({"num_gpu_experts": 3}, 0.04, marks=pytest.mark.gpu)],
    ids=["exact", "cpu", "split"],
)
@pytest.mark.parametrize("kind", ["gemma4_text", "deepseek_v4"])
def test_long_chunks_pass_through_scratch_pages_beside_another_sequence(
    tmp_path, monkeypatch, kind, settings, tolerance
):
    monkeypatch.setattr("hybrid_moe.placement.budget._BATCH_WINDOW_BYTES", 0)
    reference = build(kind, sliding_window=200, max_position_embeddings=4096, index_topk=512, **ALL_EXPERTS)
    reference.save_pretrained(tmp_path)
    scheduler = load(tmp_path, chunked_prefill_size=500, max_context=4096, **settings)._session.scheduler
    scheduler._pacer = Mock(tokens=500)
    scheduler.runner.run = Mock(wraps=scheduler.runner.run)
    ids = torch.randint(2, 128, (2, 1500), generator=torch.Generator().manual_seed(0))
    expected = reference(ids).logits
    for turns in ([(0, 300, 320), (1, 1400, 1404)], [(1, 1450, 1453)]):
        runs = [scripted(ids[row, :length], prompt) for row, prompt, length in turns]
        scheduler.complete(request for request, _ in runs)
        for (row, prompt, length), (_, rows) in zip(turns, runs, strict=True):
            assert error(torch.cat(rows), expected[row, prompt - 1 : length]) < tolerance
    assert runs[0][0].reused == 1404
    assert any(chunk.window_moves for call in scheduler.runner.run.call_args_list for chunk in call.args[0])


def test_an_fp8_ngram_table_is_read_from_disk_by_row_and_converted_as_it_is(write, tmp_path):
    folder, ids, _ = write("qwen4_exp_text")
    plain, fp8 = (shutil.copytree(folder, tmp_path / name) for name in ("plain", "fp8"))

    def round_table(tensors, keep_fp8):
        for name in [name for name in tensors if ".shard_" in name]:
            codes = (8 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[name] = codes if keep_fp8 else codes.bfloat16() / 8
            if keep_fp8:
                tensors[f"{name.partition('.shard_')[0]}.weight_scale"] = torch.tensor([0.125]).bfloat16()

    edit_tensors(plain, functools.partial(round_table, keep_fp8=False))
    edit_tensors(fp8, functools.partial(round_table, keep_fp8=True))
    model = load(fp8, **EXACT)
    assert torch.equal(model(ids[None, :9]), load(plain, **EXACT)(ids[None, :9]))

    write_tokenizer(fp8)
    assert main(f"quantize {fp8} --quantize int8 --quantize-group-size channel --output {tmp_path}/int8".split()) == 0
    converted = load(tmp_path / "int8", **EXACT)(ids[None, :9])
    assert torch.equal(converted, load(plain, quantize="int8", quantize_group_size="channel", **EXACT)(ids[None, :9]))

    (fp8 / "model.safetensors").write_bytes(b"")
    with pytest.raises(hybrid_moe.CheckpointError, match="cut off"):
        model(ids[None, :9])


@pytest.mark.parametrize(
    ("kind", "suffix", "damage", "message"),
    [
        ("qwen4_exp_text", "shard_1.weight", lambda rows: rows[1:], "rows, but the config implies"),
        ("deepseek_v4", "tid2eid", lambda picks: picks + 1, "picks experts that it lacks"),
    ],
)
def test_tables_that_would_be_read_out_of_bounds_are_refused(write, tmp_path, kind, suffix, damage, message):
    folder = shutil.copytree(write(kind)[0], tmp_path / "model")
    edit_tensors(folder, lambda held: held.update({name: damage(held[name]) for name in held if name.endswith(suffix)}))
    with pytest.raises(hybrid_moe.CheckpointError, match=message):
        hybrid_moe.load(folder, **EXACT)
