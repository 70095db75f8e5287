import base64
import json

import numpy as np
import pytest

from hybrid_moe.tools.profiling import trace
from tests.checkpoints import EXPERTS
from tests.server.conftest import Local

ENDLESS = {"prompt": "Hi", "max_tokens": 9, "logit_bias": {"256": -100}}
LAYERS = 2
TOP_K = 3


def snapshot(server):
    view = json.loads(server.send("/live")[1])
    for name, dtype in (("on_gpu", np.uint8), ("picks", "<u2")):
        view[name] = np.frombuffer(base64.b64decode(view["map"][name]), dtype).reshape(LAYERS, EXPERTS)
    return view


@pytest.fixture
def serve(talker):
    servers = []

    def start(**settings):
        servers.append(Local(talker[0], **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


def test_steps_are_measured_only_while_a_page_asks(serve):
    server = serve(device="cpu", moe_backend="torch", num_gpu_experts=2, placement="adaptive")
    server.send("/v1/completions", ENDLESS)
    before = snapshot(server)
    assert not any(before["totals"].values())
    assert not before["picks"].any()

    server.send("/v1/completions", ENDLESS | {"prompt": "Another"})
    after = snapshot(server)
    totals = after["totals"]
    assert totals["tokens"] == 8  # the first came from the prompt's pass
    assert totals["hits"] + totals["misses"] == 8 * LAYERS * TOP_K
    assert 0 < totals["cpu_expert_seconds"] < totals["decode_seconds"]
    assert after["picks"].sum(1).tolist() == [8 * TOP_K] * LAYERS
    assert 0 < after["on_gpu"].sum() <= 2 * LAYERS


def test_the_map_counts_the_picks_of_each_step(serve):
    server = serve(device="cpu")
    server.script = "abcdefgh"
    snapshot(server)
    server.send("/v1/completions", ENDLESS | {"prompt": "Another"})
    counted = snapshot(server)["picks"].astype(int)

    ids = server.session.text.tokenizer.encode("Anotherabcdefgh")
    (traced,) = trace(server.session.runner, ids)
    expected = np.stack([np.bincount(layer.ravel(), minlength=EXPERTS) for layer in traced[7:].swapaxes(0, 1)])
    assert np.abs(counted - expected).sum() <= 2  # one near tie may round the other way in a prompt


def test_accepted_drafts_count_as_tokens(serve):
    server = serve(device="cpu", moe_backend="torch", speculation="lookup")
    server.script = "word " * 20
    snapshot(server)
    server.send("/v1/completions", {"prompt": "Another", "max_tokens": 60})
    totals = snapshot(server)["totals"]
    assert totals["tokens"] == 59  # the first came from the prompt's pass
    assert 0 < totals["accepted"] <= totals["drafted"]
