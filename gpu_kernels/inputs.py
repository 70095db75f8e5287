"""Prepares a matmul's rows: rounds them to 8 bits, or puts their columns in an expert's order."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain, target

_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_COLUMNS = tl.constexpr(1024)  # that a program reorders


@triton.jit
def _quantize(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, NATURAL: tl.constexpr,
    NATIVE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    columns = tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + row, mask=columns < WIDTH, other=0.0).to(tl.float32)
    # Magnitudes compare as integers, so that a NaN wins and reaches the output through the scale.
    magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    peak = tl.maximum(tl.max(magnitudes), 0x0D000000).to(tl.float32, bitcast=True)  # at least 4e-31, to have an inverse
    if out.dtype.element_ty == tl.int8:
        scale = peak / 127
        # Adding 1.5 * 2^23 rounds to an integer, which the low bits of the sum then hold.
        codes = (values * (1 / scale) + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        scale = peak / 448
        values *= 1 / scale
        if not NATIVE:  # the interpreter rounds wrongly
            values = ((values.to(tl.int32, bitcast=True) + 0x80000) & -0x100000).to(tl.float32, bitcast=True)
        codes = values.to(tl.float8e4nv)
    ordered = codes if NATURAL else codes.reshape(BLOCK // 16, 2, 4, 2).permute(0, 2, 3, 1).reshape(BLOCK)
    tl.store(out + row, ordered, mask=columns < WIDTH)
    tl.store(scales + tl.program_id(0), scale)


def rounds(layout: Any, fp8_cores: bool) -> bool:
    """Whether this matrix can run on 8-bit tensor cores, as its checkpoint means it to."""
    form = layout.format
    if form.zeros or form.ordered or form.factored:
        return False
    if form.group % 128 or layout.inputs % (128 if form.group else 32):
        return False
    if form.activations == "fp8":
        return form.element in ("fp8", "int4") and fp8_cores
    return form.activations == "int8" and form.integer


def quantize(x: Tensor, kind: str, natural: bool = False) -> tuple[Tensor, Tensor]:
    """Codes, unless `natural` in the order of the bytes of packed words, and a float32 scale for each row."""
    rows, width = x.shape
    codes = torch.empty_like(x, dtype=_TYPES[kind])
    scales = x.new_empty(rows, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _quantize[(rows,)](
        x,
        codes,
        scales,
        WIDTH=width,
        BLOCK=block,
        NATURAL=natural,
        NATIVE=target(x.device).native,
        num_warps=max(1, min(16, block // 512)),
        **chain(x.device),
    )
    return codes, scales


@triton.jit(do_not_specialize=["ids", "table"])
def _reorder(
    x: tl.tensor, orders: tl.tensor, ids: tl.tensor, table: tl.tensor, out: tl.tensor, SLOT_WORDS: tl.constexpr,
    WIDTH: tl.constexpr, SIDES: tl.constexpr, TOP_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    pick = tl.program_id(0).to(tl.int64)
    lanes = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = lanes < SIDES * WIDTH
    expert = tl.load(ids + pick)
    slot = tl.load(table + expert, mask=expert >= 0, other=-1).to(tl.int64)
    if slot >= 0:
        columns = tl.load(orders + slot * SLOT_WORDS + lanes, mask=inside, other=0)
        values = tl.load(x + pick // TOP_K * WIDTH + columns)
        tl.store(out + pick * SIDES * WIDTH + lanes, values, mask=inside)


def reorder(layout: Any, words: Tensor, table: Tensor, x: Tensor, ids: Tensor) -> Tensor:
    """[picks, sides * hidden]: each pick's row in the order of its expert's gate, if any, and then in its up's."""
    out = x.new_empty(ids.numel(), layout.sides * layout.hidden)
    orders = words[:, layout.order_offset // 4 :]
    grid = (ids.numel(), triton.cdiv(layout.sides * layout.hidden, _COLUMNS.value))
    sizes = words.stride(0), layout.hidden, layout.sides, ids.shape[1]
    _reorder[grid](x, orders, ids, table, out, *sizes, **chain(x.device))
    return out
