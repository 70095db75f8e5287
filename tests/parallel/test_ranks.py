"""Real processes on Gloo. With a GPU, the ranks share it."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
import torch

import hybrid_moe
from tests.checkpoints import compress, edit_json, edit_tensors, error, random_ids, token_by_token, write_checkpoint
from tests.models.families import write_family
from tests.models.test_lora import write_adapter
from tests.models.test_recent_families import build

ROOT, GPU = Path(__file__).parents[2], torch.cuda.is_available()
# AMX rounds inputs to bfloat16, where a last bit that differs between two orders of summing may become the eighth.
EXACT = {"moe_backend": "torch", "device": "cpu", "cpu_isa": "portable", "num_gpu_experts": "all"}
# Each rank loads every case in turn, and prints how far it is from one process.
SCRIPT = """
import json, os, sys, torch, hybrid_moe
for folder, settings, own in json.loads(sys.argv[1]):
    try:
        model = hybrid_moe.load(**{"model": folder} | settings | (own if os.environ["RANK"] == "1" else {}))
    except hybrid_moe.HybridMoeError as error:
        sys.stdout.write(f"RESULT {error}\\n")
        continue
    alone = hybrid_moe.load(folder, **settings | {"tensor_parallel": 1, "expert_parallel": 1})
    ids, adapter = torch.arange(3, 43)[None], "a" if "lora" in settings else None
    found, expected = (torch.cat([m(ids[:, :n], adapter=adapter) for n in (40, 1)], 1) for m in (model, alone))
    sys.stdout.write(f"RESULT {((found - expected).norm(dim=2) / expected.norm(dim=2)).median()}\\n")
    if "lora" not in settings and os.path.exists(f"{folder}/tokenizer.json"):
        stream = model.stream("Hello", 4, logprobs=1)
        streamed = "".join(delta.text for delta in stream)
        completion = model.complete("Hello", 4, logprobs=1)
        assert streamed == completion.text == model.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        assert list(stream.completion.logprobs[0].top) == completion.token_ids[:1]
    model.close()
