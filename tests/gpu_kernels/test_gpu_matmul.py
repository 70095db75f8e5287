import pytest
import torch

pytest.importorskip("triton")

from torch.nn.functional import linear

from cpu_kernels.layout import Activation, Format, Layout
from gpu_kernels import handoff, matmul, plain_matvec, routing
from gpu_kernels.target import target
from hybrid_moe.backends.reference import routed_experts
from hybrid_moe.checkpoint.activations import named_activation
from tests.weights import (
    FORMATS,
    FORMULAS,
    GATELESS_FORMATS,
    fitting,
    random_batch,
    random_experts,
    random_matrix,
    row_error,
)

ROUNDING = [
    Format("int8", activations="int8"),
    Format("int4", 128, activations="int8"),
    Format("int4", 0, activations="fp8"),
    Format("fp8", 0, "float32", activations="fp8"),
    Format("fp8", 128, "float32", activations="fp8"),
]
GPU = torch.cuda.is_available()
ONE_TOKEN = (1, 256, 384) if GPU else (1, 128, 64)  # the interpreter pays for each 8 outputs
BATCHES = [(*sizes, form) for sizes in (ONE_TOKEN, (7, 256, 128), (40, 200, 72)) for form in FORMATS]
BATCHES += [(300, 128, 128, form) for form in (FORMATS if GPU else FORMATS[1::3])]  # `linear` has tall tiles in all


def run_experts(layout, slots, x, ids, weights):
    scratch, results = (x.new_full((ids.numel(), width), torch.nan) for width in (layout.intermediate, layout.hidden))
    matmul.experts(layout, slots, x, routing.sort(ids, len(slots.table)) if len(x) > 1 else ids, scratch, results)
    handoff.collect(results, ids, weights, slots.table, out := torch.full_like(x, torch.nan))
    return out, results


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_linear_matches_float64(device, dtype, form):
    rng = torch.Generator().manual_seed(0)
    for rows, outputs, inputs in [(1, 96, 1024), (3, 40, 256), (17, 77, 650), (130, 160, 256)]:
        layout = Layout(form, outputs, fitting(form, inputs), biased=rows < 100)
        packed, matrix = random_matrix(rng, layout)
        x = torch.randn(rows, layout.inputs, generator=rng).to(dtype)
        out = torch.full((rows, outputs), torch.nan, dtype=dtype, device=device)
        matmul.linear(layout, torch.from_numpy(packed).to(device), x.to(device), out)
        assert row_error(out, linear(x.double(), *matrix if layout.biased else [matrix])) < 0.006, layout


@pytest.mark.parametrize("form", ROUNDING, ids=str)
def test_8_bit_tensor_cores_match_float64_on_the_same_rounded_inputs(device, dtype, form):
    rng = torch.Generator().manual_seed(0)
    for rows, outputs, width in [(70, 77, 384), (130, 160, 256)]:
        layout = Layout(form, outputs, width)
        packed, matrix = random_matrix(rng, layout)
        top = {"int8": 127, "fp8": 448}[form.activations]
        codes = (torch.randn(rows, width, generator=rng) * top / 5).clamp(-top, top).round()
        codes[:, 5] = top  # an outlier channel, which sets the scale
        codes = codes.to(torch.float8_e4m3fn).float() if form.activations == "fp8" else codes
        x = (codes * 2.0 ** torch.randint(-9, -5, (rows, 1), generator=rng)).to(device, dtype)
        out = torch.full((rows, outputs), torch.nan, dtype=dtype, device=device)
        assert matmul.rows_for(layout, x, rows).values.itemsize == 1 or not target(device).fp8
        matmul.linear(layout, torch.from_numpy(packed).to(device), x, out)
        assert row_error(out, x.cpu().double() @ matrix.T) < 0.006, layout


@pytest.mark.parametrize("form", ROUNDING, ids=str)
def test_experts_on_8_bit_tensor_cores_lose_no_more_than_their_rounding(device, dtype, form):
    rng = torch.Generator().manual_seed(1)
    layout, packed, matrices = random_experts(rng, 3, 256, 128, form)
    x, ids, weights = random_batch(rng, 160, 256, 3, top_k=2)
    expected = routed_experts(x.to(dtype).double(), ids, weights, lambda e: [m[e] for m in matrices])
    slots = matmul.Slots(torch.from_numpy(packed).to(device), torch.arange(3).int().to(device), 3)
    found = run_experts(layout, slots, x.to(device, dtype), ids.to(device), weights.to(device))[0]
    assert row_error(found, expected) < {"int8": 0.04, "fp8": 0.08}[form.activations]


def soft_capped(gate, up):
    return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()


