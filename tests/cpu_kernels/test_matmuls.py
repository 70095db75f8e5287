import numpy as np
import pytest
import torch

from cpu_kernels.isa import supported
from cpu_kernels.layout import Format, Layout
from cpu_kernels.pool import Pool
from hybrid_moe.backends.reference import routed_experts
from tests.cpu_kernels.matmul_cases import expert_tolerance, linear_tolerance, run_experts, run_linear
from tests.weights import FORMATS, GATELESS_FORMATS, fitting, random_batch, random_experts, random_matrix, row_error


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_linear_matches_float64(pool, form):
    rng = torch.Generator().manual_seed(0)
    for outputs, inputs in [(96, 256), (77, 650), (128, 2200)]:
        layout = Layout(form, outputs, fitting(form, inputs), biased=outputs % 2 == 1)
        packed, matrix = random_matrix(rng, layout)
        for rows in [*range(1, 14), 17, 33, 300]:  # every tile height, and more than one unit
            x = torch.randn(rows, layout.inputs, generator=rng)
            out = run_linear(pool, layout, packed, x)
            expected = torch.nn.functional.linear(x.double(), *matrix if layout.biased else [matrix])
            assert row_error(out, expected) < linear_tolerance(pool, layout, rows), (layout, rows)


@pytest.mark.parametrize("form", [form for form in FORMATS if form.byte_coded], ids=str)
def test_a_row_has_the_same_bits_among_a_few(pool, form):
    rng = torch.Generator().manual_seed(5)
    layout = Layout(form, 64, fitting(form, 650))
    packed, _ = random_matrix(rng, layout)
    x = torch.randn(4, layout.inputs, generator=rng)
    together = run_linear(pool, layout, packed, x)
    for rows in [1, 2, 3]:
        assert np.array_equal(run_linear(pool, layout, packed, x[:rows]), together[:rows]), rows


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 384), (584, 200)])
def test_experts_match_the_reference(pool, form, hidden, intermediate):
    rng = torch.Generator().manual_seed(hidden)
    hidden = fitting(form, hidden)
    layout, packed, matrices = random_experts(rng, 6, hidden, intermediate, form, biased=intermediate == 200)
    for tokens in [1, 5, 40, 700]:  # vector rows only, both kinds at once, several units an expert
        x, ids, weights = random_batch(rng, tokens, hidden, 6, top_k=3)
        ids[::3, 0] = -1
        expected = routed_experts(x.double(), ids, weights, lambda e: [m[e] for m in matrices])
        error = row_error(run_experts(pool, layout, packed, x, ids, weights), expected)
        assert error < expert_tolerance(pool, layout, tokens), tokens


@pytest.mark.parametrize("form", GATELESS_FORMATS, ids=str)
def test_experts_without_a_gate_hold_two_matrices_and_match_the_reference(pool, form):
    rng = torch.Generator().manual_seed(0)
    layout, packed, matrices = random_experts(rng, 4, 256, 200, form, biased=True, gated=False)
    assert layout.nbytes == layout.up.nbytes + layout.down.nbytes
    for tokens in [1, 5, 300]:
        x, ids, weights = random_batch(rng, tokens, 256, 4, top_k=2)
        expected = routed_experts(x.double(), ids, weights, lambda e: [m[e] for m in matrices])
        error = row_error(run_experts(pool, layout, packed, x, ids, weights), expected)
        assert error < expert_tolerance(pool, layout, tokens), tokens


def test_experts_that_live_elsewhere_add_nothing(pool):
    rng = torch.Generator().manual_seed(1)
    layout, packed, matrices = random_experts(rng, 4, 64, 64, Format("int8"))
    x, ids, weights = random_batch(rng, 30, 64, 4, top_k=1)
    out = run_experts(pool, layout, [packed[0], None, packed[2], None], x, ids, weights)
    expected = routed_experts(x.double(), ids.where(ids % 2 == 0, -1), weights, lambda e: [m[e] for m in matrices])
    assert row_error(out, expected) < 0.03
    assert not run_experts(pool, layout, [None] * 4, x, ids, weights).any()


def test_repeats_are_bit_identical_and_a_nan_stays_in_its_token(pool):
    rng = torch.Generator().manual_seed(2)
    layout, packed, _ = random_experts(rng, 4, 128, 96, Format("int4", 32))
    x, ids, weights = random_batch(rng, 50, 128, 4, top_k=2)
    first = run_experts(pool, layout, packed, x, ids, weights)
    x[7, 3] = torch.nan
    second = run_experts(pool, layout, packed, x, ids, weights)
    assert np.isnan(second[7]).all()
    assert np.array_equal(np.delete(first, 7, 0), np.delete(second, 7, 0))


@pytest.mark.parametrize("nodes", [1, 2])
def test_no_forecast_changes_a_bit(nodes):
    rng = torch.Generator().manual_seed(4)
    pool = Pool(3, supported()[0], nodes=nodes)
    layout, packed, _ = random_experts(rng, 9, 128, 96, Format("int4", 32))
    packed = [*packed[:4], None, *packed[5:]]
    for tokens in [1, 2, 7, 32, 33]:
        batch = random_batch(rng, tokens, 128, 9, top_k=3)
        expected = run_experts(pool, layout, packed, *batch)
        guesses = torch.randint(-1, 10, (6, 3), generator=rng)
        for forecast in [batch[1][0], *guesses]:
            assert np.array_equal(run_experts(pool, layout, packed, *batch, forecast.numpy()), expected)


@pytest.mark.parametrize(("threads", "nodes"), [(2, 2), (7, 3), (8, 8), (11, 8)])
def test_any_numa_layout_gives_the_bits_of_one_node(threads, nodes):
    rng = torch.Generator().manual_seed(3)
    layout, packed, _ = random_experts(
        rng, 5, 992, 150, Format("int8", 32, ordered=True)
    )  # five panels, so some slices are empty
    for tokens in [1, 90]:
        batch = random_batch(rng, tokens, 992, 5, top_k=3)
        split = Pool(threads, supported()[0], nodes=nodes)
        whole = Pool(1, supported()[0])
        assert np.array_equal(run_experts(split, layout, packed, *batch), run_experts(whole, layout, packed, *batch))
