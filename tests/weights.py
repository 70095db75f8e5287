"""Random weights in every packed format, with the float values that they stand for."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import gelu, silu

from cpu_kernels.layout import SWIGLU, ExpertLayout, Format, ceil_div
from cpu_kernels.packing import Rows, pack
from cpu_kernels.routing import Routing
from hybrid_moe.checkpoint.block_matrix import BLOCK_TYPES, block_matrix
from hybrid_moe.checkpoint.shards import in_memory

FORMATS = [
    Format("int4", 32),
    Format("int4", 128),
    Format("int4", 0, "float32"),
    Format("int4", 128, "float16", zeros=True),
    Format("int4", 64, zeros=True, ordered=True),
    Format("int8", 128, "float16"),
    Format("int8", 32, zeros=True),
    Format("int8"),
    Format("fp8", 128, "float32"),
    Format("fp8", 32, "e8m0"),
    Format("fp4", 32, "e8m0"),
    Format("fp4", 16, "e4m3"),
    Format("bfloat16"),
    Format("float16"),
    Format("float32"),
]
GATELESS_FORMATS = [Format("int4", 128), Format("int4", 64, zeros=True, ordered=True), Format("bfloat16")]
GGUF_FORMATS = {name: block_type.format for name, block_type in BLOCK_TYPES.items()}
FORMULAS = {  # as the models define them, with a limit of 7
    "silu": lambda g, u: silu(g) * u,
    "clamped_swiglu": lambda g, u: silu(g.clamp(max=7)) * u.clamp(-7, 7),
    "gpt_oss_swiglu": lambda g, u: g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1),
    "step_swiglu": lambda g, u: silu(g).clamp(max=7) * u.clamp(-7, 7),
    "gelu": lambda g, u: gelu(g) * u,
    "gelu_tanh": lambda g, u: gelu(g, approximate="tanh") * u,
}
ROUTINGS = [
    Routing(6),
    Routing(6, False, groups=5, top_groups=2, scale=16.0),
    Routing(6, True, True, 6, 3, 2.5),
    Routing(6, False, True),
]
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
_SCALES = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}


def fitting(form, inputs):
    """The next width that a format can have: GGUF types need whole groups, and ordered formats whole blocks."""
    step = form.group if form.name else 32 if form.ordered else 1
    return ceil_div(inputs, step) * step


def as_bytes(tensor):
    return None if tensor is None else tensor.contiguous().view(torch.uint8).numpy()


def dequantize_blocks(blocks, kind):
    """By the gguf package, in float64."""
    import gguf

    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])).double()


def random_blocks(rng, kind, outputs, inputs):
    """uint8 [outputs, row bytes] of a GGUF type: random bits, with scales that keep a row's norm near 1."""
    block_type = BLOCK_TYPES[kind]
    form = block_type.format
    shape = (outputs, inputs // form.group)
    blocks = torch.randint(256, (*shape, block_type.nbytes), generator=rng, dtype=torch.uint8).numpy()

    def set_scales(size):
        scales = size * (torch.rand(*shape, 1, generator=rng) + 0.5)
        if form.scale == "float16":
            scales *= torch.randint(2, scales.shape, generator=rng) * 2 - 1
        stored = scales.to(_SCALES.get(form.scale, torch.float16))
        blocks[:, :, block_type.scale_byte : block_type.scale_byte + form.scale_bytes] = as_bytes(stored)
        if form.minimums:  # real ones centre the weights. K types subtract theirs, and the others add them
            middle = form.largest_code * (0.45 + 0.1 * torch.rand(*shape, 1, generator=rng))
            minimums = scales * middle * (1 if form.subscales else -1)
            blocks[:, :, block_type.minimum_byte : block_type.minimum_byte + 2] = as_bytes(minimums.half())

    set_scales(1.0)
    sample = dequantize_blocks(blocks[:8].reshape(min(outputs, 8), -1), kind)
    set_scales(1 / sample.norm(dim=1).mean().item())
    return blocks.reshape(outputs, -1)


def _quantized(rng, layout):
    """Rows to pack, and their weights in float64."""
    form = layout.format
    by_group = (layout.outputs, layout.groups)

    def by_input(each_group):
        return each_group.double().repeat_interleave(form.group or layout.inputs, dim=1)[:, : layout.inputs]

    codes = torch.randint(2**form.bits, (layout.outputs, layout.inputs), generator=rng, dtype=torch.uint8)
    half = 2 ** (form.bits - 1)
    zeros = None
    if form.zeros:  # real ones centre the weights, but for a few
        zeros = torch.randint(3 * half // 4, 5 * half // 4 + 1, by_group, generator=rng).byte()
        zeros[1] = 0
        zeros[2] = 2 * half - 1
    if form.element == "fp8":
        codes[codes % 128 == 127] = 1  # no NaN
        codes[0] &= 0x87  # a row of denormals
        values = codes.view(torch.float8_e4m3fn).double()
    elif form.element == "fp4":
        values = _FP4[codes.long()]
    else:
        values = codes.double() - (by_input(zeros) if form.zeros else half)

    signs = 1 if form.scale == "e8m0" else torch.randint(2, by_group, generator=rng) * 2 - 1
    size = 1 / (2 * values.square().mean().sqrt().item() * layout.inputs**0.5)
    factors = size * (torch.rand(layout.outputs, generator=rng) + 0.5) / 16 if form.factored else None
    scales = (torch.rand(by_group, generator=rng) + 1) * signs * (16 if form.factored else size)
    scales = scales.to(_SCALES.get(form.scale) or getattr(torch, form.scale))
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if form.bits == 4 else codes
    rows = Rows(as_bytes(stored), as_bytes(scales), as_bytes(zeros), as_bytes(factors))
    return rows, values * by_input(scales) * (factors[:, None] if form.factored else 1)


def _random_rows(rng, layout):
    form = layout.format
    if form.name:
        blocks = random_blocks(rng, form.name, layout.outputs, layout.inputs)
        rows = block_matrix(in_memory(torch.from_numpy(blocks)), form.name, layout.inputs).read()
        return rows, dequantize_blocks(blocks, form.name)
    if form.quantized:
        return _quantized(rng, layout)
    matrix = torch.randn(layout.outputs, layout.inputs, generator=rng) / layout.inputs**0.5
    matrix = matrix.to(getattr(torch, form.element))
    return Rows(as_bytes(matrix)), matrix.double()


def random_matrix(rng, layout, target=None, panel_stride=None, order_at=None):
    """Packed bytes, and the same matrix in float64: with its bias, as a pair, if it has one."""
    target = np.zeros(layout.nbytes, np.uint8) if target is None else target
    rows, matrix = _random_rows(rng, layout)
    if layout.biased:
        bias = torch.randn(layout.outputs, generator=rng) / 2
        rows = rows._replace(biases=bias.numpy())
    assert pack(layout, rows, target, panel_stride=panel_stride)
    if layout.format.ordered:
        order = torch.randperm(layout.inputs, generator=rng).int()
        target[order_at or layout.order_offset :][: layout.order_bytes] = as_bytes(order)
        matrix = matrix[:, order.argsort()]
    return target, (matrix, bias.double()) if layout.biased else matrix


def random_experts(
    rng, count, hidden, intermediate, form, biased=False, activation=SWIGLU, gate=None, down=None, gated=True
):
    """The layout, packed experts [count, bytes], and lists of gate, up and down weights in float64.

    `gate` and `down` are their formats, if those are not `form`. Without a gate, the gates are the ups.
    """
    down = down or replace(form, ordered=False)
    layout = ExpertLayout(hidden, intermediate, form, down, biased, activation, gate_format=gate, gated=gated)
    packed = np.zeros((count, layout.nbytes), np.uint8)
    up_start = layout.gate_panel_bytes
    up_order = layout.up_order_offset - up_start
    gates, ups, downs = [], [], []
    for expert in packed:
        if gated:
            gates.append(random_matrix(rng, layout.gate, expert, layout.pair_bytes, layout.order_offset)[1])
        ups.append(random_matrix(rng, layout.up, expert[up_start:], layout.pair_bytes, up_order)[1])
        downs.append(random_matrix(rng, layout.down, expert[layout.down_offset :])[1])
    return layout, packed, [gates or ups, ups, downs]


def random_batch(rng, tokens, hidden, experts, top_k):
    ids = torch.rand(tokens, experts, generator=rng).topk(top_k).indices.int()
    return torch.randn(tokens, hidden, generator=rng), ids, torch.rand(tokens, top_k, generator=rng) + 0.1


def row_error(actual, expected):
    """Of the worst row, since a mean would hide one wrong token. NaN stays NaN and fails any comparison."""
    actual = torch.as_tensor(actual).cpu().double()
    expected = expected.cpu().double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max().item()
