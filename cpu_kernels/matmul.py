"""What dense layers and experts share: a matrix's microkernels, encoded input rows, and a worker's scratch space."""

import functools
from typing import Any

import numpy as np

from cpu_kernels import dot, integer_tiles, tiles
from cpu_kernels import vectors as v
from cpu_kernels.integer_tiles import SPAN
from cpu_kernels.intrinsics import call3, call6, filled, floats, int32s, int64s, prefetch, record
from cpu_kernels.isa import Isa
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.layout import BLOCK, PANEL, Layout
from cpu_kernels.tiles import TILE_BYTES, TILE_ROWS

MAX_INPUTS = 65536  # 32 rows of this width fit a worker's scratch
MAX_ORDERED_INPUTS = 32768  # and twice as many of this
MAX_ROWS = 320  # in one unit of work
TASK_BYTES = 24 << 10  # of weights: small enough to balance, large enough to hide the cost of a claim

# A worker's scratch: which unit it has gathered, two panels of results, row addresses, gathered rows.
RESULTS = 128
SECOND_RESULTS = RESULTS + MAX_ROWS * PANEL * 4
ROW_TABLE = SECOND_RESULTS + MAX_ROWS * PANEL * 4
GATHERED = ROW_TABLE + MAX_ROWS * 8

MATRIX, matrix_at = record(
    "outputs inputs panels blocks group_blocks panel_bytes encode dot tiles block_bytes unit_rows tiled_rows "
    "encode_spans lines factors biases"
)
# `source` is float32 [rows, inputs], taken in `order` unless that is 0. `encoded` and `tiled` receive each row for the
# vector and tile kernels, or are 0.
INPUT, input_at = record("matrix source order encoded tiled")


