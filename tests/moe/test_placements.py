"""Without a GPU, the Triton backend runs in the interpreter, with the real flags and the real CPU workers."""

import logging

import pytest
import torch

import hybrid_moe
from tests.checkpoints import error, random_ids, reference_logits, token_by_token

pytest.importorskip("triton")

from hybrid_moe.moe import handoff
from hybrid_moe.placement.streaming import Costs


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("count", [0, 1, 4, "all"])
def test_every_placement_gives_the_same_logits(tiny, backend, count):
    model, ids = hybrid_moe.load(tiny[0], moe_backend=backend, num_gpu_experts=count), random_ids(7)
    assert error(token_by_token(model, ids[0], prompt=5), reference_logits(tiny[1], ids)[0, 4:]) < 0.03


def test_listed_experts_and_inputs_too_long_for_flags(tiny):
    layers = {0: {"gpu_experts": [1, 5]}, 1: {"num_gpu_experts": 0}}
    model, ids = hybrid_moe.load(tiny[0], moe_backend="triton", layers=layers), random_ids(handoff.FLAG_TOKENS + 1)
    assert [layer.experts.on_gpu for layer in model._session.runner.decoder.layers] == [(1, 5), ()]
    assert error(model(ids), reference_logits(tiny[1], ids)) < 0.03


def test_workers_that_never_answer_give_an_error_and_no_output(tiny, monkeypatch):
    model = hybrid_moe.load(tiny[0], moe_backend="triton", num_gpu_experts=0, cuda_graph=False)
    monkeypatch.setattr(handoff, "_LEAST_SECONDS", 0.005)
    model._session.runner.pool.close()
    pieces = []
    for _ in range(2):
        with pytest.raises(hybrid_moe.HybridMoeError, match="did not answer"):
            model.generate("a", 2, on_text=pieces.append)
    assert not pieces


def test_where_flags_fail_events_take_over_and_say_so(tiny, monkeypatch, caplog):
    real = handoff.handoff.Flags

    def deaf(bell, *others):
        return real(torch.zeros(1, dtype=torch.int64, pin_memory=torch.cuda.is_available()), *others)

    monkeypatch.setattr(handoff.handoff, "Flags", deaf)
    monkeypatch.setattr(handoff, "_LEAST_SECONDS", 0.005)
    with caplog.at_level(logging.WARNING):
        model, ids = hybrid_moe.load(tiny[0], moe_backend="triton", num_gpu_experts=1), random_ids(7)
    assert "CUDA events" in caplog.text
    assert error(token_by_token(model, ids[0], prompt=5), reference_logits(tiny[1], ids)[0, 4:]) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("link", [1e-15, 1e-9, 1e-3], ids=["all streamed", "shared", "none streamed"])
@pytest.mark.parametrize(("count", "nodes", "pinned"), [(0, 1, True), (2, 1, True), (1, 3, True), (0, 1, False)])
def test_streamed_prompts_match(tiny, monkeypatch, caplog, link, count, nodes, pinned):
    if not pinned:
        monkeypatch.setattr("hybrid_moe.moe.streaming.pin", lambda *_: False)
    model, ids = hybrid_moe.load(tiny[0], num_gpu_experts=count, cpu_threads=3, numa_nodes=nodes), random_ids(150)
    assert ("staging" in caplog.text) != pinned
    decoder = model._session.runner.decoder
    decoder.backend.streamer.costs = Costs(link, (1, 512), (3e-9, 3e-9))
    cpu = decoder.layers[0].experts.cpu
    cpu.picks[:] = 0
    assert error(model(ids), reference_logits(tiny[1], ids)) < 0.04
    on_cpu = (cpu.picks > 0).sum()
    assert {1e-15: on_cpu == 0, 1e-9: 0 < on_cpu < 6 - count, 1e-3: on_cpu == 6 - count}[link]
