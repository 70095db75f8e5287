import pytest
import torch

pytest.importorskip("triton")

from cpu_kernels.layout import Layout
from gpu_kernels import handoff, matmul, routing
from hybrid_moe.moe.reference import routed_experts
from tests.weights import FORMATS, random_batch, random_experts, random_matrix, row_error


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_linear_matches_float64(device, dtype, form):
    rng = torch.Generator().manual_seed(0)
    for rows, outputs, inputs in [(1, 96, 1024), (17, 77, 650), (130, 160, 256)]:
        layout = Layout(form, outputs, inputs)
        packed, matrix = random_matrix(rng, layout)
        x, bias = torch.randn(rows, inputs, generator=rng).to(dtype), torch.randn(outputs, generator=rng)
        out = torch.full((rows, outputs), torch.nan, dtype=dtype, device=device)
        matmul.linear(layout, torch.from_numpy(packed).to(device), bias.to(device), x.to(device), out)
        assert row_error(out, x.double() @ matrix.T + bias) < 0.006, layout


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize(("tokens", "hidden", "inner"), [(1, 256, 384), (7, 256, 128), (40, 200, 72), (300, 128, 128)])
def test_experts_match_the_reference_and_skip_what_is_not_there(device, dtype, form, tokens, hidden, inner):
    rng = torch.Generator().manual_seed(tokens)
    layout, packed, matrices = random_experts(rng, 5, hidden, inner, form)
    x, ids, weights = random_batch(rng, tokens, hidden, 5, top_k=3)
    ids[1::3, 0], x = -1, x.to(dtype)
    expected = routed_experts(x.double(), ids.where(ids != 2, -1), weights, lambda e: [m[e] for m in matrices])

    slots, table = torch.from_numpy(packed[[4, 0, 3, 1]]).to(device), torch.tensor([1, 3, -1, 2, 0]).int().to(device)
    x, ids, weights = x.to(device), ids.to(device), weights.to(device)
    scratch, results = (x.new_full((ids.numel(), width), torch.nan) for width in (inner, hidden))
    matmul.experts(
        layout, matmul.Slots(slots, table, 4), x, routing.sort(ids, 5) if tokens > 1 else ids, scratch, results
    )
    out = torch.full_like(x, torch.nan)
    handoff.collect(results, ids, weights, table, out)
    assert row_error(out, expected) < 0.012
    assert results[(ids.flatten() == 2) | (ids.flatten() < 0)].isnan().all()
