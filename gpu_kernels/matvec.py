"""Integer weights times one row, without tensor cores, whose 64 outputs a program would leave most of the GPU idle.

Masked out of its word, a code reads as a denormal float, so a weight costs one mask and one multiply-add.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain, target

_DEPTH = 8  # requests that a thread has in flight


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * up / (1 + tl.exp(-gate))


@triton.jit
def _products(packed: tl.tensor, x: tl.tensor, word: tl.tensor, inside: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """For each word, the sum of its codes times their inputs, less the codes' offset, times 2^-85."""
    PAIRS: tl.constexpr = 16 // BITS
    pairs = x.to(tl.pointer_type(tl.int32)) + word // 4 * (4 * PAIRS) + word % 4
    sums, inputs = tl.zeros(packed.shape, tl.float32), tl.zeros(word.shape, tl.float32)
    for i in tl.static_range(PAIRS):
        both = tl.load(pairs + 4 * i, mask=inside, other=0)
        for half in tl.static_range(2):
            value = (both >> (16 * half)).to(tl.int16).to(x.dtype.element_ty, bitcast=True).to(tl.float32)
            codes = ((packed >> (16 * half)) & ((2**BITS - 1) << (BITS * i))).to(tl.float32, bitcast=True)
            sums, inputs = sums + codes * (value * 2.0 ** (64 - BITS * i)), inputs + value
    return sums - inputs * 2.0 ** (BITS - 1 - 85)


@triton.jit
def _matvec(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, out: tl.tensor, bias: tl.tensor, ids: tl.tensor,
    table: tl.tensor, SLOT_BYTES: tl.constexpr, PANEL_BYTES: tl.constexpr, SCALE_BYTES: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, PICKS_A_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    SCALE_SIZE: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth // 8
    WORDS: tl.constexpr = K * BITS // 32
    first, pick = tl.program_id(0) * OUTPUTS, tl.program_id(1)
    if ids is not None:
        await_inputs(CHAINED)
        expert = tl.load(ids + pick)
        slot = tl.load(table + expert, mask=expert >= 0, other=-1).to(tl.int64)
        if slot < 0:
            return
        words, scales = words + slot * (SLOT_BYTES // 4), scales + slot * (SLOT_BYTES // SCALE_SIZE)
    lanes = tl.arange(0, OUTPUTS * (1 + GATED))[None, :]
    panel = first // 32 * (1 + GATED) + lanes // OUTPUTS
    column = tl.multiple_of(first % 32, OUTPUTS) + lanes % OUTPUTS
    words += SCALE_BYTES // 4 + panel * (PANEL_BYTES // 4) + column
    scales += panel * (PANEL_BYTES // SCALE_SIZE) + column
    sums = tl.zeros((BLOCK, OUTPUTS * (1 + GATED)), tl.float32)
    for start in tl.static_range(0, WORDS, BLOCK * DEPTH):
        loaded = ()  # all requests go out before the first is used
        for step in tl.static_range(start, min(start + BLOCK * DEPTH, WORDS), BLOCK):
            word = step + tl.arange(0, BLOCK)[:, None]
            packed = tl.load(words + word * 32, mask=word < WORDS, other=0)
            scale = tl.load(scales + word // (GROUP * BITS // 32) * 32, mask=word < WORDS, other=0.0)
            loaded += ((word, packed, scale),)  # type: ignore[assignment]
        if ids is None and start == 0:
            await_inputs(CHAINED)
        for index in tl.static_range(len(loaded)):
            word, packed, scale = loaded[index]
            sums += _products(packed, x + pick // PICKS_A_ROW * K, word, word < WORDS, BITS) * scale.to(tl.float32)

    result, places = tl.sum(sums, 0) * 2.0**85, first + tl.arange(0, OUTPUTS)
    if GATED:
        gate, up = result.reshape(2, OUTPUTS).T.split()
        result = swiglu(gate, up)
    if bias is not None:
        result += tl.load(bias + places, mask=places < N).to(tl.float32)
    tl.store(out + pick * N + places, result, mask=places < N)


def supports(layout: Any) -> bool:
    return layout.format.quantized and layout.inputs % 32 == 0


def launch(
    layout: Any,
    weights: Tensor,
    x: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    routing: tuple[Tensor, Tensor] | None = None,
    gated: bool = False,
) -> None:
    """As `matmul.linear` for one row. With `routing`, the ids and the slot table, as one half of `matmul.experts`."""
    form = layout.format
    outputs = 16 if layout.outputs * len(out) >= 32 * target(x.device).processors and not gated else 8
    warps = min(
        8,
        triton.next_power_of_2(
            triton.cdiv(layout.inputs * form.bits * (outputs << gated), 32768 if routing else 16384)
        ),
    )
    block = 128 * warps // (outputs << gated)  # four words a thread
    tensors = (
        x,
        weights.view(torch.int32),
        weights.view(getattr(torch, form.scale)),
        out,
        bias,
        *(routing or (None, None)),
    )
    sizes = weights.stride(0) if routing else 0, layout.panel_bytes, layout.scale_bytes, layout.outputs, layout.inputs
    constants = form.bits, form.group or layout.inputs, gated, len(out) // len(x), outputs, block, _DEPTH
    grid = triton.cdiv(layout.outputs, outputs), len(out)
    _matvec[grid](*tensors, *sizes, *constants, num_warps=warps, **chain(x.device))
