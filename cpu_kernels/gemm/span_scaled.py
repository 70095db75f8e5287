"""AMX for int8 weights whose scales span a multiple of 128 inputs, with a scale for each such span of a row.

An int8 tile does twice the work of a bfloat16 one, and these weights need no rounding. In return the sums leave the
tiles after every span, to take the scales of both sides. An encoded row is two lines of codes for each span, in the
weights' byte order, and then the spans' float32 scales, padded with zeros.
"""

from cpu_kernels.dot_int8 import to_int8
from cpu_kernels.emit import CACHE_LINE, F32, I8, I32, I64, Emitter, Value, Vec
from cpu_kernels.gemm import amx
from cpu_kernels.gemm.call import Call
from cpu_kernels.gemm.output import Epilogue, RowSums, read_sums, write_sums
from cpu_kernels.gemm.prefetch import StreamPrefetcher
from cpu_kernels.layout import BLOCK, PANEL, Format, ceil_div
from cpu_kernels.panel import PanelReader
from cpu_kernels.scratch import DECODED, SUMS_ROW
from cpu_kernels.vectors import FLOATS, LANES

SPAN = 128
_SPAN_BLOCKS = SPAN // BLOCK
_SPAN_LINES = SPAN // CACHE_LINE
_CHUNK_SPANS = 2  # are decoded at a time, into L1, and serve all rows
_CHUNK_BLOCKS = _CHUNK_SPANS * _SPAN_BLOCKS
_BLOCK_BYTES = BLOCK * PANEL
_PASS_BYTES = amx.PASS_ROWS * SUMS_ROW


def supports(form: Format) -> bool:
    return form.element == "int8" and not form.composite and form.group % SPAN == 0 and not (form.ordered or form.zeros)


def row_lines(inputs: int) -> int:
    spans = ceil_div(inputs, SPAN)
    return _SPAN_LINES * spans + ceil_div(spans, LANES)


def emit_encode(form: Format, e: Emitter, source: Value, target: Value, blocks: Value, stride: Value) -> None:
    """Encode a row of floats that is padded with zeros to whole spans, into lines that are `stride` bytes apart."""
    spans = e.ceil_div(blocks, _SPAN_BLOCKS)
    scales = e.index(target, e.mul(spans, I64(_SPAN_LINES)), stride)
    e.write(FLOATS(0.0), e.index(scales, e.udiv(e.sub(spans, I64(1)), I64(LANES)), stride))
    with e.loop(spans) as span:
        _, codes, scale = to_int8(e, form, e.read(Vec(F32, SPAN), e.index(source, span, 4 * SPAN)))
        for line in range(_SPAN_LINES):
            line_codes = e.shuffle(codes, codes, range(line * CACHE_LINE, (line + 1) * CACHE_LINE))
            e.write(line_codes, e.index(target, e.index(I64(line), span, _SPAN_LINES), stride))
        scale_line = e.index(scales, e.udiv(span, I64(LANES)), stride)
        e.write(scale, e.index(scale_line, e.urem(span, I64(LANES)), 4))


