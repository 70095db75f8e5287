"""The public `Experts`, against the formulas that the models define."""

import pytest
import torch

from hybrid_moe import ConfigError, Experts
from tests.weights import FORMULAS, random_batch, row_error

COUNT, HIDDEN, INNER = 5, 96, 80
BACKENDS = [{"device": "cpu"}, {"moe_backend": "triton", "num_gpu_experts": 3}]


def given(biased=False):
    rng = torch.Generator().manual_seed(0)
    shapes = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
    shapes |= {f"{name}_bias": shape[:1] for name, shape in shapes.items() if biased}
    return {name: (torch.randn(COUNT, *shape, generator=rng) / 3).bfloat16() for name, shape in shapes.items()}


def batch(tokens, top_k=2):
    x, ids, weights = random_batch(torch.Generator().manual_seed(tokens), tokens, HIDDEN, COUNT, top_k)
    return x.bfloat16().float(), ids, weights


def expected(tensors, x, ids, weights, activation="silu", on_input=False):
    def linear(name, rows):
        bias = tensors[f"{name}_bias"].double()[ids] if f"{name}_bias" in tensors else 0
        return (tensors[name].double()[ids] @ rows[..., None])[..., 0] + bias

    rows = x.double()[:, None] * (weights[..., None] if on_input else 1)
    out = linear("down", FORMULAS[activation](linear("gate", rows), linear("up", rows)))
    return (out * (1 if on_input else weights[..., None]) * (ids >= 0)[..., None]).sum(1)


@pytest.fixture(scope="module", params=BACKENDS, ids=["cpu", "split"])
def settings(request):
    pytest.importorskip(request.param.get("moe_backend", "torch"))
    return request.param


@pytest.fixture(scope="module")
def layer(settings):
    return Experts(**given(), top_k=3, **settings)


@pytest.mark.parametrize("activation", FORMULAS)
def test_activations_biases_and_weights_on_either_side(settings, activation):
    on_input = activation in ("silu", "gelu")
    layer = Experts(**given(True), top_k=2, activation=activation, weight_on_input=on_input, **settings)
    assert row_error(layer(*batch(9)), expected(given(True), *batch(9), activation, on_input)) < 0.015


def test_edge_cases_of_routing(layer):
    x, ids, weights = batch(40, 3)
    x[:, 7] *= 64  # an outlier channel
    for own in (ids, torch.full_like(ids, 4), ids.where(ids > 2, -1), ids[:, :1]):
        shares = weights[:, : own.shape[1]]
        assert row_error(layer(x, own.long(), shares), expected(given(), x, own, shares)) < 0.03
    assert not layer(x, torch.full_like(ids, -1), weights).any()
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)


def test_an_expert_map_leaves_out_what_is_elsewhere(layer):
    (x, ids, weights), mapping = batch(6), torch.tensor([-1, 4, -1, 0, 2])
    ids[0, 0] = -1
    own = mapping[ids].where(ids >= 0, -1)
    assert torch.equal(layer(x, ids, weights, expert_map=mapping), layer(x, own, weights))


def test_other_calls_may_come_between_submit_and_sync(layer):
    layer.submit(*batch(5))
    with pytest.raises(ConfigError, match="Call sync first"):
        layer.submit(*batch(5))
    between = layer(*batch(3))
    assert torch.equal(layer.sync(), layer(*batch(5))) and torch.equal(between, layer(*batch(3)))
    with pytest.raises(ConfigError, match="Call submit first"):
        layer.sync()


@pytest.mark.parametrize(("dtype", "shape"), [(torch.int8, (4,)), (torch.float8_e4m3fn, (4, 3)), (torch.int8, ())])
def test_inputs_that_are_already_quantized(layer, dtype, shape):
    x, ids, weights = batch(4)
    codes, scale = (
        (30 * x).clamp(-127, 127).to(dtype),
        2.0 ** -torch.arange(12.0)[: max(1, torch.Size(shape).numel())] / 32,
    )
    floats = (codes.float().view(scale.numel(), -1) * scale[:, None]).view(x.shape)
    found = layer(codes, ids, weights, x_scale=scale.view(shape))
    assert row_error(found, expected(given(), floats, ids, weights)) < 0.015 + 0.03 * (len(shape) > 1)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("counts", [2, 0, 3, 0, 1]), ("cumulative", [2, 2, 5, 5, 6]), ("pairs", [[0, 2], [2, 3], [4, 1]])],
)
def test_rows_that_are_sorted_by_expert(layer, kind, sizes):
    x, ids = batch(7)[0], torch.tensor([0, 0, 2, 2, 2, 4, -1])[:, None]
    assert row_error(layer.grouped(x, torch.tensor(sizes), kind), expected(given(), x, ids, torch.ones(7, 1))) < 0.015


def test_long_inputs_go_in_chunks():
    layer = Experts(**given(), top_k=3, weight_on_input=True, num_gpu_experts=2)
    assert row_error(layer(*batch(1100, 3)), expected(given(), *batch(1100, 3), on_input=True)) < 0.02


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x, ids, w: layer(x, ids + COUNT, w), "ids holds .* from -1 to 4"),
        (lambda layer, x, ids, w: layer(x, ids[:2], w), r"ids must be .*\[3, k\]"),
        (lambda layer, x, ids, w: layer(x, ids, w[:, :1]), "weights must be"),
        (lambda layer, x, ids, w: layer(x, ids, w, expert_map=torch.arange(9)), "expert_map holds 8"),
        (lambda layer, x, ids, w: layer(x.char(), ids, w), "x_scale goes with"),
        (lambda layer, x, ids, w: layer(x.char(), ids, w, x_scale=torch.ones(3, 5)), "x_scale must be"),
        (lambda layer, x, ids, w: layer.grouped(x, torch.tensor([1, 1, 1, 1, 0])), "at most 3 rows"),
        (lambda layer, x, ids, w: layer.grouped(x, torch.tensor([2, 1, 1, 1, 3]), "cumulative"), "read as cumulative"),
        (lambda layer, x, ids, w: Experts(**given(), top_k=1, activation="relu"), "Choose from silu"),
    ],
)
def test_bad_arguments_are_named(layer, call, message):
    with pytest.raises(ConfigError, match=message):
        call(layer, *batch(3))
