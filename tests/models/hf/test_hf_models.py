import json

import pytest
import torch
import transformers

import hybrid_moe
from hybrid_moe import CheckpointError
from hybrid_moe.cli import main
from hybrid_moe.engine.request import Request
from hybrid_moe.models.families import FAMILIES
from tests.checkpoints import edit_json, edit_tensors, error, token_by_token, write_tokenizer
from tests.models.families import moe_families, random_model, tiny_config, typical_error, write_family

EXACT = {"device": "cpu", "moe_backend": "torch"}
PROMISED = "llama4_text gemma4_text deepseek_v4 deepseek_v32 glm_moe_dsa nemotron_h longcat_flash"
PROMISED += " dbrx jetmoe inkling2_text inkling2_loop_text minimax"
REFUSED = {"doge": "depend on later ones"}


@pytest.mark.parametrize("family", moe_families())
def test_every_moe_family_of_transformers_matches_or_is_refused(tmp_path, family):
    try:
        ids, expected = write_family(tmp_path, family)
    except Exception as fault:
        assert family not in [*PROMISED.split(), *FAMILIES]
        pytest.skip(f"the common tiny sizes do not suit it ({type(fault).__name__})")
    if family in REFUSED:
        with pytest.raises(CheckpointError, match=REFUSED[family]):
            hybrid_moe.load(tmp_path, **EXACT)
        return
    model = hybrid_moe.load(tmp_path, chunked_prefill_size=16, **EXACT)
    assert error(model(ids), expected) < 1e-4
    assert error(token_by_token(model, ids[0], prompt=34), expected[0, 33:]) < 1e-4


@pytest.mark.parametrize("settings", [{"device": "cpu"}, {"moe_backend": "triton", "num_gpu_experts": 3}], ids=str)
def test_our_kernels_run_its_experts_and_scale_them_once(tmp_path, settings, caplog):
    if "moe_backend" in settings:
        pytest.importorskip("triton")
    ids, expected = write_family(tmp_path, "dots1")
    model = hybrid_moe.load(tmp_path, **settings)
    assert typical_error(token_by_token(model, ids[0, :5], prompt=1), expected[0, :5]) < 0.03
    assert "slower path" in caplog.text and model.stats()["layers"][1]["misses"] > 0
    assert not [name for name, _ in model._session.runner._model.named_parameters() if "proj" in name]


def test_our_kernels_soft_cap_the_gate_and_up(tmp_path):
    if "inkling2_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    ids, expected = write_family(tmp_path, "inkling2_text", num_hidden_layers=2, num_experts_per_tok=8)
    assert error(hybrid_moe.load(tmp_path, device="cpu")(ids), expected) < 0.03


@pytest.mark.parametrize("family", ["dbrx", "jetmoe"])
def test_experts_outside_the_interface_are_converted_and_planned(tmp_path, family):
    folder = tmp_path / "model"
    ids, expected = write_family(folder, family)
    write_tokenizer(folder)
    assert (
        main(f"quantize {folder} --quantize int8 --quantize-group-size channel --output {tmp_path}/small".split()) == 0
    )
    assert 1e-3 < typical_error(hybrid_moe.load(tmp_path / "small", **EXACT)(ids), expected) < 0.04
    (folder / "model.safetensors").unlink()
    assert main(f"plan {folder} --gpu-memory 1G --ram-bandwidth 50 --gpu-bandwidth 500".split()) == 0


def test_dbrx_takes_the_base_of_its_rope_from_where_it_is_published(tmp_path):
    ids, expected = write_family(tmp_path, "dbrx")
    edit_json(tmp_path / "config.json", rope_parameters=None)
    assert error(hybrid_moe.load(tmp_path, **EXACT)(ids), expected) < 1e-4


@pytest.mark.parametrize(("family", "reused"), [("flex_olmo", [0, 30, 10]), ("lfm2_moe", [0, 0, 0])])
def test_a_shared_start_is_reused_only_where_that_is_safe(tmp_path, family, reused):
    ids, expected = write_family(tmp_path, family)
    scheduler, rows = hybrid_moe.load(tmp_path, **EXACT)._session.scheduler, []
    prompts = [ids[0, :length].tolist() for length in (30, 40, 11)]
    requests = [Request(prompt, 1, lambda logits: rows.append(logits.scores) or 0) for prompt in prompts]
    scheduler.complete(requests)
    assert error(torch.cat(rows), expected[0, [29, 39, 10]]) < 1e-4
    assert [request.reused for request in requests] == reused


