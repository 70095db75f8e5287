"""The AMX loop for a few dozen rows, where decoding is most of the work.

A whole decoded panel would go out to L2 and back. Here it is decoded a chunk at a time into L1, one chunk ahead of the
multiplies. Up to 48 rows take one pass. More take two, which take turns at each chunk while their sums wait in memory.

A core has only so many reads in flight, so time in which it asks for none is lost. Every loop here prefetches.
"""

from collections.abc import Callable, Iterator

from cpu_kernels.emit import I64, Value
from cpu_kernels.gemm import amx
from cpu_kernels.gemm.amx import PASS_ROWS, STEP_BYTES, STEP_QUARTERS, Arithmetic, Finisher, TallTiles, Tiles
from cpu_kernels.gemm.call import TILE_ROWS, Call
from cpu_kernels.gemm.outliers import ChunkFinisher, ChunkOutliers
from cpu_kernels.gemm.prefetch import StreamPrefetcher
from cpu_kernels.gemm.row_scaled import OUTLIERS
from cpu_kernels.scratch import SUMS_ROW

MOST_ROWS = 2 * PASS_ROWS
_CHUNK_STEPS = 4
_CHUNK_BYTES = _CHUNK_STEPS * STEP_BYTES
_RING_CHUNKS = 2
_QUARTER_BYTES = STEP_BYTES // len(STEP_QUARTERS)
_ROW_WORK = 3  # of finishing a row. An outlier counts 1, and a block as much as its cache lines