@pytest.mark.parametrize("name", [*FORMULAS, "soft caps"])
def test_each_activation_matches_float64(device, dtype, name):
    activation = named_activation(name) if name in FORMULAS else Activation(gate_cap=4.0, up_cap=25.0)
    rng = torch.Generator().manual_seed(2)
    layout, packed, (gates, ups, _) = random_experts(rng, 1, 64, 256, Format("int8"), False, activation)
    slots = matmul.Slots(torch.from_numpy(packed).to(device), torch.zeros(1).int().to(device), 1)
    x, ids = (8 * torch.randn(1, 64, generator=rng)).to(dtype), torch.zeros(1, 1).int().to(device)
    intermediate = torch.empty(1, 256, device=device, dtype=dtype)
    matmul.experts(layout, slots, x.to(device), ids, intermediate, intermediate.new_empty(1, 64))
    expected = FORMULAS.get(name, soft_capped)(x.double() @ gates[0].T, x.double() @ ups[0].T)
    torch.testing.assert_close(intermediate.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [Format("int4", 128), Format("fp8", activations="fp8")], ids=str)
@pytest.mark.parametrize("tokens", [1, 40_000])
def test_weights_past_2_gib_and_more_than_65_535_rows(device, form, tokens):
    rng = torch.Generator().manual_seed(3)
    layout, packed, matrices = random_experts(rng, 2, 256, 256, form)
    memory = torch.zeros((5 << 30) // layout.nbytes, layout.nbytes, dtype=torch.uint8, device=device)
    places = [len(memory) // 2, len(memory) - 1]
    memory[places] = torch.from_numpy(packed).to(device)
    x, ids, weights = (part.to(device) for part in random_batch(rng, tokens, 256, 2, top_k=2))
    expected = routed_experts(x.bfloat16().double(), ids, weights, lambda e: [m[e].to(device) for m in matrices])
    slots = matmul.Slots(memory, torch.tensor(places).int().to(device), 2)
    assert row_error(run_experts(layout, slots, x.bfloat16(), ids, weights)[0], expected) < (
        0.1 if form.activations else 0.012
    )


@pytest.mark.parametrize(("tokens", "hidden", "intermediate", "form"), BATCHES, ids=str)
def test_experts_match_the_reference_and_skip_what_is_not_there(device, dtype, form, tokens, hidden, intermediate):
    rng, hidden = torch.Generator().manual_seed(tokens), fitting(form, hidden)
    layout, packed, matrices = random_experts(rng, 5, hidden, intermediate, form, biased=tokens in (1, 40))
    x, ids, weights = random_batch(rng, tokens, hidden, 5, top_k=3)
    ids[1::3, 0], x = -1, x.to(dtype)
    expected = routed_experts(x.double(), ids.where(ids != 2, -1), weights, lambda e: [m[e] for m in matrices])

    slots, table = torch.from_numpy(packed[[4, 0, 3, 1]]).to(device), torch.tensor([1, 3, -1, 2, 0]).int().to(device)
    x, ids, weights = x.to(device), ids.to(device), weights.to(device)
    out, results = run_experts(layout, matmul.Slots(slots, table, 4), x, ids, weights)
    assert row_error(out, expected) < 0.012
    assert results[(ids.flatten() == 2) | (ids.flatten() < 0)].isnan().all()


@pytest.mark.parametrize("form", GATELESS_FORMATS, ids=str)
@pytest.mark.parametrize("tokens", [1, 20])
def test_experts_without_a_gate_match_the_reference(device, dtype, form, tokens):
    rng = torch.Generator().manual_seed(tokens)
    layout, packed, matrices = random_experts(rng, 3, 128, 40, form, biased=True, gated=False)
    x, ids, weights = random_batch(rng, tokens, 128, 3, top_k=2)
    expected = routed_experts(x.to(dtype).double(), ids, weights, lambda e: [m[e] for m in matrices])
    slots = matmul.Slots(torch.from_numpy(packed).to(device), torch.arange(3).int().to(device), 3)
    out, _ = run_experts(layout, slots, x.to(device, dtype), ids.to(device), weights.to(device))
    assert row_error(out, expected) < 0.012


@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(1, 7, True), (10, 2880, False), (7, 8452, True)])
def test_a_plain_matrix_times_one_row(device, dtype, outputs, inputs, biased):
    rng = torch.Generator().manual_seed(inputs)
    weights, x, bias = (torch.randn(rows, inputs, generator=rng).to(device, dtype) for rows in (outputs, 1, 1))
    bias, out = bias[0, :outputs] if biased else None, torch.full((1, outputs + 1), torch.nan, device=device)
    plain_matvec.launch(weights, bias, x, out[:, :outputs])
    expected = linear(x.double(), weights.double(), bias.double() if biased else None)
    assert row_error(out[:, :outputs], expected.cpu()) < 1e-5 and out[0, -1].isnan()


def test_each_head_has_a_plain_matrix_of_its_own(device, dtype):
    rng = torch.Generator().manual_seed(0)
    weights = torch.randn(5, 24, 192, generator=rng).to(device, dtype)
    x = torch.randn(5, 256, generator=rng).to(device, dtype)[:, 64:]
    out = plain_matvec.launch(weights.flatten(0, 1), None, x, torch.full((5, 24), torch.nan, device=device))
    assert row_error(out, torch.einsum("hoi,hi->ho", weights.double(), x.double())) < 1e-5
