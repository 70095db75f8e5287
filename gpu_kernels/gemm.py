"""The tensor-core matmul on packed weights: dense, or grouped by expert.

The weights are the left operand. Tensor cores take that one from registers, where it is decoded, and its 64-row
minimum on Hopper then falls on the outputs and not on the few tokens of a decode step.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels import composite, decode, panels
from gpu_kernels.panels import PackedMatrix
from gpu_kernels.routing import Sorted, find_tile
from gpu_kernels.target import Target, await_inputs, chain, target

# The most rows for which each height of tile but the last is chosen. Few heights, since each one is compiled.
HEIGHT_LIMITS = {16: 10, 32: 24, 64: 96}
_PIPELINE_BYTES = 96 << 10  # more would leave room for only one program on a multiprocessor
_COMPOSITE_BITS = 12  # of shared memory for a weight, since a block's small fields each take whole words


class Rows(NamedTuple):
    """A matmul's input."""

    values: Tensor
    scales: Tensor | None = None  # of each row, if the values have 8 bits


class Grouping(NamedTuple):
    """Which expert multiplies each row of the output."""

    picks: Tensor | Sorted  # the ids themselves give each pick a tile of its own
    table: Tensor  # int32 [experts]: each expert's slot, or -1
    most_picks: int  # of the experts that have a slot
    held: int  # how many have one