def _decode_block(reader: PanelReader, block: Value, weights: Value, scales: Value) -> None:
    """Write a block as signed bytes [8, 32 columns, 4 inputs], and its 32 scales."""
    e = reader.e
    lanes = reader.isa.lanes
    (groups,) = reader.next_groups(range(PANEL // lanes))
    for column, group in groups.items():
        e.write(group.scale, scales, 4 * lanes * column)
        for quad, codes in enumerate(reader.byte_codes(block, column)):
            signed = e.xor(e.bitcast(codes, Vec(I8, 4 * lanes)), Vec(I8, 4 * lanes)(-128))
            e.write(signed, weights, quad * amx.WEIGHT_ROW + 4 * lanes * column)


class _Loop:
    """Writes the kernel. Each row's float32 totals wait in the worker's scratch from one chunk to the next."""

    def __init__(self, call: Call) -> None:
        e = call.e
        self._call = call
        self._unit = amx.configured_unit(call)
        self._reader = call.reader(call.panel)
        self._spans = e.ceil_div(call.matrix.blocks, _SPAN_BLOCKS)
        self._weights = e.buffer(_CHUNK_BLOCKS * _BLOCK_BYTES)
        self._weight_scales = e.buffer(_CHUNK_SPANS * SUMS_ROW)
        self._span_sums = e.buffer(_CHUNK_SPANS * _PASS_BYTES)
        self._totals = e.add(call.scratch, I64(DECODED))
        steps = e.index(call.matrix.blocks, e.ceil_div(call.count, amx.PASS_ROWS), self._spans)
        self._prefetcher = StreamPrefetcher(call, 1, steps)

    def _decode_chunk(self, first_span: Value) -> None:
        """Spans past the end get scales of zero."""
        e = self._call.e
        first_block = e.mul(first_span, I64(_SPAN_BLOCKS))
        e.write(Vec(F32, _CHUNK_SPANS * PANEL)(0.0), self._weight_scales)
        with e.loop(e.least(e.sub(self._call.matrix.blocks, first_block), I64(_CHUNK_BLOCKS))) as block:
            self._prefetcher.step()
            scales = e.index(self._weight_scales, e.udiv(block, I64(_SPAN_BLOCKS)), SUMS_ROW)
            _decode_block(self._reader, e.add(first_block, block), e.index(self._weights, block, _BLOCK_BYTES), scales)

    def _multiply(self, first_row: Value, first_span: Value) -> None:
        e = self._call.e
        tiles = amx.Tiles(self._call, self._unit, first_row)
        with e.loop(e.least(e.sub(self._spans, first_span), I64(_CHUNK_SPANS))) as span:
            tiles.zero()
            for step in range(_SPAN_LINES):
                line = e.index(I64(step), span, _SPAN_LINES)
                weights = e.index(self._weights, line, amx.STEP_BYTES)
                tiles.multiply("tdpbssd", e.index(line, first_span, _SPAN_LINES), weights)
            self._prefetcher.step()
            tiles.store(e.index(self._span_sums, span, _PASS_BYTES))

    def _add_scaled(self, first_row: Value, first_span: Value) -> None:
        call = self._call
        e = call.e
        weight_scales = [read_sums(e, e.add(self._weight_scales, I64(i * SUMS_ROW))) for i in range(_CHUNK_SPANS)]
        scale_line = e.index(e.udiv(first_span, I64(LANES)), self._spans, _SPAN_LINES)
        is_first = e.icmp_signed("==", first_span, I64(0))
        with e.loop(e.least(e.sub(call.count, first_row), I64(amx.PASS_ROWS))) as index:
            row = e.add(first_row, index)
            row_scales = e.index(call.row_address(row, scale_line), e.urem(first_span, I64(LANES)), 4)
            span_sums = e.index(self._span_sums, index, SUMS_ROW)
            target = e.index(self._totals, row, SUMS_ROW)
            totals = [e.select(is_first, FLOATS(0.0), half) for half in read_sums(e, target)]
            for span in range(_CHUNK_SPANS):
                row_scale = e.splat(e.read(F32, row_scales, 4 * span), LANES)
                for half in range(2):
                    sums = e.read(Vec(I32, LANES), span_sums, span * _PASS_BYTES + CACHE_LINE * half)
                    scaled = e.fmul(e.sitofp(sums, FLOATS), row_scale)
                    totals[half] = e.madd(scaled, weight_scales[span][half], totals[half])
            write_sums(e, RowSums(*totals), target)

    def emit(self) -> None:
        call = self._call
        e = call.e
        with e.loop(self._spans, step=_CHUNK_SPANS) as first_span:
            self._decode_chunk(first_span)
            with e.loop(call.count, step=amx.PASS_ROWS) as first_row:
                self._multiply(first_row, first_span)
                self._add_scaled(first_row, first_span)
        epilogue = Epilogue(call)
        with e.loop(call.count) as row:
            epilogue.write(row, read_sums(e, e.index(self._totals, row, SUMS_ROW)))


def emit_gemm(call: Call) -> None:
    _Loop(call).emit()
