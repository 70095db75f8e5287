"""`dot_int8` for more than a few rows on 256-bit vectors, with the same bits in its results.

Sixteen registers cannot hold the weights of more than one vector of columns, so there each product would load its own
broadcast input. Here a chunk of blocks is decoded into L1 first. Then a block of one row stays in registers, and each
multiply takes its weights straight from memory. That operand is the signed one, so the rows are read with 128 added,
and each sum starts from what cancels that.
"""

from typing import NamedTuple

from cpu_kernels import dot_int8
from cpu_kernels.emit import F32, I8, I16, I32, I64, Value, Vec
from cpu_kernels.layout import PANEL, QUADS, WORD_ROW, Format
from cpu_kernels.panel import Cursor, Group, PanelReader, SpreadPrefetcher

_CHUNK_BLOCKS = 8
_LANES = 8
_COLUMNS = range(PANEL // _LANES)
_OCTETS = Vec(I8, 4 * _LANES)
_SHORTS = Vec(I16, 2 * _LANES)


def fewest_rows(form: Format) -> int:
    """From which this is faster than `dot_int8`."""
    return 2 if form.grid else 4


class _Run(NamedTuple):
    """Products that are summed in one chain of instructions, and then count 2^shift times."""

    shift: int
    start: int  # the offset of the first sum in a decoded block
    weights: dict[int, int]  # the offset of each quad


class _Part(NamedTuple):
    """Inputs that are scaled together."""

    runs: list[_Run]
    scale: int  # an offset in a decoded block, as is the next
    zero_or_minimum: int


class _DecodedBlock:
    """Writes and reads a block in L1. At each offset are 4 bytes for each of the 32 columns."""

    def __init__(self, reader: PanelReader) -> None:
        self._reader = reader
        self._e = reader.e
        self._form = reader.form
        self.nbytes = 0
        above_zero = self._form.largest_code - self._form.code_offset
        self._in_nibbles = dot_int8.needs_nibbles(self._form, reader.isa)
        # A run's weights add up to a signed byte. Then its products with inputs of up to 127 add up to a signed short.
        self._run_length = min(128 // max(self._form.code_offset, 1), 127 // above_zero)
        if self._in_nibbles or reader.isa.vnni:
            self._run_length = QUADS
        self._parts = [self._plan_part(part) for part in range(self._form.parts)]

    def _reserve(self) -> int:
        self.nbytes += WORD_ROW
        return self.nbytes - WORD_ROW

    def _plan_part(self, part: int) -> _Part:
        quads = dot_int8.quads_of(self._form, part)
        runs = []
        for shift in (0, 4) if self._in_nibbles else (0,):
            for first in range(0, len(quads), self._run_length):
                weights = {quad: self._reserve() for quad in quads[first : first + self._run_length]}
                runs.append(_Run(shift, self._reserve(), weights))
        return _Part(runs, self._reserve(), self._reserve())

    def _signed_quad(self, block: Value, quad: int, column: int, shift: int) -> Value:
        reader = self._reader
        mask = 0x0F if self._in_nibbles else 0xFF
        offset = self._form.code_offset >> shift & mask
        if self._form.table:
            signed_table = tuple((code >> shift & mask) - offset for code in self._form.table)
            return self._e.bitcast(reader.look_up(signed_table, reader.stored_quad(block, quad, column)), _OCTETS)
        codes = reader.nibbles(block, quad, column, shift) if self._in_nibbles else reader.quad(block, quad, column)
        return self._e.sub(self._e.bitcast(codes, _OCTETS), _OCTETS(offset))

    def _start_of(self, quads: list[Value]) -> Value:
        """Minus the products of these weights with inputs of 128."""
        e = self._e
        ints = self._reader.ints
        if self._reader.isa.vnni:
            total = ints(0)
            for weights in quads:
                total = dot_int8.dot_bytes(e, total, e.bitcast(_OCTETS(128), ints), e.bitcast(weights, ints))
            return e.neg(total)
        total = _OCTETS(0)
        for weights in quads:
            total = e.add(total, weights)
        return e.sub(_SHORTS(0), dot_int8.multiply_byte_pairs(e, _OCTETS(128), total))

    def decode(self, cursor: Cursor, decoded: Value) -> None:
        e = self._e
        form = self._form
        for column in _COLUMNS:
            values = {}  # all are read before any is written, or LLVM would read the words again after each store
            for number, part in enumerate(self._parts):
                group = self._reader.group(cursor, number, column)
                values[part.scale] = group.scale
                if form.zeros:
                    values[part.zero_or_minimum] = e.fsub(group.zero, self._reader.floats(float(form.code_offset)))
                if form.minimums:
                    values[part.zero_or_minimum] = group.minimum
                for run in part.runs:
                    for quad, offset in run.weights.items():
                        values[offset] = self._signed_quad(cursor.block, quad, column, run.shift)
                    values[run.start] = self._start_of([values[offset] for offset in run.weights.values()])
            for offset, value in values.items():
                e.write(value, decoded, offset + 4 * _LANES * column)

    def _run_total(self, run: _Run, decoded: Value, inputs: dict[int, Value]) -> Value:
        e = self._e
        ints = self._reader.ints
        if self._reader.isa.vnni:
            total = e.read(ints, decoded, run.start)
            for quad, offset in run.weights.items():
                total = dot_int8.dot_bytes(e, total, inputs[quad], e.read(ints, decoded, offset))
            return total
        partial = e.read(_SHORTS, decoded, run.start)  # it may wrap around on the way
        for quad, offset in run.weights.items():
            products = dot_int8.multiply_byte_pairs(e, inputs[quad], e.read(ints, decoded, offset))
            partial = e.pinned(e.add(partial, products))
        return dot_int8.widen(e, partial, run.shift)

    def multiply(self, decoded: Value, row: Value, sums: list[Value]) -> None:
        """Add to the variable of each column its product with the encoded block at the address `row`."""
        e = self._e
        reader = self._reader
        unsigned_codes = e.add(row, I64(dot_int8.unsigned_offset(self._form)))
        for number, part in enumerate(self._parts):
            quads = dot_int8.quads_of(self._form, number)
            inputs = {quad: e.splat(e.read(I32, unsigned_codes, 4 * quad), _LANES) for quad in quads}
            for column, slot in enumerate(sums):
                weights = e.add(decoded, I64(4 * _LANES * column))
                total = reader.ints(0)
                for run in part.runs:
                    total = e.add(total, self._run_total(run, weights, inputs))
                scale = e.read(reader.floats, weights, part.scale)
                zero_or_minimum = e.read(reader.floats, weights, part.zero_or_minimum)
                group = Group(scale, zero_or_minimum, zero_or_minimum)
                e.store(dot_int8.add_scaled(reader, e.load(slot), total, group, row, number), slot)


def multiply_rows(reader: PanelReader, rows: Value, count: Value, out: Value, blocks: Value) -> None:
    """`rows` is the address of a table of `count` addresses."""
    e = reader.e
    decoded_block = _DecodedBlock(reader)
    chunk = e.buffer(_CHUNK_BLOCKS * decoded_block.nbytes)
    block_bytes = dot_int8.block_bytes(reader.form, reader.isa)
    ahead = e.add(reader.words, I64(_CHUNK_BLOCKS * reader.block_bytes))
    prefetcher = SpreadPrefetcher(e, ahead, reader.nbytes, e.mul(e.ceil_div(blocks, _CHUNK_BLOCKS), count))
    with e.loop(count) as row:
        e.write(Vec(F32, PANEL)(0.0), e.index(out, row, WORD_ROW))

    with e.loop(blocks, step=_CHUNK_BLOCKS) as first_block:
        chunk_blocks = e.least(e.sub(blocks, first_block), I64(_CHUNK_BLOCKS))
        chunk_end = e.index(chunk, chunk_blocks, decoded_block.nbytes)
        next_decoded = e.variable(chunk)
        with e.repeat_while(lambda: e.icmp_signed("!=", e.load(next_decoded), chunk_end)):
            decoded_block.decode(reader.advance(), e.advance(next_decoded, I64(decoded_block.nbytes)))

        with e.loop(count) as row:
            prefetcher.step()
            target = e.index(out, row, WORD_ROW)
            sums = [e.variable(e.read(reader.floats, target, 4 * _LANES * column)) for column in _COLUMNS]
            next_encoded = e.variable(e.index(e.read(I64, e.index(rows, row, 8)), first_block, block_bytes))
            e.store(chunk, next_decoded)
            with e.repeat_while(lambda: e.icmp_signed("!=", e.load(next_decoded), chunk_end)):
                decoded = e.advance(next_decoded, I64(decoded_block.nbytes))
                decoded_block.multiply(decoded, e.advance(next_encoded, I64(block_bytes)), sums)
            for column, slot in enumerate(sums):
                e.write(e.load(slot), target, 4 * _LANES * column)
