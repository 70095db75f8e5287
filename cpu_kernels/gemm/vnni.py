"""The VNNI loop for `row_scaled` arithmetic: decode the panel, then multiply a few rows at a time over all of K.

Decoding and multiplying need the same vector units, so here they take turns. Only the prefetches overlap.
"""

from cpu_kernels.dot_int8 import dot_bytes
from cpu_kernels.emit import CACHE_LINE, I32, I64, Value, Vec
from cpu_kernels.gemm.call import TILE_BYTES, Call
from cpu_kernels.gemm.row_scaled import QUAD_ROW, Decoder, Finisher
from cpu_kernels.panel import SpreadPrefetcher
from cpu_kernels.scratch import DECODED, SUMS_ROW

_STRIP_VECTORS = 2  # of columns, which a pass multiplies


def _multiply(call: Call, rows: list[Value], weights: Value, sums: Value, prefetcher: SpreadPrefetcher) -> None:
    """Some rows times one strip of columns, with all sums in registers."""
    e = call.e
    ints = Vec(I32, call.isa.lanes)
    offsets = [4 * ints.count * vector for vector in range(_STRIP_VECTORS)]
    totals = [{offset: e.variable(ints(0)) for offset in offsets} for _ in rows]
    next_weights = e.variable(weights)

    def multiply_line(line: Value) -> None:
        """Two quads at a time. In a longer run of code, LLVM loads all operands first and spills them."""
        next_input = e.variable(e.mul(line, I64(TILE_BYTES)))
        end = e.add(e.load(next_input), I64(CACHE_LINE))
        with e.loop_while(lambda: e.icmp_signed("!=", e.load(next_input), end)):
            first_input = e.advance(next_input, I64(2 * 4))
            quads = e.advance(next_weights, I64(2 * QUAD_ROW))
            for quad in range(2):
                columns = {offset: e.read(ints, quads, quad * QUAD_ROW + offset) for offset in offsets}
                for row, row_totals in zip(rows, totals, strict=True):
                    codes = e.splat(e.read(I32, e.add(row, first_input), 4 * quad), ints.count)
                    for offset, total in row_totals.items():
                        e.store(dot_bytes(e, e.load(total), columns[offset], codes), total)

    with e.loop(e.ceil_div(call.matrix.blocks, 2)) as line:
        prefetcher.step()
        multiply_line(line)
    for index, row_totals in enumerate(totals):
        for offset, total in row_totals.items():
            e.write(e.load(total), sums, index * SUMS_ROW + offset)


def emit_gemm(call: Call) -> None:
    e = call.e
    blocks = call.matrix.blocks
    most_rows = 8 if call.isa.lanes == 16 else 6  # with 32 vector registers, and with 16
    strip_bytes = _STRIP_VECTORS * 4 * call.isa.lanes
    passes = e.mul(e.ceil_div(call.count, most_rows), I64(QUAD_ROW // strip_bytes))
    prefetcher = SpreadPrefetcher(e, *call.panel_ahead(I64(1)), e.index(blocks, passes, e.ceil_div(blocks, 2)))

    decoded = e.add(call.scratch, I64(DECODED))
    decoder = Decoder(call.reader(call.panel), blocks, decoded)
    weights = e.add(decoded, I64(Decoder.WEIGHTS))
    with e.loop(blocks) as block:
        prefetcher.step()
        decoder.decode(block, e.index(weights, block, Decoder.BLOCK_BYTES))

    finisher = Finisher(call, decoded)
    sums = e.buffer(most_rows * SUMS_ROW)
    with e.loop(call.count, step=most_rows) as first_row:
        row_count = e.least(e.sub(call.count, first_row), I64(most_rows))
        for height in range(2, most_rows + 1, 2):  # an odd count takes one row of padding
            with e.if_then(e.icmp_signed("==", e.ceil_div(row_count, 2), I64(height // 2))):
                rows = [call.row_address(e.add(first_row, I64(index)), I64(0)) for index in range(height)]
                with e.loop(I64(QUAD_ROW), step=strip_bytes) as strip:
                    _multiply(call, rows, e.add(weights, strip), e.add(sums, strip), prefetcher)
        with e.loop(row_count) as index:
            finisher.finish(e.add(first_row, index), e.index(sums, index, SUMS_ROW))
