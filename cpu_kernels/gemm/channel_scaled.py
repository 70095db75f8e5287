"""AMX for int8 weights with one scale a column. Tiles load them from the packed panel, so nothing is decoded.

A row has one scale and 16-bit codes, which loses less than bfloat16 does. The high bytes of 16 rows fill one tile and
their low bytes another, so a pass takes 16 rows. An encoded row is, for every 64 inputs, a line of high bytes and a
line of low bytes, both signed and in the weights' byte order. Then comes one line:

    scale    float32
    offsets  [2] int32: -128 times the sum of the high bytes and of the low ones: weights are stored with 128 added
"""

from cpu_kernels.emit import CACHE_LINE, F32, I8, I32, I64, Emitter, Value, Vec
from cpu_kernels.gemm.call import TILE_ROWS, Call
from cpu_kernels.gemm.output import Epilogue, RowSums
from cpu_kernels.gemm.row_scaled import MAGNITUDE, TINY, round_scaled
from cpu_kernels.layout import BLOCK, PANEL, Format, Layout
from cpu_kernels.scratch import SUMS_ROW
from cpu_kernels.vectors import FLOATS, LANES

_LARGEST_CODE = 32000
_SCALE = 0
_OFFSETS = (4, 8)


def supports(layout: Layout) -> bool:
    """After an odd count of blocks, a tile would read past the panel."""
    form = layout.format
    is_plain = form.element == "int8" and not (form.composite or form.zeros)
    return is_plain and layout.groups == 1 and layout.blocks % 2 == 0


def row_lines(layout: Layout) -> int:
    return layout.blocks + 1


def emit_encode(form: Format, e: Emitter, source: Value, target: Value, blocks: Value, stride: Value) -> None:
    """Encode a row of floats, into lines that are `stride` bytes apart."""
    ints = Vec(I32, BLOCK)
    peaks = e.variable(ints(TINY))
    with e.loop(blocks) as block:
        magnitudes = e.and_(e.read(ints, e.index(source, block, 4 * BLOCK)), ints(MAGNITUDE))
        e.store(e.greatest(e.load(peaks), magnitudes), peaks)
    peak = e.invoke(f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, e.load(peaks))
    scale = e.fmul(e.bitcast(peak, F32), F32(1 / _LARGEST_CODE))
    inverse = e.fdiv(F32(1), scale)

    code_total = e.variable(ints(0))
    high_total = e.variable(ints(0))
    with e.loop(blocks) as block:
        codes = round_scaled(e, e.read(Vec(F32, BLOCK), e.index(source, block, 4 * BLOCK)), inverse)
        high = e.ashr(e.add(codes, ints(128)), ints(8))  # the low byte counts as signed
        e.advance(code_total, codes)
        e.advance(high_total, high)
        half = e.urem(block, I64(2))
        high_line = e.index(e.index(target, e.sub(block, half), stride), half, BLOCK)
        for plane, line in ((high, high_line), (codes, e.add(high_line, stride))):
            octets = e.trunc(plane, Vec(I8, BLOCK))
            e.write(e.shuffle(octets, octets, form.byte_order), line)

    last_line = e.index(target, blocks, stride)
    e.write(scale, last_line, _SCALE)
    low_total = e.sub(e.load(code_total), e.shl(e.load(high_total), ints(8)))
    for offset, total in zip(_OFFSETS, (e.load(high_total), low_total), strict=True):
        e.write(e.mul(e.invoke(f"llvm.vector.reduce.add.v{BLOCK}i32", I32, total), I32(-128)), last_line, offset)


class Finisher:
    """Joins the int32 sums of a row's high and low bytes, and hands them to the epilogue."""

    def __init__(self, call: Call, decoded: Value) -> None:
        e = call.e
        reader = call.reader(call.panel)
        (groups,) = reader.next_groups(range(PANEL // call.isa.lanes))
        scales = [group.scale for group in groups.values()]
        self._call = call
        self._epilogue = Epilogue(call, RowSums.of(e, scales))

    def finish(self, row: Value, sums: Value) -> None:
        """`sums` is the address of those of the high bytes. Those of the low bytes are 16 rows further."""
        e = self._call.e
        last_line = self._call.row_address(row, self._call.matrix.blocks)
        row_scale = e.splat(e.read(F32, last_line, _SCALE), LANES)
        halves = []
        for half in range(2):
            planes = []
            for plane, offset in enumerate(_OFFSETS):
                stored = e.read(Vec(I32, LANES), sums, plane * TILE_ROWS * SUMS_ROW + half * CACHE_LINE)
                planes.append(e.sitofp(e.add(stored, e.splat(e.read(I32, last_line, offset), LANES)), FLOATS))
            halves.append(e.fmul(e.madd(planes[0], FLOATS(256.0), planes[1]), row_scale))
        self._epilogue.write(row, RowSums(*halves))
