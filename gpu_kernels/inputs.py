"""Prepares a matmul's rows: rounds them to 8 bits, or puts their columns in an expert's order."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain, target

_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


@triton.jit
def _quantize(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, NATURAL: tl.constexpr,
    NATIVE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + at, mask=columns < WIDTH, other=0.0).to(tl.float32)
    # Magnitudes compare as integers, so that a NaN wins and reaches the output through the scale.
    peak = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF), 0x0D000000).to(tl.float32, bitcast=True)
    if out.dtype.element_ty == tl.int8:
        scale = peak / 127
        codes = (values * (1 / scale) + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        scale = peak / 448
        values *= 1 / scale
        if not NATIVE:  # the interpreter rounds wrongly
            values = ((values.to(tl.int32, bitcast=True) + 0x80000) & -0x100000).to(tl.float32, bitcast=True)
        codes = values.to(tl.float8e4nv)
    ordered = codes if NATURAL else codes.reshape(BLOCK // 16, 2, 4, 2).permute(0, 2, 3, 1).reshape(BLOCK)
    tl.store(out + at, ordered, mask=columns < WIDTH)
    tl.store(scales + tl.program_id(0), scale)


def rounds(layout: Any, fp8_cores: bool) -> bool:
    """Whether this matrix can run on 8-bit tensor cores, as its checkpoint means it to."""
    form = layout.format
    fits = form.group % 128 == 0 and layout.inputs % (128 if form.group else 32) == 0
    fits &= not (form.zeros or form.ordered or form.factored)
    if form.activations == "fp8":
        return fits and form.element in ("fp8", "int4") and fp8_cores
    return fits and form.activations == "int8" and form.integer


def quantize(x: Tensor, kind: str, natural: bool = False) -> tuple[Tensor, Tensor]:
    """Codes, unless `natural` in the order of the bytes of packed words, and a float32 scale for each row."""
    out, scales = torch.empty_like(x, dtype=_TYPES[kind]), x.new_empty(len(x), dtype=torch.float32)
    block = triton.next_power_of_2(x.shape[1])
    warps = max(1, min(16, block // 512))
    _quantize[(len(x),)](
        x, out, scales, x.shape[1], block, natural, target(x.device).native, num_warps=warps, **chain(x.device)
    )
    return out, scales


@triton.jit
def _reorder(
    x: tl.tensor, orders: tl.tensor, ids: tl.tensor, table: tl.tensor, out: tl.tensor, SLOT_WORDS: tl.constexpr,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    pick, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    expert = tl.load(ids + pick)
    slot = tl.load(table + expert, mask=expert >= 0, other=-1).to(tl.int64)
    if slot >= 0:
        columns = tl.load(orders + slot * SLOT_WORDS + at, mask=at < 2 * WIDTH, other=0)
        tl.store(out + pick * 2 * WIDTH + at, tl.load(x + pick // TOP_K * WIDTH + columns), mask=at < 2 * WIDTH)


def reorder(layout: Any, words: Tensor, table: Tensor, x: Tensor, ids: Tensor) -> Tensor:
    """[picks, 2 * hidden]: each pick's row in the order of its expert's gate, and then in that of its up."""
    out, orders = x.new_empty(ids.numel(), 2 * layout.hidden), words[:, layout.order_offset // 4 :]
    grid = ids.numel(), triton.cdiv(2 * layout.hidden, 1024)
    _reorder[grid](x, orders, ids, table, out, words.stride(0), layout.hidden, ids.shape[1], **chain(x.device))
    return out
