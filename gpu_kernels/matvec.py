"""Quantized weights times one row, without tensor cores, whose 64 outputs a program would leave most of the GPU idle.

Masked out of its word, a code reads as a denormal float, so a weight costs one mask and one multiply-add.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels import decode, panels
from gpu_kernels.target import await_inputs, chain, constants, target

_DEPTH = 8  # requests that a thread has in flight


@triton.jit
def _products(
    packed: tl.tensor, zero: tl.tensor, x: tl.tensor, word: tl.tensor, inside: tl.tensor, FORM: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each word, the sum of its weights in one part of the block times their inputs, times 2^-85."""
    PAIRS: tl.constexpr = 16 // FORM.bits
    pairs = x.to(tl.pointer_type(tl.int32)) + word // 4 * (4 * PAIRS) + word % 4
    sums, inputs = tl.zeros(packed.shape, tl.float32), tl.zeros(word.shape, tl.float32)
    for i in tl.static_range(PART * PAIRS // FORM.parts, (PART + 1) * PAIRS // FORM.parts):
        both = tl.load(pairs + 4 * i, mask=inside, other=0)
        for half in tl.static_range(2):
            value = (both >> (16 * half)).to(tl.int16).to(x.dtype.element_ty, bitcast=True).to(tl.float32)
            if FORM.integer:
                codes = ((packed >> (16 * half)) & ((2**FORM.bits - 1) << decode.shift(FORM, i))).to(
                    tl.float32, bitcast=True
                )
                sums, inputs = sums + codes * (value * 2.0 ** (64 - decode.shift(FORM, i))), inputs + value
            else:
                codes = decode.tiny_floats(packed, FORM, 16 * half + decode.shift(FORM, i))
                sums += codes * (value * 2.0 ** (43 - 2 ** (FORM.exponent_bits - 1)))
    if FORM.integer:
        sums -= inputs * 2.0**-85 * zero
    return sums


@triton.jit
def _matvec(
    x: tl.tensor, words: tl.tensor, out: tl.tensor, extra: tl.tensor, ids: tl.tensor, table: tl.tensor,
    SLOT_WORDS: tl.constexpr, LAYOUT: tl.constexpr, ACTIVATION: tl.constexpr, PICKS_A_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    FORM: tl.constexpr = LAYOUT.format
    PARTS: tl.constexpr = FORM.parts
    SIDES: tl.constexpr = 1 if ACTIVATION is None else 2
    WORDS: tl.constexpr = LAYOUT.blocks * FORM.bits
    first, pick = tl.program_id(0) * OUTPUTS, tl.program_id(1)
    if ids is not None:
        await_inputs(CHAINED)
        expert = tl.load(ids + pick)
        slot = tl.load(table + expert, mask=expert >= 0, other=-1).to(tl.int64)
        if slot < 0:
            return
        words += slot * SLOT_WORDS
    lanes = tl.arange(0, OUTPUTS * SIDES)[None, :]
    starts = words + (first // 32 * SIDES + lanes // OUTPUTS) * (LAYOUT.panel_bytes // 4)
    column = tl.multiple_of(first % 32, OUTPUTS) + lanes % OUTPUTS
    sums = tl.zeros((BLOCK, OUTPUTS * SIDES), tl.float32)
    for start in tl.static_range(0, WORDS, BLOCK * DEPTH):
        loaded = ()  # all requests go out before the first is used
        for step in tl.static_range(start, min(start + BLOCK * DEPTH, WORDS), BLOCK):
            word = step + tl.arange(0, BLOCK)[:, None]
            packed = tl.load(starts + LAYOUT.words_offset // 4 + column + word * 32, mask=word < WORDS, other=0)
            group = tl.minimum(word, WORDS - 1) // (LAYOUT.group_blocks * FORM.bits) * FORM.parts
            scales = ()
            for part in tl.static_range(PARTS):
                scales += (panels.raw_scales(starts, column, group + part, FORM, False),)  # type: ignore[assignment]
            zero = panels.zeros(starts, column, group, FORM, False) if FORM.zeros else 2 ** (FORM.bits - 1)
            loaded += ((word, packed, scales, zero),)  # type: ignore[assignment]
        if ids is None and start == 0:
            await_inputs(CHAINED)
        for index in tl.static_range(len(loaded)):
            word, packed, scales, zero = loaded[index]
            for part in tl.static_range(PARTS):
                found = _products(packed, zero, x + pick // PICKS_A_ROW * LAYOUT.inputs, word, word < WORDS, FORM, part)
                sums += found * panels.scales(scales[part], FORM)

    result = panels.finish(tl.sum(sums, 0, keep_dims=True) * 2.0**85, starts, column, LAYOUT).reshape(OUTPUTS * SIDES)
    places = first + tl.arange(0, OUTPUTS)
    if ACTIVATION is not None:
        gate, up = result.reshape(2, OUTPUTS).T.split()
        if extra is not None:
            gate += tl.load(extra + 2 * pick * LAYOUT.outputs + places, mask=places < LAYOUT.outputs).to(tl.float32)
            up += tl.load(extra + (2 * pick + 1) * LAYOUT.outputs + places, mask=places < LAYOUT.outputs).to(tl.float32)
        result = panels.activate(gate, up, ACTIVATION)
    tl.store(out + pick * LAYOUT.outputs + places, result, mask=places < LAYOUT.outputs)


def supports(layout: Any) -> bool:
    return layout.format.quantized and layout.inputs % 32 == 0


def launch(
    layout: Any,
    words: Tensor,
    x: Tensor,
    out: Tensor,
    routing: tuple[Tensor, Tensor] | None = None,
    activation: Any = None,
    extra: Tensor | None = None,
) -> None:
    """As `matmul.linear` for one row. With `routing`, the ids and the slot table, as one half of `matmul.experts`."""
    gated = activation is not None
    outputs = 16 if layout.outputs * len(out) >= 32 * target(x.device).processors and not gated else 8
    bits = layout.inputs * layout.format.bits * (outputs << gated)
    warps = min(8, triton.next_power_of_2(triton.cdiv(bits, 32768 if routing else 16384)))
    block = 128 * warps // (outputs << gated)  # four words a thread
    fixed = (
        words.stride(0) if routing else 0,
        constants(layout),
        constants(activation),
        len(out) // len(x),
        outputs,
        block,
        _DEPTH,
    )
    grid = triton.cdiv(layout.outputs, outputs), len(out)
    _matvec[grid](x, words, out, extra, *(routing or (None, None)), *fixed, num_warps=warps, **chain(x.device))