"""


def torchrun(tmp_path, ranks, cases):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    done = subprocess.run(
        [sys.executable, *command, tmp_path / "script.py", json.dumps(cases, default=str)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True, text=True, timeout=280,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-3000:]
    found = re.findall("RESULT (.*)", done.stdout)
    assert len(found) == ranks * len(cases)
    return found


def as_fp8_blocks(folder):
    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            grid = [-(-size // 128) for size in tensors[name].shape]
            tensors[name], tensors[f"{name}_scale_inv"] = (
                (tensors[name] * 256).to(torch.float8_e4m3fn),
                torch.rand(grid) / 128,
            )

    edit_tensors(folder, change)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})


def with_act_order(folder):
    def change(tensors):
        for module in [name.removesuffix(".weight_shape") for name in tensors if name.endswith("_shape")]:
            tensors[f"{module}.weight_g_idx"] = torch.randperm(int(tensors[f"{module}.weight_shape"][1])).int() // 32

    edit_tensors(folder, change)
    described = json.loads((folder / "config.json").read_text())["quantization_config"]
    described["config_groups"]["all"]["weights"]["actorder"] = "group"
    edit_json(folder / "config.json", quantization_config=described)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    found = {name: tmp_path_factory.mktemp(name) for name in ("bf16", "int4", "fp8", "ordered")}
    models = [write_checkpoint(folder) for folder in found.values()]  # 6 experts, which 4 ranks cannot share evenly
    compress(found["int4"], 4, 128), compress(found["ordered"], 4, 32), with_act_order(found["ordered"])
    as_fp8_blocks(found["fp8"])
    write_adapter(found["bf16"] / "a", models[0], 3, "proj")
    return found


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_the_logits_of_one_process(folders, tmp_path, ranks):
    kinds = {"tensor_parallel": ranks, "num_gpu_experts": 3}, {"expert_parallel": ranks, "redundant_experts": ranks - 2}
    cases = [(folders[name], EXACT | kind, {}) for name in ("bf16", "int4", "fp8") for kind in kinds]
    if ranks == 2:
        cases += [(folders["ordered"], EXACT | kind | {"lora": {"a": folders["bf16"] / "a"}}, {}) for kind in kinds]
        for family in ("deepseek_v3", "gpt_oss", "qwen3_next", "olmoe"):
            write_family(tmp_path / family, family)
            cases.append((tmp_path / family, EXACT | kinds[0], {}))
        for case in ("gemma4_text", "qwen4_exp_text"):
            build(case).bfloat16().save_pretrained(tmp_path / case)
            cases.append((tmp_path / case, EXACT | kinds[0], {}))
    assert max(map(float, torchrun(tmp_path, ranks, cases))) < 1e-4


def test_ranks_that_differ_and_sizes_that_do_not_divide_are_refused_by_all(folders, tmp_path):
    write_checkpoint(tmp_path / "odd", num_attention_heads=3, num_key_value_heads=3)
    write_checkpoint(other := tmp_path / "other")
    edit_tensors(other, lambda tensors: [tensor.neg_() for tensor in tensors.values()])
    both, cases = EXACT | {"expert_parallel": 2}, [(tmp_path / "odd", EXACT | {"tensor_parallel": 2}, {})]
    cases += [(folders["bf16"], both, {"quantize": "int8"}), (folders["bf16"], both, {"model": other})]
    found = "\n".join(torchrun(tmp_path, 2, cases))
    assert [
        found.count(words)
        for words in ("not divide the 3 attention heads", "differ in quantize", "differ in checkpoint")
    ] == [2] * 3


@pytest.mark.parametrize("kind", ["tensor_parallel", "expert_parallel"])
def test_our_kernels_decode_on_ranks_that_start_by_themselves(folders, kind, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    ids, settings = random_ids(60)[0], {"num_gpu_experts": 2, "placement": "static"}
    expected = token_by_token(hybrid_moe.load(folders["int4"], **settings), ids, 50)
    model = hybrid_moe.load(folders["int4"], **settings, **{kind: 2})
    assert ((token_by_token(model, ids, 50) - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.04
    assert kind == "tensor_parallel" or [split.count for split in model._session.runner.layer_experts.values()] == [
        3,
        3,
    ]
    del model
    assert not [child for child in psutil.Process().children() if "follower" in " ".join(child.cmdline())]


def test_the_server_answers_through_ranks_and_ends_when_one_is_killed(folders):
    pytest.importorskip("llguidance")
    command = [
        sys.executable,
        "-m",
        "hybrid_moe",
        "serve",
        folders["bf16"],
        "--port=0",
        "--tensor-parallel=2",
        "--device=cpu",
    ]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stderr if (found := re.search(r" at (http://.*)/v1", line)))
            opener, body = (
                urllib.request.build_opener(urllib.request.ProxyHandler({})),
                {"prompt": "Hello", "max_tokens": 2},
            )
            reply = json.load(opener.open(f"{url}/v1/completions", json.dumps(body).encode(), 60))
            assert reply["choices"][0]["text"] == hybrid_moe.load(folders["bf16"], device="cpu").generate("Hello", 2)
            psutil.Process(server.pid).children()[0].kill()
            start = time.monotonic()
            assert (
                server.wait(30) == 1
                and "Another rank has ended" in server.stderr.read()
                and time.monotonic() - start < 30
            )
        finally:
            server.kill()


@pytest.mark.gpu
def test_nccl_sums_inside_a_graph_on_one_rank(folders):
    from hybrid_moe.config import read_config
    from hybrid_moe.engine.session import Session
    from hybrid_moe.loader.several_ranks import start_rank
    from hybrid_moe.model import Model
    from hybrid_moe.parallel.world import World

    world, ids = World(torch.distributed.HashStore(), 0, 1, torch.device("cuda", 0)), random_ids(12)[0]
    runner, rank_group = start_rank(read_config(model=folders["bf16"], num_gpu_experts=2), world)
    expected = token_by_token(hybrid_moe.load(folders["bf16"], num_gpu_experts=2, placement="static"), ids)
    assert world.nccl and runner.graph
    assert error(token_by_token(Model(Session(runner, None), None), ids), expected) < 0.03
    rank_group.close()