@functools.cache
def describe(layout: Layout, isa: Isa, spiky: bool = False) -> np.ndarray:
    """The MATRIX record of a layout. Compiles its microkernels.

    `spiky` inputs, such as the products of gate and up, lose too much when 128 of them share an 8-bit scale.
    """
    if layout.inputs > MAX_INPUTS:
        raise ValueError(f"a matrix may have at most {MAX_INPUTS} inputs, not {layout.inputs}")
    form = layout.format
    encode, vector = dot.microkernels(form.essence(), isa)
    tiled, tile_fields = isa.tiles and tiles.supports(form), {"tiled_rows": 1 << 62, "lines": layout.blocks}
    if tiled and integer_tiles.supports(form) and not spiky:
        spans, kernel = integer_tiles.microkernels(form.essence(), isa)
        tile_fields = {"tiles": kernel.address, "tiled_rows": 5, "encode_spans": spans.address}
        tile_fields["lines"] = integer_tiles.row_lines(layout.inputs)
    elif tiled:  # with few rows, scaling integer weights costs more than the tiles save
        kernel = tiles.microkernel(form.essence(), isa)
        tile_fields |= {"tiles": kernel.address, "tiled_rows": {"fp8": 5, "bfloat16": 3}.get(form.element, 11)}
    cache_bytes = (1280 if tiled else 512) << 10 >> form.ordered  # a unit's rows stay in L2 while panels pass by
    row_bytes = 64 * tile_fields["lines"] if tiled else layout.blocks * dot.block_bytes(form, isa)
    return filled(
        MATRIX,
        **{name: getattr(layout, name) for name in ("outputs", "inputs", "panels", "blocks", "group_blocks")},
        panel_bytes=layout.panel_bytes,
        factors=layout.factors_offset * form.factored,
        biases=layout.biases_offset * layout.biased,
        encode=encode.address,
        dot=vector.address,
        block_bytes=dot.block_bytes(form, isa),
        unit_rows=min(MAX_ROWS, max(32, cache_bytes // row_bytes // 32 * 32)),
        **tile_fields,
    )


@helper
def _reorder(source: int, order: int, target: int, count: int, ahead: int) -> None:
    """So that the RAM does not idle, it fetches 16 bytes from `ahead` on for each value."""
    for first in range(0, count, BLOCK):
        for line in range(8 if ahead else 0):
            prefetch(ahead + 16 * first + 64 * line)
        for i in range(first, min(first + BLOCK, count)):
            floats(target)[i] = floats(source)[int32s(order)[i]]


@Kernel
def encode_row(arguments: int, row: int, scratch: int) -> int:
    """A stage over INPUT, with one task a row."""
    rows = input_at(arguments)
    matrix = matrix_at(rows.matrix)
    source, width = rows.source + 4 * row * matrix.inputs, matrix.blocks * BLOCK
    if matrix.encode_spans:
        width = (width + SPAN - 1) // SPAN * SPAN
    if rows.order:
        _reorder(source, rows.order, scratch + GATHERED, matrix.inputs, 0)
        source = scratch + GATHERED
    if matrix.inputs < width:
        for i in range(width):
            floats(scratch + GATHERED)[i] = floats(source)[i] if i < matrix.inputs else 0
        source = scratch + GATHERED
    if rows.encoded:
        call3(matrix.encode, source, rows.encoded + row * matrix.blocks * matrix.block_bytes, matrix.blocks)
    if rows.tiled and matrix.encode_spans:
        call3(matrix.encode_spans, source, rows.tiled + 64 * row * matrix.lines, matrix.blocks)
    elif rows.tiled:
        for i in range(0, width, 16):
            v.store_bf16(rows.tiled + 2 * (row * width + i), v.load(source + 4 * i))
    return 0


@helper
def tile_address(tiles: int, lines: int, row: int, line: int) -> int:
    """Where 64 bytes of a row lie in the operand of a tile kernel."""
    return tiles + (row // TILE_ROWS * lines + line) * TILE_BYTES + row % TILE_ROWS * 64


@helper
def gather(rows: Any, picks: int, count: int, tiled: bool, unit: int, scratch: int) -> int:
    """The operand for rows picks[:count] of an INPUT. A worker that stays on one `unit` builds it once."""
    matrix = matrix_at(rows.matrix)
    lines = matrix.lines
    if int64s(scratch)[0] != unit + 1:
        int64s(scratch)[0] = unit + 1
        for row in range(count):
            pick = int32s(picks)[row]
            if tiled:
                later = int32s(picks)[min(row + 1, count - 1)]
                for line in range(lines):
                    prefetch(rows.tiled + 64 * (later * lines + line))
                    target = tile_address(scratch + GATHERED, lines, row, line)
                    v.copy_line(target, rows.tiled + 64 * (pick * lines + line))
            else:
                int64s(scratch + ROW_TABLE)[row] = rows.encoded + pick * matrix.blocks * matrix.block_bytes
    return scratch + (GATHERED if tiled else ROW_TABLE)


@helper
def gather_ordered(
    rows: Any, orders: int, panels: int, picks: int, count: int, tiled: bool, unit: int, scratch: int
) -> tuple[int, int]:
    """As `gather`, for two matrices that each have their own order of whole blocks. It encodes the rows itself."""
    matrix, line = matrix_at(rows.matrix), scratch + GATHERED
    row_bytes = matrix.blocks * (2 * BLOCK if tiled else matrix.block_bytes)
    start, size = line + 4 * matrix.inputs, (count + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS * (row_bytes + 8)
    for side in range(2 if int64s(scratch)[0] != unit + 1 else 0):
        operand, order = start + side * size, orders + 4 * side * matrix.inputs
        ahead = panels + side * matrix.panel_bytes
        for row in range(count):
            _reorder(
                rows.source + 4 * int32s(picks)[row] * matrix.inputs, order, line, matrix.inputs, ahead * (row == 0)
            )
            if tiled:
                for i in range(0, matrix.inputs, 16):
                    target = tile_address(operand, matrix.blocks, row, i // BLOCK) + 2 * (i % BLOCK)
                    v.store_bf16(target, v.load(line + 4 * i))
            else:
                int64s(operand)[row] = operand + 8 * count + row * row_bytes
                call3(matrix.encode, line, int64s(operand)[row], matrix.blocks)
    int64s(scratch)[0] = unit + 1
    return start, start + size


@helper
def multiply(matrix: Any, panel: int, operand: int, count: int, tiled: bool, out: int) -> None:
    call6(matrix.tiles if tiled else matrix.dot, panel, operand, count, out, matrix.blocks, matrix.group_blocks)
    for half in range(2 * count if matrix.factors or matrix.biases else 0):
        sums, own = v.load(out + 64 * half), panel + half % 2 * 64
        if matrix.factors:
            sums = sums * v.load(own + matrix.factors)
        if matrix.biases:
            sums = sums + v.load(own + matrix.biases)
        v.store(out + 64 * half, sums)
