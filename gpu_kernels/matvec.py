"""Quantized weights times one row, without tensor cores, whose 64 outputs a program would leave most of the GPU idle.

Masked out of its word, a code reads as a denormal float, 2^-149 times too small, so a weight costs one mask and one
multiply-add. Inputs are scaled up to meet it, and sums are kept 2^-85 times too small.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels import composite, decode, panels
from gpu_kernels.panels import PackedMatrix
from gpu_kernels.target import await_inputs, chain, target

_WORD_DEPTH = tl.constexpr(8)  # loads of words that a thread has in flight
_BLOCK_DEPTH = tl.constexpr(2)  # and whole blocks, in a composite format


@triton.jit
def _input(bits: tl.tensor, x: tl.tensor) -> tl.tensor:
    """As float32, the value of x's type in the low 16 bits."""
    return bits.to(tl.int16).to(x.dtype.element_ty, bitcast=True).to(tl.float32)


@triton.jit
def _word_products(
    packed: tl.tensor, zero: tl.tensor, x: tl.tensor, word: tl.tensor, inside: tl.tensor, FORM: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each word, the sum of its unscaled weights in one part of the block times their inputs."""
    PAIRS: tl.constexpr = 16 // FORM.bits
    input_pairs = x.to(tl.pointer_type(tl.int32)) + word // 4 * (4 * PAIRS) + word % 4
    sums = tl.zeros(packed.shape, tl.float32)
    input_sums = tl.zeros(word.shape, tl.float32)
    for pair in tl.static_range(PART * PAIRS // FORM.parts, (PART + 1) * PAIRS // FORM.parts):
        input_pair = tl.load(input_pairs + 4 * pair, mask=inside, other=0)
        for half in tl.static_range(2):
            value = _input(input_pair >> (16 * half), x)
            if FORM.integer:
                codes = (packed >> (16 * half)) & ((2**FORM.bits - 1) << decode.pair_shift(FORM, pair))
                sums += codes.to(tl.float32, bitcast=True) * (value * 2.0 ** (64 - decode.pair_shift(FORM, pair)))
                input_sums += value
            else:
                codes = decode.tiny_floats(packed, FORM, 16 * half + decode.pair_shift(FORM, pair))
                sums += codes * (value * 2.0 ** (43 - 2 ** (FORM.exponent_bits - 1)))
    if FORM.integer:
        sums -= input_sums * 2.0**-85 * zero
    return sums


@triton.jit
def _sum_by_words(
    x: tl.tensor, starts: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr, STEP: tl.constexpr, AWAIT: tl.constexpr
) -> tl.tensor:
    """Partial sums [STEP, outputs]. Each takes every STEP-th word."""
    FORM: tl.constexpr = LAYOUT.format
    PARTS: tl.constexpr = FORM.parts
    WORDS: tl.constexpr = LAYOUT.blocks * FORM.bits
    sums = tl.zeros((STEP, columns.shape[1]), tl.float32)
    for start in tl.static_range(0, WORDS, STEP * _WORD_DEPTH):
        loaded = ()  # all loads go out before the first is used
        for first in tl.static_range(start, min(start + STEP * _WORD_DEPTH, WORDS), STEP):
            word = first + tl.arange(0, STEP)[:, None]
            packed = tl.load(starts + LAYOUT.words_offset // 4 + columns + word * 32, mask=word < WORDS, other=0)
            group = tl.minimum(word, WORDS - 1) // (LAYOUT.group_blocks * FORM.bits) * FORM.parts
            scale_bits = ()
            for part in tl.static_range(PARTS):
                scale_bits += (panels.load_scale_bits(starts, columns, group + part, FORM, False),)  # type: ignore[assignment]
            zero = panels.load_zeros(starts, columns, group, FORM, False) if FORM.zeros else FORM.code_offset
            loaded += ((word, packed, scale_bits, zero),)  # type: ignore[assignment]
        if start == 0:
            await_inputs(AWAIT)
        for index in tl.static_range(len(loaded)):
            word, packed, scale_bits, zero = loaded[index]
            for part in tl.static_range(PARTS):
                products = _word_products(packed, zero, x, word, word < WORDS, FORM, part)
                sums += products * panels.to_scales(scale_bits[part], FORM)
    return sums


@triton.constexpr_function
def _input_of(form: Any, quad: int, byte: int) -> int:
    return form.quads[quad][byte]


@triton.jit
def _block_products(
    block_quads: tl.tuple, block_inputs: tl.tensor, inside: tl.tensor, FORM: tl.constexpr, PART: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For one part of each block: the sum of its codes times their inputs, and the sum of those inputs."""
    input_quartets = block_inputs.to(tl.pointer_type(tl.int64))
    sums = tl.zeros(block_quads[0].shape, tl.float32)
    input_sums = tl.zeros(inside.shape, tl.float32)
    for quad in tl.static_range(8):
        if _input_of(FORM, quad, 0) * FORM.parts // 32 == PART:
            for byte in tl.static_range(4):
                quartet = tl.load(input_quartets + _input_of(FORM, quad, byte) // 4, mask=inside, other=0)
                value = _input(quartet >> (_input_of(FORM, quad, byte) % 4 * 16), block_inputs)
                input_sums += value
                if byte < 3:
                    codes = block_quads[quad] & (255 << (8 * byte))
                    sums += codes.to(tl.float32, bitcast=True) * (value * 2.0 ** (64 - 8 * byte))
                else:  # the top byte would be an exponent
                    codes = block_quads[quad].to(tl.uint32, bitcast=True) >> 24
                    sums += codes.to(tl.float32, bitcast=True) * (value * 2.0**64)
    return sums, input_sums * 2.0**-85


@triton.jit
def _sum_by_blocks(
    x: tl.tensor, starts: tl.tensor, columns: tl.tensor, grid: tl.tensor, LAYOUT: tl.constexpr, STEP: tl.constexpr,
    NATIVE: tl.constexpr, AWAIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `_sum_by_words`, for composite formats. A thread takes whole blocks, so that it decodes their scales once."""
    FORM: tl.constexpr = LAYOUT.format
    PARTS: tl.constexpr = FORM.parts
    BLOCKS: tl.constexpr = LAYOUT.blocks
    sums = tl.zeros((STEP, columns.shape[1]), tl.float32)
    for start in tl.static_range(0, BLOCKS, STEP * _BLOCK_DEPTH):
        loaded = ()  # all loads go out before the first is used
        for first in tl.static_range(start, min(start + STEP * _BLOCK_DEPTH, BLOCKS), STEP):
            inside = first + tl.arange(0, STEP)[:, None] < BLOCKS
            block = tl.minimum(first + tl.arange(0, STEP)[:, None], BLOCKS - 1)
            header = composite.load_header(starts, columns, block, LAYOUT, False)
            strands = ()
            for strand in tl.static_range(4):
                strands += (composite.load_strand(starts, columns, block, strand, LAYOUT),)  # type: ignore[assignment]
            loaded += ((block, inside, header, strands),)  # type: ignore[assignment]
        if start == 0:
            await_inputs(AWAIT)
        for index in tl.static_range(len(loaded)):
            block, inside, header, strands = loaded[index]
            tag = composite.to_tag(header, strands[0][1], block, FORM)
            block_quads = ()
            for strand in tl.static_range(4):
                low, high = strands[strand]  # type: ignore[var-annotated]
                block_quads += composite.quads(low, high, tag, strand, grid, FORM, NATIVE)
            for part in tl.static_range(PARTS):
                products, input_sums = _block_products(block_quads, x + block * 32, inside, FORM, part)
                scale, minimum = composite.scale_and_minimum(header, tag, part, FORM)
                sums += products * scale - input_sums * minimum
    return sums


@triton.jit(do_not_specialize=["ids", "table"])
def _matvec(
    x: tl.tensor, words: tl.tensor, grid: tl.tensor, out: tl.tensor, updates: tl.tensor, ids: tl.tensor,
    table: tl.tensor, LAYOUT: tl.constexpr, SLOT_WORDS: tl.constexpr, PANEL_WORDS: tl.constexpr, SIDES: tl.constexpr,
    ACTIVATION: tl.constexpr, OWN_GATE: tl.constexpr, PICKS_A_ROW: tl.constexpr, OUTPUTS: tl.constexpr,
    STEP: tl.constexpr, NATIVE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    first_output = tl.program_id(0) * OUTPUTS
    pick = tl.program_id(1)
    AWAIT_LATE: tl.constexpr = CHAINED and ids is None  # a dense matrix is known before its input is
    if ids is not None:
        await_inputs(CHAINED)
        expert = tl.load(ids + pick)
        slot = tl.load(table + expert, mask=expert >= 0, other=-1).to(tl.int64)
        if slot < 0:
            return
        words += slot * SLOT_WORDS
    x += pick // PICKS_A_ROW * LAYOUT.inputs
    lanes = tl.arange(0, OUTPUTS * SIDES)[None, :]
    starts = words + (first_output // 32 * SIDES + lanes // OUTPUTS) * PANEL_WORDS
    columns = tl.multiple_of(first_output % 32, OUTPUTS) + lanes % OUTPUTS
    if LAYOUT.format.composite:
        sums = _sum_by_blocks(x, starts, columns, grid, LAYOUT, STEP, NATIVE, AWAIT_LATE)
    else:
        sums = _sum_by_words(x, starts, columns, LAYOUT, STEP, AWAIT_LATE)
    result = tl.sum(sums, 0, keep_dims=True) * 2.0**85
    result = panels.apply_factors_and_biases(result, starts, columns, LAYOUT).reshape(OUTPUTS * SIDES)

    outputs = first_output + tl.arange(0, OUTPUTS)
    inside = outputs < LAYOUT.outputs
    out += pick * LAYOUT.outputs + outputs
    if updates is not None:
        updates += 2 * pick * LAYOUT.outputs + outputs
    if SIDES == 2:
        gate, result = result.reshape(2, OUTPUTS).T.split()
        if updates is not None:
            gate += tl.load(updates, mask=inside).to(tl.float32)
            updates += LAYOUT.outputs
    elif ACTIVATION is not None and not OWN_GATE:
        gate = tl.load(out, mask=inside).to(tl.float32)
        tl.debug_barrier()  # several warps may hold a copy of a value that one of them overwrites
    if updates is not None:
        result += tl.load(updates, mask=inside).to(tl.float32)
    if OWN_GATE:
        gate = result
    if ACTIVATION is not None:
        result = panels.activate(gate, result, ACTIVATION)
    tl.store(out, result, mask=inside)


def supports(layout: Any) -> bool:
    return layout.format.quantized and layout.inputs % 32 == 0


def launch(
    matrix: PackedMatrix,
    x: Tensor,
    out: Tensor,
    ids: Tensor | None = None,
    table: Tensor | None = None,
    updates: Tensor | None = None,
) -> None:
    """As `gemm.launch`, for each row of a dense matrix, or with `ids` and a slot `table` for each pick by itself."""
    layout = matrix.layout
    device = x.device
    rows_a_token = 1 if ids is None else ids.shape[1]
    fills_gpu = layout.outputs * rows_a_token >= 32 * target(device).processors
    outputs = 16 if fills_gpu and matrix.sides == 1 else 8  # of each side, in a program
    lanes = outputs * matrix.sides
    warp_bits = 16384 if ids is None else 32768  # of weights
    warps = min(8, triton.next_power_of_2(triton.cdiv(layout.inputs * layout.format.bits * lanes, warp_bits)))
    _matvec[triton.cdiv(layout.outputs, outputs), len(out)](
        x,
        matrix.words,
        composite.grid_table(layout.format, device),
        out,
        updates,
        ids,
        table,
        PICKS_A_ROW=len(out) // len(x),
        OUTPUTS=outputs,
        STEP=128 * warps // lanes,  # a thread has four neighbouring outputs
        NATIVE=target(device).native,
        num_warps=warps,
        **matrix.constants(),
        **chain(device),
    )
