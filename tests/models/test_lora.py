"""Adapters written as PEFT lays them out, against transformers on the merged weights."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import save_file

import hybrid_moe
from hybrid_moe import CheckpointError, ConfigError
from tests.checkpoints import edit_json, error, random_ids, reference_logits
from tests.engine.scripting import scripted
from tests.models.test_recent_families import ALL_EXPERTS, build

GPU = torch.cuda.is_available()


def write_adapter(folder, model, rank, targets, fused=False):
    """Returns the merged model."""
    rng, merged, tensors = torch.Generator().manual_seed(rank), copy.deepcopy(model), {}
    for name, weight in merged.named_parameters():
        if not re.search(targets, name):
            continue
        *count, outputs, inputs = weight.shape
        a, b = (
            torch.randn(*count, *shape, generator=rng).bfloat16().float() for shape in ((rank, inputs), (outputs, rank))
        )
        a, b, name = a / 16, b / 8, "base_model.model." + name.removesuffix(".weight")
        weight += 2 * b @ a
        pairs, (experts, _, own) = {name: (a, b)}, name.rpartition(".")
        if count and fused:
            pairs = {experts + ".base_layer" * (own != "down_proj"): (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))}
        elif count:
            kinds = own.split("_")[:-1]
            pairs = {
                f"{experts}.{e}.{kind}_proj": (a[e], part)
                for e in range(len(a))
                for kind, part in zip(kinds, b[e].chunk(len(kinds)), strict=True)
            }
        tensors |= {
            f"{key}.lora_{side}.weight": part.clone().contiguous()
            for key, pair in pairs.items()
            for side, part in zip("AB", pair, strict=True)
        }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))
    return merged


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    kinds = {"each": (3, "proj", False), "fused": (5, "experts", True), "attention": (2, "[qv]_proj", False)}
    merged = {name: write_adapter(root / name, tiny[1], *kind) for name, kind in kinds.items()}
    return {name: root / name for name in kinds}, [*merged.values(), tiny[1]]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"device": "cpu", "moe_backend": "torch"}, 1e-4),
        ({"device": "cpu", "cpu_threads": 3, "numa_nodes": 2}, 0.03),
        ({"moe_backend": "triton", "num_gpu_experts": 3, "miss_share": 0.5}, 0.04),
    ],
)
def test_one_batch_mixes_adapters_and_the_cache_keeps_them_apart(tiny, adapters, settings, tolerance):
    pytest.importorskip(settings.get("moe_backend", "torch"))
    length = 6 if "triton" in settings.values() and not GPU else 70
    scheduler, ids = hybrid_moe.load(tiny[0], lora=adapters[0], **settings)._session.scheduler, random_ids(length)
    runs = [scripted(ids[0], length - 3) for _ in range(5)]
    for (request, _), adapter in zip(runs, (0, 1, 2, -1, 1), strict=True):
        request.adapter = adapter
    scheduler.complete(request for request, _ in runs[:4])
    scheduler.complete([runs[4][0]])
    for request, rows in runs:
        expected = adapters[1][request.adapter](ids).logits[0, length - 4 :]
        assert ((torch.cat(rows) - expected).norm(dim=1) / expected.norm(dim=1)).median() < tolerance
    assert [request.reused for request, _ in runs] == [0, 0, 0, 0, length - 4]


@pytest.mark.parametrize(
    ("settings", "fused"), [({"device": "cpu"}, True), ({"moe_backend": "triton", "num_gpu_experts": 3}, False)]
)
def test_an_adapter_changes_experts_that_have_no_gate(tmp_path, settings, fused):
    pytest.importorskip(settings.get("moe_backend", "torch"))
    base = build("nemotron_h", hybrid_override_pattern="*E", **ALL_EXPERTS)
    base.save_pretrained(tmp_path)
    merged = write_adapter(tmp_path / "a", base, 3, "experts", fused)
    edit_json(tmp_path / "a/adapter_config.json", target_parameters=["experts.up_proj", "experts.down_proj"] * fused)
    model = hybrid_moe.load(tmp_path, lora={"a": tmp_path / "a"}, **settings)
    ids = random_ids(40 if GPU else 4)
    expected = merged(ids).logits
    assert error(model(ids, adapter="a"), expected) < 0.04 < error(model(ids), expected)


def test_an_adapter_runs_over_quantized_weights_and_is_chosen_by_name(tiny, adapters):
    paths = ",".join(f"{name}={path}" for name, path in adapters[0].items())
    model, ids = hybrid_moe.load(tiny[0], lora=paths, quantize="int8", quantize_dense="int8"), random_ids(40)
    expected = reference_logits(adapters[1][0], ids)
    assert error(model(ids, adapter="each"), expected) < 0.07 < 0.3 < error(model(ids), expected)
    with pytest.raises(ConfigError, match="Did you mean fused"):
        model.generate("a", adapter="fuse")


@pytest.mark.parametrize(
    ("targets", "changes", "message"),
    [
        ("q_proj", {"use_dora": True}, "sets use_dora"),
        ("q_proj", {"lora_alpha": "much"}, "damaged"),
        ("lm_head", {}, "changes lm_head"),
        (r"mlp\.gate\.", {}, "changes layers.0.mlp.gate"),
        ("embed_tokens", {}, "has 'embed_tokens.lora_A.weight'"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tiny, tmp_path, targets, changes, message):
    write_adapter(tmp_path / "a", tiny[1], 2, targets)
    edit_json(tmp_path / "a/adapter_config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        hybrid_moe.load(tiny[0], lora={"a": tmp_path / "a"})
