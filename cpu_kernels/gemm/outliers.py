"""The outliers of `row_scaled` rows, for a panel that is decoded a chunk at a time.

The first call on some rows sorts their outliers by chunk, and keeps that list behind the rows for the other panels.
"""

from collections.abc import Iterator

from cpu_kernels.dot_int8 import dot_bytes
from cpu_kernels.emit import I32, I64, Value, Vec
from cpu_kernels.gemm.call import TILE_BYTES, TILE_ROWS, Call
from cpu_kernels.gemm.prefetch import StreamPrefetcher
from cpu_kernels.gemm.row_scaled import ENTRIES, IS_LISTED, OUTLIERS, Finisher
from cpu_kernels.layout import PANEL
from cpu_kernels.scratch import SUMS_ROW

# An item of the list is three int32.
_WEIGHTS = 0  # an offset in the chunk
_HIGH_BYTES = 4
_SUMS = 8  # the offset of the row's
_ITEM_BYTES = 12


class ChunkOutliers:
    """Adds the products of the outliers' high bytes to int32 `high_sums` [rows, 32]."""

    def __init__(self, call: Call, most_rows: int, chunks: Value, chunk_bytes: int) -> None:
        e = call.e
        self._call = call
        self._chunk_bytes = chunk_bytes
        self.high_sums = e.buffer(most_rows * SUMS_ROW)
        with e.loop(call.count) as row:
            e.write(Vec(I32, PANEL)(0), e.index(self.high_sums, row, SUMS_ROW))
        self._last_line = e.sub(call.matrix.lines, I64(1))
        self._items = e.index(call.rows, e.mul(e.ceil_div(call.count, TILE_ROWS), call.matrix.lines), TILE_BYTES)
        self._ends = e.index(self._items, call.count, OUTLIERS * _ITEM_BYTES)  # int64 [chunks]: of each one's items
        self._next_item = e.variable(self._items)
        first_row = call.row_address(I64(0), self._last_line)
        with e.if_then(e.icmp_signed("==", e.read(I32, first_row, IS_LISTED), I32(0)), likely=False):
            e.write(I32(1), first_row, IS_LISTED)
            self._sort(chunks)

    def _each_outlier(self) -> Iterator[tuple[Value, Value, Value]]:
        """Inside a loop, yields its row, the address of its entry, and that of its chunk's end."""
        e = self._call.e
        with e.loop(self._call.count) as row:
            last_line = self._call.row_address(row, self._last_line)
            for offset in ENTRIES:
                chunk = e.udiv(e.zext(e.read(I32, last_line, offset), I64), I64(self._chunk_bytes))
                yield row, e.add(last_line, I64(offset)), e.index(self._ends, chunk, 8)

    def _sort(self, chunks: Value) -> None:
        """A counting sort. `_ends` first holds each chunk's bytes, and then where its next item goes."""
        e = self._call.e
        with e.loop(chunks) as chunk:
            e.write(I64(0), e.index(self._ends, chunk, 8))
        for _, _, end in self._each_outlier():
            e.write(e.add(e.read(I64, end), I64(_ITEM_BYTES)), end)
        start = e.variable(self._items)
        with e.loop(chunks) as chunk:
            end = e.index(self._ends, chunk, 8)
            e.write(e.advance(start, e.read(I64, end)), end)
        for row, entry, end in self._each_outlier():
            item = e.read(I64, end)
            e.write(e.add(item, I64(_ITEM_BYTES)), end)
            e.write(e.urem(e.read(I32, entry), I32(self._chunk_bytes)), item, _WEIGHTS)
            e.write(e.read(I32, entry, 4), item, _HIGH_BYTES)
            e.write(e.trunc(e.mul(row, I64(SUMS_ROW)), I32), item, _SUMS)

    def multiply(self, chunk: Value, decoded: Value, prefetcher: StreamPrefetcher) -> None:
        """Chunks must come in order."""
        e = self._call.e
        ints = Vec(I32, self._call.isa.lanes)
        end = e.read(I64, e.index(self._ends, chunk, 8))
        with e.loop_while(lambda: e.icmp_signed("<", e.load(self._next_item), end)):
            item = e.advance(self._next_item, I64(_ITEM_BYTES))
            quad = e.add(decoded, e.zext(e.read(I32, item, _WEIGHTS), I64))
            high_bytes = e.splat(e.read(I32, item, _HIGH_BYTES), ints.count)
            sums = e.add(self.high_sums, e.zext(e.read(I32, item, _SUMS), I64))
            for offset in range(0, SUMS_ROW, 4 * ints.count):
                e.write(dot_bytes(e, e.read(ints, sums, offset), e.read(ints, quad, offset), high_bytes), sums, offset)
            prefetcher.step()


class ChunkFinisher(Finisher):
    """Takes the outliers' products from there."""

    def __init__(self, call: Call, scales: Value, outliers: ChunkOutliers) -> None:
        super().__init__(call, scales)
        self._outliers = outliers

    def _high_sums(self, row: Value) -> dict[int, Value]:
        e = self._call.e
        sums = e.index(self._outliers.high_sums, row, SUMS_ROW)
        return {offset: e.read(Vec(I32, self._call.isa.lanes), sums, offset) for offset in self._offsets}