class Tiles(NamedTuple):
    """A program's share of the work, and its launch settings."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


@triton.jit
def _load_words(first_words: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tensor:
    """[outputs, any, 4]: each of these words [outputs, any, 1], and the next three of its output."""
    if AT_ONCE:
        return tl.load(first_words + tl.arange(0, 4)[None, None, :] * 32)
    else:
        return panels.in_one_thread([tl.load(first_words + index * 32) for index in (0, 1, 2, 3)])


@triton.jit
def _simple_operand(
    packed: tl.tensor, starts: tl.tensor, columns: tl.tensor, first_input: tl.tensor, TYPE: tl.constexpr,
    LAYOUT: tl.constexpr, SCALED: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights [outputs, inputs] from their words, for a format that is not composite."""
    FORM: tl.constexpr = LAYOUT.format
    if not FORM.quantized:
        weights = decode.floats(packed, FORM).to(TYPE)
    elif TYPE.primitive_bitwidth == 8:
        weights = decode.octets(packed, TYPE, FORM)
    else:
        first_inputs = first_input + tl.arange(0, packed.shape[1])[None, :] * (128 // FORM.bits)
        groups = first_inputs // (32 * LAYOUT.group_blocks) * FORM.parts
        scales = None
        later_scales = None
        offsets = None
        if SCALED:
            scales = panels.to_scales(panels.load_scale_bits(starts, columns, groups, FORM, True), FORM)
            scales = tl.broadcast_to((scales * decode.unit(FORM, TYPE)).to(TYPE)[:, :, None], packed.shape)
            later_scales = scales
            if FORM.parts == 2:
                later_scales = panels.to_scales(panels.load_scale_bits(starts, columns, groups + 1, FORM, True), FORM)
                later_scales = tl.broadcast_to(later_scales.to(TYPE)[:, :, None], packed.shape)
        if FORM.zeros:
            offsets = (FORM.code_offset - panels.load_zeros(starts, columns, groups, FORM, True)).to(tl.float32)
            offsets = tl.broadcast_to(offsets.to(TYPE)[:, :, None], packed.shape)
        weights = decode.codes(packed, scales, later_scales, offsets, TYPE, FORM, NATIVE)
    return weights


@triton.jit
def _dot(weights: tl.tensor, values: tl.tensor, sums: tl.tensor, WGMMA: tl.constexpr) -> tl.tensor:
    sums = tl.dot(weights, values, sums, out_dtype=sums.dtype)
    if WGMMA:
        # Hopper multiplies in the background, and Triton 3.6 lets the next round overwrite the registers that hold the
        # weights meanwhile. Touching the sums makes it wait.
        CONSTRAINTS: tl.constexpr = "=f,f" if sums.dtype == tl.float32 else "=r,r"
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", CONSTRAINTS, [sums], sums.dtype, True, 1)
    return sums


@triton.jit
def _products(
    x: tl.tensor, rows: tl.tensor, starts: tl.tensor, columns: tl.tensor, is_gate: tl.tensor, grid: tl.tensor,
    LAYOUT: tl.constexpr, SIDES: tl.constexpr, BLOCK_K: tl.constexpr, NATIVE: tl.constexpr, WGMMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Scaled sums [outputs, rows] in float32. Rows of -1 are padding. 8-bit rows still need their own scales."""
    FORM: tl.constexpr = LAYOUT.format
    K: tl.constexpr = LAYOUT.inputs
    TYPE: tl.constexpr = x.dtype.element_ty
    OUTPUTS: tl.constexpr = starts.shape[0]
    ROWS: tl.constexpr = rows.shape[0]
    EIGHT_BITS: tl.constexpr = TYPE.primitive_bitwidth == 8
    TWO_ORDERS: tl.constexpr = FORM.ordered and SIDES == 2  # a row of x then comes in gate's order, and in up's
    # Scales go on the weights, or on each round's sums where those are fewer, or at the end if there is one group.
    SCALE_AT_END: tl.constexpr = FORM.quantized and not FORM.composite and LAYOUT.groups == 1
    GROUPED: tl.constexpr = FORM.quantized and not SCALE_AT_END
    ONE_SCALE_A_ROUND: tl.constexpr = GROUPED and not FORM.composite and FORM.group % BLOCK_K == 0
    SCALE_SUMS: tl.constexpr = ONE_SCALE_A_ROUND and (2 * ROWS <= BLOCK_K or EIGHT_BITS)
    SCALE_WEIGHTS: tl.constexpr = GROUPED and not SCALE_SUMS

    if not FORM.composite:
        words = (starts + LAYOUT.words_offset // 4 + columns)[:, None, None]
        words += tl.arange(0, BLOCK_K * FORM.bits // 128)[None, :, None] * 128
    lanes = tl.arange(0, BLOCK_K)[:, None]
    x += rows.to(tl.int64)[None, :] * (2 * K if TWO_ORDERS else K) + lanes
    sums = tl.zeros((OUTPUTS, ROWS), tl.int32 if tl.int8 == TYPE and not SCALE_SUMS else tl.float32)
    sums_unit = tl.full((OUTPUTS,), 1.0, tl.float32)
    if SCALE_SUMS:  # loaded one round early, since Triton pipelines only the loads that feed a dot
        next_scale_bits = panels.load_scale_bits(starts, columns, 0, FORM, False)
    for k in range(0, K, BLOCK_K):
        if FORM.composite:
            weights = composite.operand(starts, columns, k // 32, grid, TYPE, LAYOUT, BLOCK_K // 32, NATIVE, WGMMA)
        else:
            packed = _load_words(words + k * FORM.bits, WGMMA or not FORM.quantized)
            if SCALE_SUMS:
                scale_bits = next_scale_bits
                next_group = tl.minimum(k + BLOCK_K, K - 1) // FORM.group
                next_scale_bits = panels.load_scale_bits(starts, columns, next_group, FORM, False)
            weights = _simple_operand(packed, starts[:, None], columns[:, None], k, TYPE, LAYOUT, SCALE_WEIGHTS, NATIVE)
        inside = rows[None, :] >= 0
        if K % BLOCK_K != 0:
            inside &= k + lanes < K
        values = tl.load(x + k, mask=inside, other=0.0)
        if TWO_ORDERS:
            up_values = tl.load(x + K + k, mask=inside, other=0.0)
            products = tl.where(is_gate[:, None], tl.dot(weights, values), tl.dot(weights, up_values))
            if SCALE_SUMS:
                products *= panels.to_scales(scale_bits, FORM)[:, None]
            sums += products
        elif SCALE_SUMS and tl.float8e4nv == TYPE:  # the sums are kept in units of the last scale
            scales = panels.to_scales(scale_bits, FORM)
            scales = tl.where(tl.abs(scales) < 1e-20, 1e-20, scales)
            sums = _dot(weights, values, sums * (sums_unit / scales)[:, None], WGMMA)
            sums_unit = scales
        elif SCALE_SUMS:
            sums += tl.dot(weights, values).to(tl.float32) * panels.to_scales(scale_bits, FORM)[:, None]
        else:
            sums = _dot(weights, values, sums, WGMMA)

    result = sums.to(tl.float32) * sums_unit[:, None]
    if SCALE_AT_END:
        result *= panels.to_scales(panels.load_scale_bits(starts, columns, 0, FORM, False), FORM)[:, None]
    if not SCALE_WEIGHTS and decode.unit(FORM, TYPE) != 1:
        result *= decode.unit(FORM, TYPE)
    return result


@triton.jit(do_not_specialize=["order", "table", "tokens", "experts"])
def _matmul(
    x: tl.tensor, x_scales: tl.tensor, words: tl.tensor, grid: tl.tensor, out: tl.tensor, updates: tl.tensor,
    order: tl.tensor, counts: tl.tensor, table: tl.tensor, tokens: tl.tensor, experts: tl.tensor, LAYOUT: tl.constexpr,
    SLOT_WORDS: tl.constexpr, PANEL_WORDS: tl.constexpr, SIDES: tl.constexpr, ACTIVATION: tl.constexpr,
    OWN_GATE: tl.constexpr, PICKS_A_ROW: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, NATIVE: tl.constexpr, WGMMA: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Dense without a `table`. With one, `order` and `counts` are `Sorted`, or `order` is the ids alone."""
    await_inputs(CHAINED)
    PANELS: tl.constexpr = LAYOUT.panels * SIDES
    OUTPUT_TILES: tl.constexpr = (PANELS * 32 + BLOCK_N - 1) // BLOCK_N
    row_tile = tl.program_id(0) // OUTPUT_TILES
    output_tile = tl.program_id(0) % OUTPUT_TILES
    if table is None:
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        rows = tl.where(rows < tokens, rows, -1)
    else:
        if counts is None:
            expert = tl.load(order + row_tile)
            slot = tl.load(table + expert, mask=expert >= 0, other=-1)
            rows = tl.where(tl.arange(0, ROWS) == 0, row_tile, -1)
        else:
            slot, rows = find_tile(row_tile, order, counts, table, experts, EXPERTS, ROWS)
        if slot < 0:
            return
        words += slot.to(tl.int64) * SLOT_WORDS
    present = rows[None, :] >= 0
    input_rows = tl.where(rows >= 0, rows // PICKS_A_ROW, -1)

    lanes = output_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    panel = lanes // 32
    if PANELS * 32 % BLOCK_N != 0:  # lanes past the end read the first panels again, and store nothing
        panel %= PANELS
    columns = lanes % 32
    starts = words + panel * PANEL_WORDS
    result = _products(x, input_rows, starts, columns, panel % 2 == 0, grid, LAYOUT, SIDES, BLOCK_K, NATIVE, WGMMA)
    if x_scales is not None:
        row_scales = tl.load(x_scales + input_rows, mask=rows >= 0)
        result *= row_scales[None, :] * decode.octet_unit(LAYOUT.format, x.dtype.element_ty)
    result = panels.apply_factors_and_biases(result, starts[:, None], columns[:, None], LAYOUT)
    if updates is not None:
        side_outputs = (panel // SIDES * 32 + columns)[:, None]
        updates += (2 * rows.to(tl.int64)[None, :] + panel[:, None] % SIDES) * LAYOUT.outputs + side_outputs
        result += tl.load(updates, mask=present & (side_outputs < LAYOUT.outputs), other=0.0).to(tl.float32)

    outputs = (output_tile * (BLOCK_N // SIDES) + tl.arange(0, BLOCK_N // SIDES))[:, None]
    out += rows.to(tl.int64)[None, :] * LAYOUT.outputs + outputs
    inside = present & (outputs < LAYOUT.outputs)
    if SIDES == 2:
        gate, up = result.reshape(BLOCK_N // 64, 2, 32, ROWS).permute(0, 2, 3, 1).split()
        result = panels.activate(gate, up, ACTIVATION).reshape(BLOCK_N // 2, ROWS)
    elif OWN_GATE:
        result = panels.activate(result, result, ACTIVATION)
    elif ACTIVATION is not None:
        result = panels.activate(tl.load(out, mask=inside).to(tl.float32), result, ACTIVATION)
        tl.debug_barrier()  # the thread that overwrites a gate may not be the one that read it
    tl.store(out, result, mask=inside)


def choose_tiles(layout: Any, rows: float, gpu: Target, value_bytes: int = 2) -> Tiles:
    """For `rows` rows an expert on average."""
    form = layout.format
    height = next((height for height, limit in HEIGHT_LIMITS.items() if rows <= limit), 128)
    if height <= 32:
        narrow = form.composite or (height == 16 and form.bits != 4) or (form.quantized and not gpu.wgmma)
        tiles = Tiles(height, outputs=64 if narrow else 128, inputs=128, warps=4, stages=3)
    elif value_bytes == 1:
        narrow = form.group and form.activations == "int8"  # scaling integer sums takes a second set of registers
        tiles = Tiles(height, outputs=64 if narrow else 128, inputs=128, warps=4, stages=3)
    elif form.quantized and not gpu.wgmma:  # small, so that one program multiplies while another decodes
        tiles = Tiles(height, outputs=128, inputs=32, warps=4, stages=3)
    elif form.composite:
        tiles = Tiles(height, outputs=64, inputs=64, warps=4, stages=3)
    else:
        stages = 4 if form.quantized else 3
        tiles = Tiles(height, outputs=128, inputs=64, warps=4 if height == 64 else 8, stages=stages)

    orders = 2 if form.ordered else 1
    weight_bits = _COMPOSITE_BITS if form.composite else form.bits
    input_bytes = tiles.stages * (value_bytes * orders * tiles.rows + tiles.outputs * weight_bits // 8)
    inputs = tiles.inputs
    most_bytes = min(gpu.shared_bytes, _PIPELINE_BYTES)
    while inputs > 32 and (layout.blocks * 32 % inputs or inputs * input_bytes > most_bytes):
        inputs //= 2
    return tiles._replace(inputs=inputs)


def launch(
    matrix: PackedMatrix,
    x: Rows,
    out: Tensor,
    mean_rows: float,
    grouping: Grouping | None = None,
    updates: Tensor | None = None,
) -> None:
    """out = x @ matrix.T, and then its activation. With a `grouping`, row p of out is pick p's.

    mean_rows  of an expert, which chooses the tiles
    updates    [rows, 2 * outputs]: LoRA's terms for gate and for up. With one side, a view that starts at its terms
    """
    layout = matrix.layout
    device = out.device
    tiles = choose_tiles(layout, mean_rows, target(device), x.values.itemsize)
    order = counts = table = None
    if grouping is None:
        row_tiles = triton.cdiv(len(out), tiles.rows)
    elif isinstance(grouping.picks, Sorted):
        order = grouping.picks.order
        counts = grouping.picks.counts
        table = grouping.table
        row_tiles = min(grouping.most_picks, grouping.most_picks // tiles.rows + grouping.held)
    else:
        order = grouping.picks
        table = grouping.table
        row_tiles = len(out)
    experts = 0 if table is None else len(table)
    output_tiles = triton.cdiv(layout.panels * 32 * matrix.sides, tiles.outputs)
    _matmul[(row_tiles * output_tiles,)](
        x.values,
        x.scales,
        matrix.words,
        composite.grid_table(layout.format, device),
        out,
        updates,
        order,
        counts,
        table,
        tokens=len(out),
        experts=experts,
        PICKS_A_ROW=len(out) // len(x.values),
        EXPERTS=triton.next_power_of_2(experts),
        ROWS=tiles.rows,
        BLOCK_N=tiles.outputs,
        BLOCK_K=tiles.inputs,
        NATIVE=target(device).native,
        WGMMA=target(device).wgmma,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **matrix.constants(),
        **chain(device),
    )