def test_running_out_of_gpu_memory_fails_only_that_request(tmp_path):
    ids, expected = write_family(tmp_path, "flex_olmo")
    model, endings, rows = hybrid_moe.load(tmp_path, **EXACT), [], []

    def limit(module, arguments):
        if arguments[0].shape[1] > 20:
            raise torch.OutOfMemoryError

    model._session.runner._model.model.layers[1].register_forward_pre_hook(limit)
    model._session.scheduler.complete(
        Request(ids[0, :length].tolist(), 1, lambda logits: rows.append(logits.scores) or 0, on_end=endings.append)
        for length in (30, 11)
    )
    assert "out of GPU memory at 30 tokens" in str(endings[0]) and endings[1] == "length"
    assert error(torch.cat(rows), expected[0, [10]]) < 1e-4
    with pytest.raises(hybrid_moe.ConfigError, match="out of GPU memory"):
        model(ids)


@pytest.mark.parametrize(("whole", "text"), [("qwen3_5_moe", "qwen3_5_moe_text"), ("llama4", "llama4_text")])
def test_a_decoder_beside_a_vision_tower_loads_alone(tmp_path, whole, text):
    ids, expected = write_family(tmp_path, text)

    def nest(tensors):
        old = dict(tensors)
        tensors.clear()
        for name, tensor in old.items():
            name = name.replace("model.language_model.", "model.")
            inside = (
                f"language_model.{name}" if whole == "llama4" else name.replace("model.", "model.language_model.", 1)
            )
            tensors[inside] = tensor
        tensors["vision_model.patch.weight" if whole == "llama4" else "model.visual.patch.weight"] = torch.ones(2)

    edit_tensors(tmp_path, nest)
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": whole, "text_config": json.loads(path.read_text())}))
    assert error(hybrid_moe.load(tmp_path, **EXACT)(ids), expected) < 1e-4


@pytest.mark.parametrize(
    "name",
    ["post_attention_layernorm.weight", "self_attn.q_proj.weight", "mlp.gate.weight", "mlp.experts.7.up_proj.weight"],
)
def test_a_missing_tensor_is_named_and_never_left_random(tmp_path, name):
    write_family(tmp_path, "flex_olmo")
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"model.layers.2.{name}"))
    with pytest.raises(CheckpointError, match=f"lacks .?model.layers.2.{name}"):
        hybrid_moe.load(tmp_path)


def test_a_config_can_name_no_code_to_run(tmp_path):
    ids, expected = write_family(tmp_path, "flex_olmo")
    (tmp_path / "evil.py").write_text("raise SystemExit")
    names = dict.fromkeys(("attn_implementation", "_attn_implementation", "experts_implementation"), "someone/kernel")
    edit_json(tmp_path / "config.json", auto_map={"AutoModelForCausalLM": "evil.Model"}, **names)
    assert error(hybrid_moe.load(tmp_path, **EXACT)(ids), expected) < 1e-4


def test_the_commands_work_on_it(tmp_path, capsys):
    (config := tiny_config("flex_olmo")).vocab_size, config.tie_word_embeddings = 260, True
    (original := random_model(config)).bfloat16().save_pretrained(folder := tmp_path / "model")
    write_tokenizer(folder)
    (text := tmp_path / "text").write_text("Some words. " * 9)
    for words in (
        f"profile {folder} --text {text} --output {tmp_path}/p.json",
        f"plan {folder} --profile {tmp_path}/p.json --gpu-memory 1G --ram-bandwidth 50 --gpu-bandwidth 500",
        f"quantize {folder} --quantize int8 --quantize-dense int8 --quantize-group-size 32 --output {tmp_path}/small",
        f"bench {tmp_path}/small --new-tokens 2 --prompt-tokens 5",
    ):
        assert main(words.split()) == 0
    assert "upper bound" in capsys.readouterr().out
    ids = transformers.AutoTokenizer.from_pretrained(folder)("Hello there", return_tensors="pt").input_ids
    assert 1e-3 < typical_error(hybrid_moe.load(tmp_path / "small", **EXACT)(ids), original.float()(ids).logits) < 0.04
