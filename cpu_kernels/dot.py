"""Generates the vector microkernel of each format and instruction set: one panel times a few rows.

Rows are encoded first, block by block, in the form that the multiply instruction wants:

    int8      for weights with byte codes, on x86: see `dot_int8`
    bfloat16  for bfloat16 weights, where the CPU multiplies them directly
    float32   for everything else
"""

import functools
import itertools
from typing import Any, NamedTuple

from cpu_kernels import dot_chunked, dot_int8
from cpu_kernels.emit import F32, I32, I64, Emitter, Value, Vec, procedure
from cpu_kernels.isa import Isa
from cpu_kernels.jit import Kernel
from cpu_kernels.layout import BLOCK, PANEL, Format
from cpu_kernels.panel import PanelReader, Prefetcher

PREFETCH_BYTES = 4096
PREFETCH_LEVEL = 2
_INT8_PASS_ROWS = 24  # whose current blocks and sums stay in L1

_body: Any = None  # each variant's generated code
_Sums = dict[tuple[int, int], Value]  # by row and column


class _TileShape(NamedTuple):
    rows: int
    columns: int


# By lanes: as many sums as the registers hold, then smaller tiles for the rows that remain.
_TILE_SHAPES = {
    16: [_TileShape(6, 2), _TileShape(4, 2), _TileShape(3, 2), _TileShape(2, 2), _TileShape(1, 2)],
    8: [_TileShape(4, 2), _TileShape(2, 4), _TileShape(1, 4)],
}


def encoding(form: Format, isa: Isa) -> str:
    if form.byte_coded and isa.x86:
        return "int8"
    return "bfloat16" if form.element == "bfloat16" and isa.bf16 else "float32"


def block_bytes(form: Format, isa: Isa) -> int:
    """Of one encoded block of a row."""
    sizes = {"int8": dot_int8.block_bytes(form, isa), "bfloat16": 2 * BLOCK, "float32": 4 * BLOCK}
    return sizes[encoding(form, isa)]


def _emit_encode(form: Format, isa: Isa, e: Emitter, source: Value, target: Value, blocks: Value) -> None:
    kind = encoding(form, isa)
    with e.loop(blocks) as block:
        values = e.read(Vec(F32, BLOCK), e.index(source, block, 4 * BLOCK))
        encoded = e.index(target, block, block_bytes(form, isa))
        if kind == "int8":
            dot_int8.encode_block(e, form, isa, values, encoded)
        else:
            e.write(e.to_bf16(values) if kind == "bfloat16" else values, encoded)