class _Loop:
    """Writes the kernel."""

    def __init__(self, call: Call, arithmetic: Arithmetic) -> None:
        assert arithmetic.decoder
        e = call.e
        blocks = call.matrix.blocks
        self._call = call
        self._arithmetic = arithmetic
        self._unit = amx.configured_unit(call)
        call.leave_decoded(I64(0))
        self._chunk_blocks = _CHUNK_STEPS * arithmetic.step_blocks
        self._chunks = e.ceil_div(blocks, self._chunk_blocks)
        self._lines = e.ceil_div(blocks, arithmetic.step_blocks)
        self._is_tall = e.icmp_signed("==", e.ceil_div(call.count, TILE_ROWS), I64(TallTiles.ROW_TILES))
        self._takes_turns = e.icmp_signed(">", call.count, I64(TallTiles.ROW_TILES * TILE_ROWS))
        self._ring = e.buffer(_RING_CHUNKS * _CHUNK_BYTES)
        self._sums = e.buffer(MOST_ROWS * SUMS_ROW)
        self._scales = e.buffer(SUMS_ROW)

        is_row_scaled = arithmetic is amx.ROW_SCALED
        block_lines = 2 * call.form.bits + (2 if call.form.composite else 1)
        row_work = _ROW_WORK + OUTLIERS if is_row_scaled else _ROW_WORK
        self._decode_work = block_lines - 1 if is_row_scaled else block_lines  # its scales are read first
        work = e.index(e.mul(blocks, I64(block_lines)), call.count, row_work)
        self._prefetcher = StreamPrefetcher(call, 1, work)
        self._decoder = arithmetic.decoder(call.reader(call.panel), blocks, self._scales, self._prefetcher.step)
        self._outliers = ChunkOutliers(call, MOST_ROWS, self._chunks, _CHUNK_BYTES) if is_row_scaled else None
        self._next_block = e.variable(I64(0))
        self._half_blocks_due = e.variable(I64(2 * self._chunk_blocks + 1))  # how far the decoder should be

    def _is_before(self, end: Value) -> Value:
        """Whether there is a block to decode, and its number is below `end`."""
        e = self._call.e
        return e.icmp_signed("<", e.load(self._next_block), e.least(end, self._call.matrix.blocks))

    def _decode_next(self, on_progress: Callable[[int], None] = lambda _: None) -> None:
        e = self._call.e
        block = e.advance(self._next_block, I64(1))
        place = e.urem(block, I64(_RING_CHUNKS * self._chunk_blocks))
        self._prefetcher.step(self._decode_work)
        self._decoder.decode(block, e.index(self._ring, place, self._decoder.BLOCK_BYTES), on_progress)

    def _either(self, tiles: Tiles) -> Iterator[Tiles | TallTiles]:
        """Yields the tiles of a pass, inside a branch for each kind."""
        tall_tiles = TallTiles(self._call, self._unit)
        with self._call.e.if_else(self._is_tall) as (tall, square):
            with tall:
                yield tall_tiles
            with square:
                yield tiles

    def _multiply_and_decode(self, tiles: Tiles, line: Value, weights: Value, quarters: range) -> None:
        """Some quarters of a step. If a block is due, it is decoded between them."""
        e = self._call.e

        def multiply(some_quarters: range) -> None:
            for chosen in self._either(tiles):
                chosen.multiply(self._arithmetic.instruction, line, weights, some_quarters)

        def multiply_next_quarter(decoded_bytes: int) -> None:
            index, remainder = divmod(decoded_bytes, _QUARTER_BYTES)
            if not remainder:
                multiply(quarters[index : index + 1])

        with e.if_else(self._is_before(e.udiv(e.load(self._half_blocks_due), I64(2)))) as (due, not_due):
            with due:
                self._decode_next(multiply_next_quarter)
            with not_due:
                multiply(quarters)

    def _multiply(self, chunk: Value, decoded: Value, first_row: Value) -> None:
        """One pass over one chunk."""
        e = self._call.e
        tiles = Tiles(self._call, self._unit, first_row)
        sums = e.index(self._sums, first_row, SUMS_ROW)
        with e.if_else(e.is_set(chunk)) as (later_chunk, first_chunk):
            with later_chunk, e.if_then(self._takes_turns):
                tiles.load(sums)
            with first_chunk:
                for chosen in self._either(tiles):
                    chosen.zero()

        first_line = e.mul(chunk, I64(_CHUNK_STEPS))
        steps = e.least(e.sub(self._lines, first_line), I64(_CHUNK_STEPS))
        step_blocks = self._arithmetic.step_blocks
        block_quarters = len(STEP_QUARTERS) // step_blocks
        step_half_blocks = e.select(self._takes_turns, I64(step_blocks), I64(2 * step_blocks))
        next_step = e.variable(I64(0))
        with e.repeat_while(lambda: e.icmp_signed("<", e.load(next_step), steps)):
            step = e.advance(next_step, I64(1))
            weights = e.index(decoded, step, STEP_BYTES)
            e.advance(self._half_blocks_due, step_half_blocks)
            for first in STEP_QUARTERS[::block_quarters]:
                self._multiply_and_decode(tiles, e.add(first_line, step), weights, range(first, first + block_quarters))

        is_last = e.icmp_signed("==", chunk, e.sub(self._chunks, I64(1)))
        with e.if_then(e.or_(self._takes_turns, is_last)):
            for chosen in self._either(tiles):
                chosen.store(sums)

    def emit(self) -> None:
        call = self._call
        e = call.e
        passes = e.select(self._takes_turns, I64(2), I64(1))
        with e.loop_while(lambda: self._is_before(I64(self._chunk_blocks))):
            self._decode_next()
        with e.loop(self._chunks) as chunk:
            decoded = e.index(self._ring, e.urem(chunk, I64(_RING_CHUNKS)), _CHUNK_BYTES)
            with e.loop(passes) as turn:
                self._multiply(chunk, decoded, e.mul(turn, I64(PASS_ROWS)))
            if self._outliers:
                self._outliers.multiply(chunk, decoded, self._prefetcher)

        if self._outliers:
            finisher: Finisher = ChunkFinisher(call, self._scales, self._outliers)
        else:
            finisher = self._arithmetic.finisher(call, self._scales)
        with e.loop(call.count) as row:
            self._prefetcher.step(_ROW_WORK)
            finisher.finish(row, e.index(self._sums, row, SUMS_ROW))


def emit_gemm(call: Call, arithmetic: Arithmetic) -> None:
    _Loop(call, arithmetic).emit()
