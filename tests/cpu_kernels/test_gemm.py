"""The kernels for many rows, on the real instructions where this CPU has them, and emulated otherwise."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cpu_kernels.experts import CpuExperts
from cpu_kernels.gemm.kernels import choose
from cpu_kernels.isa import ISAS, why_unsupported
from cpu_kernels.layout import Format, Layout
from cpu_kernels.pool import Job, Pool
from hybrid_moe.backends.reference import routed_experts
from tests.cpu_kernels.emulation import emulate
from tests.cpu_kernels.matmul_cases import expert_tolerance, linear_tolerance, run_experts, run_linear
from tests.weights import GGUF_FORMATS, fitting, random_batch, random_experts, random_matrix, row_error

INT4 = Format("int4", 32)


def _pool(real, emulated):
    if reason := why_unsupported(ISAS["avx2"]):
        pytest.skip(reason)
    with pytest.MonkeyPatch.context() as patch:
        pool = Pool(3, emulate(patch, emulated) if why_unsupported(ISAS[real]) else ISAS[real])
        yield pool
        pool.close()


@pytest.fixture(scope="module")
def amx():
    yield from _pool("amx", "amx")


@pytest.fixture(scope="module")
def vnni():
    yield from _pool("avx512_vnni", "vnni")


@pytest.mark.parametrize(
    ("form", "arithmetic"),
    [
        (INT4, "row_scaled"),
        (Format("fp4", 16, "e4m3"), "row_scaled"),
        (GGUF_FORMATS["Q4_K"], "row_scaled"),
        (GGUF_FORMATS["IQ2_XS"], "row_scaled"),
        (Format("int8"), "channel_scaled"),
        (Format("int8", 128), "span_scaled"),
        (Format("int8", 32, "float16"), "bfloat16"),
        (GGUF_FORMATS["Q5_K"], "bfloat16"),
        (GGUF_FORMATS["Q6_K"], "bfloat16"),
        (Format("fp8", 128, "float32"), "bfloat16"),
        (Format("bfloat16"), "bfloat16"),
    ],
    ids=str,
)
def test_linear_matches_float64(amx, form, arithmetic):
    rng = torch.Generator().manual_seed(0)
    for outputs, inputs in [(96, 32), (77, 650), (160, 2220)]:  # fewer steps of K than rows, an odd count, and more
        layout = Layout(form, outputs, fitting(form, inputs), biased=outputs == 77)
        ends_in_half_a_tile = arithmetic == "channel_scaled" and layout.blocks % 2
        assert choose(layout, amx.isa).arithmetic == ("span_scaled" if ends_in_half_a_tile else arithmetic)
        packed, matrix = random_matrix(rng, layout)
        for rows in [16, 17, 32, 33, 49, 330]:
            x = torch.randn(rows, layout.inputs, generator=rng)
            expected = torch.nn.functional.linear(x.double(), *matrix if layout.biased else [matrix])
            error = row_error(run_linear(amx, layout, packed, x), expected)
            assert error < linear_tolerance(amx, layout, rows), (layout, rows)


@pytest.mark.parametrize(
    "formats",
    [
        {"form": INT4},
        {"form": replace(INT4, ordered=True)},
        {"form": Format("int8")},
        {"form": GGUF_FORMATS["Q4_K"], "gate": GGUF_FORMATS["Q5_K"], "down": INT4},
        {"form": INT4, "down": Format("float32")},
    ],
    ids=lambda formats: ", ".join(map(str, formats.values())),
)
def test_experts_match_the_reference(amx, formats):
    rng = torch.Generator().manual_seed(1)
    layout, packed, matrices = random_experts(rng, 6, 256, 200, **formats)
    for tokens in [12, 40, 700]:  # experts on either kernel, on this one alone, and in several units
        x, ids, weights = random_batch(rng, tokens, 256, 6, top_k=3)
        expected = routed_experts(x.double(), ids, weights, lambda expert: [side[expert] for side in matrices])
        error = row_error(run_experts(amx, layout, packed, x, ids, weights), expected)
        assert error < expert_tolerance(amx, layout, tokens), tokens


def test_down_takes_int8_per_channel_without_decoding(amx):
    rng = torch.Generator().manual_seed(9)
    layout, packed, matrices = random_experts(rng, 3, 256, 192, Format("int8"))
    x, ids, weights = random_batch(rng, 50, 256, 3, top_k=2)
    expected = routed_experts(x.double(), ids, weights, lambda expert: [side[expert] for side in matrices])
    assert row_error(run_experts(amx, layout, packed, x, ids, weights), expected) < 0.004


def test_down_in_int8_per_channel_loses_no_more_than_bfloat16_inputs(amx):
    rng = torch.Generator().manual_seed(9)
    layout, packed, matrices = random_experts(rng, 3, 250, 192, Format("float32"), down=Format("int8"))
    assert choose(layout.down, amx.isa, spiky=True).arithmetic == "channel_scaled"
    for tokens in [12, 50, 600]:
        x, ids, weights = random_batch(rng, tokens, 250, 3, top_k=2)
        expected = routed_experts(x.double(), ids, weights, lambda expert: [side[expert] for side in matrices])
        x[0, 3] = torch.nan
        x[1] = 0
        out = run_experts(amx, layout, packed, x, ids, weights)
        assert np.isnan(out[0]).all()
        assert not out[1].any()
        assert row_error(out[2:], expected[2:]) < 0.004, tokens


def test_results_that_bypass_the_caches_are_the_same(amx):
    rng = torch.Generator().manual_seed(2)
    layout, packed, _ = random_experts(rng, 2, 4096, 32, INT4)
    batch = random_batch(rng, 520, 4096, 2, top_k=2)  # 8.1 MB of results
    long = run_experts(amx, layout, packed, *batch)
    assert np.array_equal(long[-20:], run_experts(amx, layout, packed, *(part[-20:] for part in batch)))


def test_adapters_add_their_updates(amx):
    rng = torch.Generator().manual_seed(3)
    hidden = 128
    intermediate = 96
    rank = 4
    plain, packed, matrices = random_experts(rng, 1, hidden, intermediate, INT4)
    shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    updates = [[(torch.randn(rank, size, generator=rng) / 5).bfloat16() for size in shape[::-1]] for shape in shapes]
    stored = torch.cat([part.flatten() for update in updates for part in update]).view(torch.uint8).numpy()
    experts = CpuExperts(amx, replace(plain, adapters=1, rank=rank), 1, [0])
    experts.store(0, np.concatenate([packed[0], stored]))
    experts.choices = np.resize(np.int32([0, -1]), 40)
    x, ids, weights = random_batch(rng, 40, hidden, 1, top_k=1)
    out = np.full(x.shape, np.nan, np.float32)

    amx.run(Job(experts.stages(x.numpy(), ids.numpy(), weights.numpy(), out)))

    bare = [side[0] for side in matrices]
    adapted = [matrix + b.double().T @ a.double() for matrix, (a, b) in zip(bare, updates, strict=True)]
    for rows, expert in [(slice(0, None, 2), adapted), (slice(1, None, 2), bare)]:
        expected = routed_experts(x[rows].double(), ids[rows], weights[rows], lambda _, expert=expert: expert)
        assert row_error(out[rows], expected) < expert_tolerance(amx, plain, 40)


@pytest.mark.parametrize(
    "places", [[5, 300, 301, 639], [0, 16, 32, 48], [0, 8, 16, 24]], ids=["apart", "in one lane of 16", "of 8"]
)
def test_outliers_cost_the_other_inputs_nothing(amx, places):
    rng = torch.Generator().manual_seed(4)
    layout = Layout(INT4, 64, 640)
    packed, matrix = random_matrix(rng, layout)
    x = torch.randn(20, 640, generator=rng)
    x[:, places] = 0
    outliers = torch.zeros(20, 640)
    outliers[:, places] = torch.tensor([150.0, -90, 40, -200])
    both = run_linear(amx, layout, packed, x + outliers)
    alone = run_linear(amx, layout, packed, outliers)
    assert row_error(alone, outliers.double() @ matrix.T) < 0.02
    assert row_error(both - alone, x.double() @ matrix.T) < 0.03  # on the largest input's scale it would be 0.45


def test_int8_per_channel_takes_inputs_of_16_bits(amx):
    rng = torch.Generator().manual_seed(8)
    layout = Layout(Format("int8"), 64, 640)
    packed, matrix = random_matrix(rng, layout)
    x = torch.randn(20, 640, generator=rng)
    x[:, 77] *= 300
    assert row_error(run_linear(amx, layout, packed, x), x.double() @ matrix.T) < 3e-4  # bfloat16 would give 3e-3


@pytest.mark.parametrize(("form", "inputs"), [(INT4, 96), (Format("int8"), 128)], ids=str)
def test_a_nan_stays_in_its_row_and_zeros_stay_zeros(amx, form, inputs):
    rng = torch.Generator().manual_seed(5)
    layout = Layout(form, 64, inputs)
    packed, _ = random_matrix(rng, layout)
    x = torch.randn(40, inputs, generator=rng)
    clean = run_linear(amx, layout, packed, x)
    x[7, 3] = torch.nan
    x[8, 90] = torch.inf
    x[9] = 0
    out = run_linear(amx, layout, packed, x)
    assert not np.isfinite(out[7:9]).any()
    assert not out[9].any()
    assert np.array_equal(np.delete(out, [7, 8, 9], 0), np.delete(clean, [7, 8, 9], 0))


def test_vnni_gives_the_bits_of_amx(amx, vnni):
    rng = torch.Generator().manual_seed(6)
    layout = Layout(INT4, 77, 650, biased=True)
    packed, _ = random_matrix(rng, layout)
    for rows in [*range(17, 25), 200]:  # every height of the last pass
        x = torch.randn(rows, 650, generator=rng)
        assert np.array_equal(run_linear(vnni, layout, packed, x), run_linear(amx, layout, packed, x)), rows


def test_without_amx_a_row_has_the_same_bits_among_up_to_16(vnni):
    rng = torch.Generator().manual_seed(7)
    layout, packed, _ = random_experts(rng, 2, 128, 96, INT4)
    batch = random_batch(rng, 16, 128, 2, top_k=2)
    alone = run_experts(vnni, layout, packed, *(part[:1] for part in batch))
    assert np.array_equal(run_experts(vnni, layout, packed, *batch)[:1], alone)
