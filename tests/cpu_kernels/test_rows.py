import numpy as np
import pytest
import torch
from numba import types

from cpu_kernels import rows
from cpu_kernels import vectors as v
from cpu_kernels.activation import describe_activation, emit_activate
from cpu_kernels.emit import operation
from cpu_kernels.isa import supported
from cpu_kernels.jit import Kernel
from cpu_kernels.pool import Job, Pool
from cpu_kernels.routing import route as choose
from hybrid_moe.backends.reference import route
from hybrid_moe.checkpoint.activations import named_activation
from tests.weights import FORMULAS, ROUTINGS, row_error


def run(stage):
    Pool(2, supported()[0]).run(Job([stage]))


def test_add_norm_matches_torch():
    rng = torch.Generator().manual_seed(0)
    residual = torch.randn(5, 100, generator=rng)
    delta = torch.randn(5, 100, generator=rng)
    weight = torch.rand(100)
    total = residual.double() + 0.25 * delta
    out = np.empty((5, 100), np.float32)
    run(rows.add_norm(residual.numpy(), [delta.numpy()] * 2, 0.125, weight.numpy(), 1e-2, out))
    assert row_error(residual, total) < 1e-6
    assert row_error(out, torch.rms_norm(total, [100], weight.double(), 1e-2)) < 1e-6


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
@pytest.mark.parametrize("spread", [3, 300])  # at 300, most shares of a softmax round to zero
def test_route_matches_the_reference(routing, spread):
    rng = torch.Generator().manual_seed(1)
    logits = torch.randn(9, 60, generator=rng) * spread
    correction = torch.randn(60, generator=rng) / 4 if routing.sigmoid else None
    ids = np.empty((9, 6), np.int32)
    weights = np.empty((9, 6), np.float32)
    run(choose(logits.numpy(), routing, correction.numpy() if routing.sigmoid else None, ids, weights))
    expected_ids, expected = route(logits, routing, correction)
    assert np.array_equal(ids[expected > 1e-30], expected_ids[expected > 1e-30])
    assert all(len(set(row)) == 6 for row in ids)
    assert row_error(weights, expected) < 1e-5


_SIGNATURE = v.VECTOR(types.int64, v.VECTOR, v.VECTOR)
_activate = operation(_SIGNATURE, lambda e, kind, gate, up: emit_activate(e, kind, [gate], [up])[0])
_activate_roughly = operation(_SIGNATURE, lambda e, kind, gate, up: emit_activate(e, kind, [gate], [up], rough=True)[0])


@Kernel
def _activations(kind, gates, ups, exps, products, rough_products, count):
    for at in range(0, 4 * count, 64):
        v.store(exps + at, v.exp(v.load(gates + at)))
        v.store(products + at, _activate(kind, v.load(gates + at), v.load(ups + at)))
        v.store(rough_products + at, _activate_roughly(kind, v.load(gates + at), v.load(ups + at)))
    return 0


@pytest.mark.parametrize("name", FORMULAS)
def test_each_activation_matches_float64_alone(name):
    x = np.concatenate([np.linspace(-86, 86, 16000), [-1e9, -200, 200, 1e9, np.nan, *[0] * 11]]).astype(np.float32)
    ups = np.resize(np.float32([-9, -1.5, 0.3, 9, 2]), len(x))
    exps, products, rough_products = np.empty((3, len(x)), np.float32)
    arrays = describe_activation(named_activation(name, 7.0)), x, ups, exps, products, rough_products
    _activations(*(array.ctypes.data for array in arrays), len(x))
    exact = torch.tensor(x).double()
    np.testing.assert_allclose(exps[:16002], exact.exp()[:16002], rtol=3e-7, atol=1e-40)
    expected = FORMULAS[name](exact, torch.tensor(ups).double())
    np.testing.assert_allclose(products, expected, rtol=6e-7, atol=1e-30 if name == "silu" else 3e-6)
    np.testing.assert_allclose(rough_products, expected, rtol=1e-4, atol=3e-6)
