"""What dense layers and experts share: a matrix's microkernels, encoded input rows, and a worker's scratch space."""

import functools
from typing import Any

import numpy as np

from cpu_kernels import dot, tiles
from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import call3, call6, filled, floats, int32s, int64s, prefetch, record
from cpu_kernels.isa import Isa
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.layout import BLOCK, PANEL, Layout
from cpu_kernels.tiles import TILE_BYTES, TILE_ROWS

MAX_INPUTS = 65536  # 32 rows of this width fit a worker's scratch
MAX_ROWS = 320  # in one unit of work
MIN_TILED_ROWS = 12  # below this, scaling integer weights for AMX costs more than it saves
TASK_BYTES = 24 << 10  # of weights: small enough to balance, large enough to hide the cost of a claim

# A worker's scratch: which unit it has gathered, two panels of results, row addresses, gathered rows.
RESULTS = 128
SECOND_RESULTS = RESULTS + MAX_ROWS * PANEL * 4
ROW_TABLE = SECOND_RESULTS + MAX_ROWS * PANEL * 4
GATHERED = ROW_TABLE + MAX_ROWS * 8

MATRIX, matrix_at = record(
    "outputs inputs panels blocks group_blocks panel_bytes encode dot tiles block_bytes unit_rows tiled_rows"
)
# `source` is float32 [rows, inputs]. `encoded` and `halves` receive each row for the vector and tile kernels, or are 0.
INPUT, input_at = record("matrix source encoded halves")


@functools.cache
def describe(layout: Layout, isa: Isa) -> np.ndarray:
    """The MATRIX record of a layout. Compiles its microkernels."""
    if layout.inputs > MAX_INPUTS:
        raise ValueError(f"a matrix may have at most {MAX_INPUTS} inputs, not {layout.inputs}")
    form = layout.format
    encode, vector = dot.microkernels(form.element, form.scale, isa)
    tiled = isa.tiles and tiles.supports(form)
    cache_bytes = (1280 if tiled else 512) << 10  # a unit's rows stay in L2 while panels pass by
    row_bytes = layout.blocks * (2 * BLOCK if tiled else dot.BLOCK_BYTES[dot.encoding(form, isa)])
    return filled(
        MATRIX,
        **{name: getattr(layout, name) for name in ("outputs", "inputs", "panels", "blocks", "group_blocks")},
        panel_bytes=layout.panel_bytes,
        encode=encode.address,
        dot=vector.address,
        tiles=tiles.microkernel(form.element, form.scale, isa).address if tiled else 0,
        block_bytes=dot.BLOCK_BYTES[dot.encoding(form, isa)],
        unit_rows=min(MAX_ROWS, max(32, cache_bytes // row_bytes // 32 * 32)),
        tiled_rows=(MIN_TILED_ROWS if form.quantized else 3) if tiled else 1 << 62,
    )


@Kernel
def encode_row(arguments: int, row: int, scratch: int) -> int:
    """A stage over INPUT, with one task a row."""
    rows = input_at(arguments)
    matrix = matrix_at(rows.matrix)
    source, width = rows.source + 4 * row * matrix.inputs, matrix.blocks * BLOCK
    if matrix.inputs < width:
        for i in range(width):
            floats(scratch + GATHERED)[i] = floats(source)[i] if i < matrix.inputs else 0
        source = scratch + GATHERED
    if rows.encoded:
        call3(matrix.encode, source, rows.encoded + row * matrix.blocks * matrix.block_bytes, matrix.blocks)
    if rows.halves:
        for i in range(0, width, 16):
            v.store_bf16(rows.halves + 2 * (row * width + i), v.load(source + 4 * i))
    return 0


@helper
def tile_address(tiles: int, blocks: int, row: int, block: int) -> int:
    """Where 32 values of a row lie in the operand of the tile kernel."""
    return tiles + (row // TILE_ROWS * blocks + block) * TILE_BYTES + row % TILE_ROWS * 64


@helper
def gather(rows: Any, picks: int, count: int, tiled: bool, unit: int, scratch: int) -> int:
    """The operand for rows picks[:count] of an INPUT. A worker that stays on one `unit` builds it once."""
    matrix = matrix_at(rows.matrix)
    blocks = matrix.blocks
    if int64s(scratch)[0] != unit + 1:
        int64s(scratch)[0] = unit + 1
        for row in range(count):
            pick = int32s(picks)[row]
            if tiled:
                later = int32s(picks)[min(row + 1, count - 1)]
                for block in range(blocks):
                    prefetch(rows.halves + 64 * (later * blocks + block))
                    target = tile_address(scratch + GATHERED, blocks, row, block)
                    v.copy_line(target, rows.halves + 64 * (pick * blocks + block))
            else:
                int64s(scratch + ROW_TABLE)[row] = rows.encoded + pick * blocks * matrix.block_bytes
    return scratch + (GATHERED if tiled else ROW_TABLE)


@helper
def multiply(matrix: Any, panel: int, operand: int, count: int, tiled: bool, out: int) -> None:
    call6(matrix.tiles if tiled else matrix.dot, panel, operand, count, out, matrix.blocks, matrix.group_blocks)
