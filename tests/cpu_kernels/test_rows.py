import numpy as np
import pytest
import torch

from cpu_kernels import rows
from cpu_kernels import vectors as v
from cpu_kernels.isa import supported
from cpu_kernels.jit import Kernel
from cpu_kernels.pool import Job, Pool
from hybrid_moe.moe.reference import route
from tests.weights import row_error


def run(stage):
    Pool(2, supported()[0]).run(Job([stage]))


def test_add_norm_matches_torch():
    rng = torch.Generator().manual_seed(0)
    residual, delta, weight = torch.randn(5, 100, generator=rng), torch.randn(5, 100, generator=rng), torch.rand(100)
    total, out = residual.double() + 0.25 * delta, np.empty((5, 100), np.float32)
    run(rows.add_norm(residual.numpy(), delta.numpy(), 0.25, weight.numpy(), 1e-2, out))
    assert row_error(residual, total) < 1e-6
    assert row_error(out, torch.rms_norm(total, [100], weight.double(), 1e-2)) < 1e-6


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("spread", [3, 300])  # at 300, most shares round to zero
def test_route_matches_the_reference(renormalize, spread):
    logits = torch.randn(9, 60, generator=torch.Generator().manual_seed(1)) * spread
    ids, weights = np.empty((9, 6), np.int32), np.empty((9, 6), np.float32)
    run(rows.route(logits.numpy(), renormalize, ids, weights))
    expected_ids, expected = route(logits, 6, renormalize)
    assert np.array_equal(ids[expected > 1e-30], expected_ids[expected > 1e-30])
    assert all(len(set(row)) == 6 for row in ids)
    assert row_error(weights, expected) < 1e-5


@Kernel
def _activations(source, exps, silus, count):
    for at in range(0, 4 * count, 64):
        v.store(exps + at, v.exp(v.load(source + at)))
        v.store(silus + at, v.silu(v.load(source + at)))
    return 0


def test_exp_and_silu_match_float64():
    x = np.concatenate([np.linspace(-86, 86, 16000), [-1e30, -200, 200, 1e30, np.nan, *[0] * 11]]).astype(np.float32)
    exps, silus = np.empty((2, len(x)), np.float32)
    _activations(x.ctypes.data, exps.ctypes.data, silus.ctypes.data, len(x))
    exact = torch.tensor(x).double()
    np.testing.assert_allclose(exps[:16002], exact.exp()[:16002], rtol=3e-7, atol=1e-40)
    np.testing.assert_allclose(silus[:16000], torch.nn.functional.silu(exact)[:16000], rtol=5e-7)
    np.testing.assert_allclose(silus[16000:], torch.nn.functional.silu(exact)[16000:], rtol=5e-7, atol=1e-30)
