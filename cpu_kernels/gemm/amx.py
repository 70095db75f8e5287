"""The AMX loop: 32 rows by 32 columns of sums stay in four tiles over all of K.

The tile unit and the vector units work at the same time, but the CPU looks ahead by little more than one step of K. So
every step also does a small share of the vector work: it decodes part of the next panel, finishes a few of the 32 rows
before these, and prefetches part of the panels after the next.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from cpu_kernels.emit import CACHE_LINE, I8, I64, VOID, Emitter, Value, Vec
from cpu_kernels.gemm import bfloat16, channel_scaled, row_scaled
from cpu_kernels.gemm.call import TILE_BYTES, TILE_ROWS, Call
from cpu_kernels.gemm.prefetch import StreamPrefetcher
from cpu_kernels.layout import PANEL
from cpu_kernels.scratch import DECODED, DECODED_HALF, HEADER, SUMS_ROW

PASS_ROWS = 2 * TILE_ROWS
WEIGHT_ROW = 4 * PANEL  # bytes from one row of a weight tile to its next
STEP_BYTES = TILE_ROWS * WEIGHT_ROW  # of weights that one step of K multiplies
STEP_QUARTERS = range(4)  # vector work overlaps best with the multiplies if it is put between these

# Tiles 0 to 3 hold sums: the upper rows' two halves, then the lower rows'.
_ROW_TILES = (4, 5)
_WEIGHT_TILES = (6, 7)
_CONFIG = bytes([1] + [0] * 15 + [CACHE_LINE, 0] * 8 + [0] * 16 + [TILE_ROWS] * 8 + [0] * 8)


Decoder = row_scaled.Decoder | bfloat16.Decoder
Finisher = row_scaled.Finisher | bfloat16.Finisher | channel_scaled.Finisher


class Arithmetic(NamedTuple):
    """What differs between the uses of the loop."""

    instruction: str
    decoder: type[Decoder] | None  # or tiles load the packed weights
    finisher: type[Finisher]
    step_blocks: int  # in one step of K
    pass_rows: int = PASS_ROWS  # with 16, the two tiles of rows are two lines of the same rows


ROW_SCALED = Arithmetic("tdpbsud", row_scaled.Decoder, row_scaled.Finisher, step_blocks=2)
BFLOAT16 = Arithmetic("tdpbf16ps", bfloat16.Decoder, bfloat16.Finisher, step_blocks=1)
STORED_BFLOAT16 = BFLOAT16._replace(decoder=None)
CHANNEL_SCALED = Arithmetic("tdpbsud", None, channel_scaled.Finisher, step_blocks=2, pass_rows=TILE_ROWS)


class TileUnit:
    """The AMX instructions. All eight tiles are 16 rows of 64 bytes."""

    def __init__(self, e: Emitter) -> None:
        self.e = e

    def configure(self) -> None:
        config = self.e.variable(Vec(I8, 64)(list(_CONFIG)))
        self.e.invoke("llvm.x86.ldtilecfg", VOID, self.e.bitcast(config, I8.as_pointer()))

    def zero(self, tile: int) -> None:
        self.e.invoke("llvm.x86.tilezero", VOID, I8(tile))

    def load(self, tile: int, address: Value, offset: int, stride: int, once: bool = False) -> None:
        """`once` keeps the data from pushing the weights out of L1."""
        name = "llvm.x86.tileloaddt164" if once else "llvm.x86.tileloadd64"
        self.e.invoke(name, VOID, I8(tile), self.e.pointer(address, offset=offset), I64(stride))

    def store(self, tile: int, address: Value, offset: int, stride: int) -> None:
        self.e.invoke("llvm.x86.tilestored64", VOID, I8(tile), self.e.pointer(address, offset=offset), I64(stride))

    def multiply(self, instruction: str, sums: int, rows: int, weights: int) -> None:
        self.e.invoke(f"llvm.x86.{instruction}", VOID, I8(sums), I8(rows), I8(weights))


def configured_unit(call: Call) -> TileUnit:
    """Within a stage the tiles stay configured. Between jobs, another library may have used them on this thread."""
    e = call.e
    unit = TileUnit(e)
    with e.if_then(e.not_(e.is_set(e.read_record(HEADER, call.scratch).has_tiles))):
        unit.configure()
        e.write_field(HEADER, call.scratch, "has_tiles", I64(1))
    return unit


class Tiles:
    """The sums of one pass: up to 32 rows of a call, from `first_row` on."""

    def __init__(self, call: Call, unit: TileUnit, first_row: Value, pass_rows: int = PASS_ROWS) -> None:
        e = call.e
        self._e = e
        self._unit = unit
        if pass_rows == PASS_ROWS:
            self._starts = [call.row_address(e.add(first_row, I64(offset)), I64(0)) for offset in (0, TILE_ROWS)]
            self._step_bytes = TILE_BYTES
            self._has_lower = e.icmp_signed(">", e.sub(call.count, first_row), I64(TILE_ROWS))
        else:
            self._starts = [call.row_address(first_row, I64(line)) for line in range(2)]
            self._step_bytes = 2 * TILE_BYTES
            self._has_lower = e.is_set(I64(1))

    def _row_tiles(self) -> Iterator[int]:
        """Yields 0, and then 1 inside a branch that is taken if there are more than 16 rows."""
        yield 0
        with self._e.if_then(self._has_lower):
            yield 1

    def zero(self) -> None:
        for tile in range(4):
            self._unit.zero(tile)

    def multiply(self, instruction: str, line: Value, weights: Value, quarters: range = STEP_QUARTERS) -> None:
        """One step of K, or some quarters of it: add this line of the rows times 16 rows of a decoded panel."""
        e = self._e
        unit = self._unit
        for i, tiles in itertools.groupby(quarters, lambda tile: tile // 2):
            with e.if_then(self._has_lower) if i else contextlib.nullcontext():
                for tile in tiles:
                    j = tile % 2
                    if j == 0:
                        rows = e.index(self._starts[i], line, self._step_bytes)
                        unit.load(_ROW_TILES[i], rows, 0, CACHE_LINE, once=True)
                    if i == 0:
                        unit.load(_WEIGHT_TILES[j], weights, CACHE_LINE * j, WEIGHT_ROW)
                    unit.multiply(instruction, tile, _ROW_TILES[i], _WEIGHT_TILES[j])

    def load(self, source: Value) -> None:
        """What `store` wrote."""
        for i in self._row_tiles():
            for j in range(2):
                self._unit.load(2 * i + j, source, i * TILE_ROWS * SUMS_ROW + CACHE_LINE * j, SUMS_ROW)

    def store(self, target: Value) -> None:
        """As [32 rows, 32 columns]."""
        for i in self._row_tiles():
            for j in range(2):
                self._unit.store(2 * i + j, target, i * TILE_ROWS * SUMS_ROW + CACHE_LINE * j, SUMS_ROW)


class TallTiles:
    """As `Tiles`, for 33 to 48 rows in one pass. Six tiles of sums leave one for the rows and one for the weights."""

    ROW_TILES = 3
    _ROWS_TILE = 6
    _WEIGHTS_TILE = 7
    _ORDER = ((0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (0, 1))  # rows and columns: each product changes only one
    _QUARTERS = ((0,), (1,), (2, 3), (4, 5))  # indices of that order

    def __init__(self, call: Call, unit: TileUnit) -> None:
        self._e = call.e
        self._unit = unit
        self._starts = [call.row_address(I64(i * TILE_ROWS), I64(0)) for i in range(self.ROW_TILES)]

    def zero(self) -> None:
        for tile in range(2 * self.ROW_TILES):
            self._unit.zero(tile)

    def multiply(self, instruction: str, line: Value, weights: Value, quarters: range) -> None:
        unit = self._unit
        for quarter in quarters:
            for index in self._QUARTERS[quarter]:
                i, j = self._ORDER[index]
                loaded_rows, loaded_columns = self._ORDER[index - 1] if index else (None, None)
                if j != loaded_columns:
                    unit.load(self._WEIGHTS_TILE, weights, CACHE_LINE * j, WEIGHT_ROW)
                if i != loaded_rows:
                    unit.load(self._ROWS_TILE, self._e.index(self._starts[i], line, TILE_BYTES), 0, CACHE_LINE)
                unit.multiply(instruction, 2 * i + j, self._ROWS_TILE, self._WEIGHTS_TILE)

    def store(self, target: Value) -> None:
        for i in range(self.ROW_TILES):
            for j in range(2):
                self._unit.store(2 * i + j, target, i * TILE_ROWS * SUMS_ROW + CACHE_LINE * j, SUMS_ROW)


class _DecodeAhead:
    """Keeps two decoded panels in the worker's scratch: this call's, and the next, which `step` fills in."""

    def __init__(self, call: Call, decoder_type: type[Decoder], steps: Value) -> None:
        e = call.e
        blocks = call.matrix.blocks
        half_bytes = e.mul(e.add(blocks, I64(2)), I64(decoder_type.BLOCK_BYTES))  # with scales and padding
        buffers = e.add(call.scratch, I64(DECODED))
        half = e.and_(e.read(I64, call.scratch, DECODED_HALF), I64(1))
        other_half = e.xor(half, I64(1))
        e.write(other_half, call.scratch, DECODED_HALF)
        self.decoded = e.index(buffers, half, half_bytes)
        with e.if_then(e.icmp_signed("!=", e.read_record(HEADER, call.scratch).decoded_panel, call.panel)):
            prefetcher = StreamPrefetcher(call, 1, blocks)
            decoder = decoder_type(call.reader(call.panel), blocks, self.decoded)
            weights = e.add(self.decoded, I64(decoder.WEIGHTS))
            with e.loop(blocks) as block:
                prefetcher.step()
                decoder.decode(block, e.index(weights, block, decoder.BLOCK_BYTES))

        next_panel = e.add(call.panel, call.matrix.panel_bytes)
        call.leave_decoded(e.select(e.is_set(call.panels_left), next_panel, I64(0)))
        self._e = e
        self._steps = steps
        self._blocks = e.select(e.is_set(call.panels_left), blocks, I64(0))
        next_decoded = e.index(buffers, other_half, half_bytes)
        self._decoder = decoder_type(call.reader(next_panel), self._blocks, next_decoded)
        self._next_weights = e.add(next_decoded, I64(self._decoder.WEIGHTS))
        self._next_block = e.variable(I64(0))
        self._credit = e.variable(I64(0))

    def step(self) -> None:
        """Decode blocks / steps blocks, on average."""
        e = self._e
        e.advance(self._credit, self._blocks)
        with e.loop_while(lambda: e.icmp_signed(">=", e.load(self._credit), self._steps)):
            e.advance(self._credit, e.neg(self._steps))
            block = e.advance(self._next_block, I64(1))
            self._decoder.decode(block, e.index(self._next_weights, block, self._decoder.BLOCK_BYTES))


def emit_gemm(call: Call, arithmetic: Arithmetic) -> None:
    e = call.e
    unit = configured_unit(call)
    pass_steps = e.ceil_div(call.matrix.blocks, arithmetic.step_blocks)
    pass_rows = arithmetic.pass_rows
    steps = e.mul(e.ceil_div(call.count, pass_rows), pass_steps)

    decode_ahead = None
    decoded = call.panel
    weights = call.reader(call.panel).words
    if arithmetic.decoder:
        decode_ahead = _DecodeAhead(call, arithmetic.decoder, steps)
        decoded = decode_ahead.decoded
        weights = e.add(decoded, I64(arithmetic.decoder.WEIGHTS))
    prefetcher = StreamPrefetcher(call, 2 if decode_ahead else 1, steps)
    finisher = arithmetic.finisher(call, decoded)
    sums = e.buffer(PASS_ROWS * SUMS_ROW)
    next_row = e.variable(I64(0))  # to finish
    rows_a_step = e.ceil_div(I64(pass_rows), pass_steps)

    def finish_rows(end: Value) -> None:
        with e.loop_while(lambda: e.icmp_signed("<", e.load(next_row), end)):
            row = e.advance(next_row, I64(1))
            finisher.finish(row, e.index(sums, e.urem(row, I64(pass_rows)), SUMS_ROW))

    with e.loop(call.count, step=pass_rows) as first_row:
        tiles = Tiles(call, unit, first_row, pass_rows)
        tiles.zero()
        with e.loop(pass_steps) as line:
            step_weights = e.index(weights, line, STEP_BYTES)
            tiles.multiply(arithmetic.instruction, line, step_weights, STEP_QUARTERS[:2])
            finish_rows(e.least(e.add(e.load(next_row), rows_a_step), first_row))
            tiles.multiply(arithmetic.instruction, line, step_weights, STEP_QUARTERS[2:])
            prefetcher.step()
            if decode_ahead:
                decode_ahead.step()
        tiles.store(sums)
    finish_rows(call.count)