class _Tile:
    """Sums for some rows and some of a panel's columns, held in registers across all blocks.

    Each `add_` method adds one block, given the address of that block in each encoded row.
    """

    def __init__(self, reader: PanelReader, rows: int, columns: range) -> None:
        self.e = reader.e
        self.reader = reader
        self.form = reader.form
        self.lanes = reader.isa.lanes
        self.columns = columns
        self.sums = {key: self.e.variable(reader.floats(0.0)) for key in itertools.product(range(rows), columns)}

    def _broadcast(self, kind: Any, address: Value, offset: int) -> Value:
        return self.e.splat(self.e.read(kind, address, offset), self.lanes)

    def _products(self, block: Value, rows: list[Value], inputs: range, zeros: dict[int, Value], totals: _Sums) -> None:
        for index in inputs:
            weights = {column: self.reader.weights(block, index, column, zeros.get(column)) for column in self.columns}
            for (row, column), total in totals.items():
                totals[row, column] = self.e.madd(weights[column], self._broadcast(F32, rows[row], 4 * index), total)

    def _paired_products(self, block: Value, rows: list[Value], totals: _Sums) -> None:
        """For fp8, whose conversion yields two inputs of half the outputs at a time."""
        e = self.e
        reader = self.reader
        halves = {key: [total, total] for key, total in totals.items()}
        for index, column in itertools.product(range(0, BLOCK, 2), self.columns):
            weights = reader.pairs(block, index, column)
            for row, address in enumerate(rows):
                input_pair = e.bitcast(e.splat(e.read(I64, address, 4 * index), self.lanes // 2), reader.floats)
                sums = halves[row, column]
                halves[row, column] = [e.madd(weights[half], input_pair, sums[half]) for half in range(2)]
        for key, (low, high) in halves.items():
            even_inputs = e.shuffle(low, high, range(0, 2 * self.lanes, 2))
            odd_inputs = e.shuffle(low, high, range(1, 2 * self.lanes, 2))
            totals[key] = e.fadd(even_inputs, odd_inputs)

    def add_floats(self, block: Value, rows: list[Value]) -> None:
        """Unquantized weights times float32 rows."""
        totals = {key: self.e.load(slot) for key, slot in self.sums.items()}
        self._products(block, rows, range(BLOCK), {}, totals)
        for key, slot in self.sums.items():
            self.e.store(totals[key], slot)

    def add_scaled_floats(self, block: Value, rows: list[Value]) -> None:
        """Quantized weights times float32 rows."""
        e = self.e
        reader = self.reader
        size = BLOCK // self.form.parts
        for part, groups in enumerate(reader.next_groups(self.columns)):
            inputs = range(part * size, (part + 1) * size)
            totals = dict.fromkeys(self.sums, reader.floats(0.0))
            if self.form.element == "fp8" and reader.isa.x86 and 2 * len(totals) <= self.lanes:
                self._paired_products(block, rows, totals)
            else:
                self._products(block, rows, inputs, {column: group.zero for column, group in groups.items()}, totals)
            for (row, column), slot in self.sums.items():
                scale = e.fmul(groups[column].scale, reader.floats(reader.unit))
                total = e.madd(totals[row, column], scale, e.load(slot))
                if self.form.minimums:
                    values = e.read(Vec(F32, size), rows[row], 4 * inputs.start)
                    input_sum = e.invoke(f"llvm.vector.reduce.fadd.v{size}f32", F32, F32(0), values)
                    total = e.fsub(total, e.fmul(groups[column].minimum, e.splat(input_sum, self.lanes)))
                e.store(total, slot)

    def add_bfloat16(self, block: Value, rows: list[Value]) -> None:
        e = self.e
        for word in range(BLOCK // 2):
            for (row, column), slot in self.sums.items():
                weights = self.reader.word(block, word, column)
                inputs = self._broadcast(I32, rows[row], 4 * word)
                total = e.invoke("llvm.x86.avx512bf16.dpbf16ps.512", self.reader.floats, e.load(slot), weights, inputs)
                e.store(total, slot)

    def add(self, block: Value, rows: list[Value]) -> None:
        kind = encoding(self.form, self.reader.isa)
        if kind == "bfloat16":
            self.add_bfloat16(block, rows)
        elif self.form.quantized:
            self.add_scaled_floats(block, rows)
        else:
            self.add_floats(block, rows)


def _prefetcher(reader: PanelReader, passes: Value, blocks: Value) -> Prefetcher:
    """One pass over the panel streams. With more, the first needs all of it at once, so fetch the next meanwhile."""
    e = reader.e
    streams = e.icmp_signed("==", passes, I64(1))
    start = e.select(streams, e.add(reader.words, I64(PREFETCH_BYTES)), e.add(reader.panel, reader.nbytes))
    return Prefetcher(reader, start, e.mul(passes, blocks), PREFETCH_LEVEL)


def _multiply_int8(reader: PanelReader, rows: Value, row_count: Value, out: Value, blocks: Value) -> None:
    e = reader.e
    passes = e.ceil_div(row_count, _INT8_PASS_ROWS)
    prefetcher = _prefetcher(reader, passes, blocks)
    with e.if_else(e.icmp_signed("==", row_count, I64(1))) as (one_row, several_rows):
        with one_row:
            dot_int8.multiply_one_row(reader, prefetcher, e.read(I64, rows), out, blocks)
        with several_rows, e.loop(passes) as index:
            first_row = e.udiv(e.mul(index, row_count), passes)
            end_row = e.udiv(e.index(row_count, index, row_count), passes)
            sums = e.index(out, first_row, 4 * PANEL)
            count = e.sub(end_row, first_row)
            dot_int8.multiply_rows(reader, prefetcher, e.index(rows, first_row, 8), count, sums, blocks)


def _multiply_narrow(reader: PanelReader, rows: Value, row_count: Value, out: Value, blocks: Value) -> None:
    """int8 on 256-bit vectors."""
    e = reader.e
    fewest = dot_chunked.fewest_rows(reader.form)
    with e.if_else(e.icmp_signed("<", row_count, I64(fewest))) as (few_rows, more_rows):
        with few_rows:
            _multiply_int8(reader, rows, row_count, out, blocks)
        with more_rows:
            dot_chunked.multiply_rows(reader, rows, row_count, out, blocks)


def _multiply_floats(reader: PanelReader, rows: Value, row_count: Value, out: Value, blocks: Value) -> None:
    e = reader.e
    form = reader.form
    isa = reader.isa
    passes = I64(0)
    rows_left = row_count
    for shape in _TILE_SHAPES[isa.lanes]:
        passes = e.index(passes, e.udiv(rows_left, I64(shape.rows)), PANEL // isa.lanes // shape.columns)
        rows_left = e.urem(rows_left, I64(shape.rows))
    prefetcher = _prefetcher(reader, passes, blocks)
    rows_done = e.variable(I64(0))
    for shape in _TILE_SHAPES[isa.lanes]:
        with e.loop(e.udiv(e.sub(row_count, e.load(rows_done)), I64(shape.rows))):
            first_row = e.advance(rows_done, I64(shape.rows))
            row_addresses = [e.read(I64, e.index(rows, first_row, 8), 8 * row) for row in range(shape.rows)]
            for first_column in range(0, PANEL // isa.lanes, shape.columns):
                tile = _Tile(reader, shape.rows, range(first_column, first_column + shape.columns))
                reader.rewind()
                with e.loop(blocks) as block:
                    prefetcher.step()
                    tile.add(block, [e.index(address, block, block_bytes(form, isa)) for address in row_addresses])
                for (row, column), slot in tile.sums.items():
                    e.write(e.load(slot), e.index(out, first_row, 4 * PANEL), 4 * (PANEL * row + isa.lanes * column))


def _emit_dot(form: Format, isa: Isa, e: Emitter, *arguments: Value) -> None:
    panel, rows, row_count, out, blocks, group_blocks = arguments
    multiply = _multiply_floats
    if encoding(form, isa) == "int8":
        multiply = _multiply_narrow if isa.lanes == 8 else _multiply_int8
    multiply(PanelReader(e, form, isa, panel, blocks, group_blocks), rows, row_count, out, blocks)


def _encode(source: int, target: int, blocks: int) -> int:
    """Encode blocks of float32 values."""
    _body(source, target, blocks)
    return 0


def _dot(panel: int, rows: int, count: int, out: int, blocks: int, group_blocks: int) -> int:
    """out[r, :32] = the panel times the encoded row at address rows[r], in float32, for r < count. count > 0."""
    _body(panel, rows, count, out, blocks, group_blocks)
    return 0


@functools.cache
def microkernels(form: Format, isa: Isa) -> tuple[Kernel, Kernel]:
    """`_encode` and `_dot` for a format's essence."""
    variant = f"{form.tag}_{isa.name}"
    encode = procedure(3, functools.partial(_emit_encode, form, isa))
    dot = procedure(6, functools.partial(_emit_dot, form, isa))
    return Kernel(_encode, variant, _body=encode), Kernel(_dot, variant, _body=dot)
