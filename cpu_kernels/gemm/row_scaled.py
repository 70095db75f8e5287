"""int8 arithmetic with one scale a row and one a column, so that sums stay integers over all of K.

Weights: as a panel is decoded, each is rounded to a byte on its column's scale, and stored with 128 added. That adds
about 1% to the squared error of 4-bit weights, and would double that of 8-bit ones.

Rows: real activations have a few outliers, which would cost all other inputs most of their 8 bits. So a row's scale
fits all but its `OUTLIERS` largest inputs, and those take 16 bits. Their low bytes stay in the row, and the epilogue
multiplies the high ones. An encoded row is its codes, in the weights' byte order, and then one line:

    scale     float32
    offset    int32: -128 times the sum of the codes, which cancels what was added to the weights
    outliers  [OUTLIERS, 2] int32: the offset of four inputs in a decoded panel, and their four high bytes
    listed    int32: 0, until `outliers.py` has sorted those of a call whose first row this is
"""

from collections.abc import Callable
from typing import NamedTuple

from cpu_kernels.dot_int8 import dot_bytes, multiply_byte_pairs
from cpu_kernels.emit import CACHE_LINE, F32, I8, I16, I32, I64, Emitter, Value, Vec
from cpu_kernels.gemm.call import Call
from cpu_kernels.gemm.output import Epilogue, RowSums, read_sums
from cpu_kernels.gemm.shuffle import MaskedShuffle
from cpu_kernels.isa import Isa
from cpu_kernels.layout import BLOCK, PANEL, Format, ceil_div
from cpu_kernels.panel import Group, PanelReader
from cpu_kernels.scratch import SUMS_ROW

OUTLIERS = 4
QUAD_ROW = 4 * PANEL  # bytes of a decoded panel that hold four inputs of every column

_LARGEST_CODE = 127
_LARGEST_OUTLIER = 32000
_LEAST_REACH = 96  # of shifted codes from their zero. IQ2's reach 86
_ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
MAGNITUDE = 0x7FFFFFFF  # magnitudes are compared as integers, so that a NaN wins and reaches the output
TINY = 0x0D000000  # the bits of a float whose inverse is safe to use
_SCALE = 0
_OFFSET = 4
ENTRIES = range(8, 8 + 8 * OUTLIERS, 8)
IS_LISTED = ENTRIES.stop


def supports(form: Format) -> bool:
    return form.byte_coded and form.bits <= 4


def row_lines(inputs: int) -> int:
    return ceil_div(inputs, CACHE_LINE) + 1


def _largest_inputs(e: Emitter, lanes: int, source: Value, blocks: Value) -> list[Value]:
    """The OUTLIERS + 1 largest inputs, in order. Each is a key: the top 16 bits of its magnitude, then its index."""
    ints = Vec(I32, lanes)
    ranking = [e.variable(ints(-1)) for _ in range(OUTLIERS + 1)]  # of each lane, from the largest down
    indices = e.variable(ints(list(range(lanes))))

    def next_keys(address: Value, offset: int) -> Value:
        magnitudes = e.and_(e.read(ints, address, offset), ints(0x7FFF0000))
        return e.or_(magnitudes, e.advance(indices, ints(lanes)))

    def insert(keys: Value, slots: list[Value]) -> None:
        for slot in slots:
            held = e.load(slot)
            e.store(e.greatest(held, keys), slot)
            keys = e.least(held, keys)

    # The smaller key of a pair is only among the largest with its partner, so fewer of those need to be kept.
    smaller_ranking = [e.variable(ints(-1)) for _ in range(len(ranking) // 2)]
    with e.loop(e.mul(blocks, I64(BLOCK)), step=2 * lanes) as first:
        pair = [next_keys(e.index(source, first, 4), offset) for offset in (0, 4 * lanes)]
        insert(e.greatest(*pair), ranking)
        insert(e.least(*pair), smaller_ranking)
    for slot in smaller_ranking:
        insert(e.load(slot), ranking)

    ranks = [e.load(slot) for slot in ranking]
    largest = []
    while ranks:
        largest.append(e.invoke(f"llvm.vector.reduce.smax.v{lanes}i32", I32, ranks[0]))
        taken = e.icmp_signed("==", ranks[0], e.splat(largest[-1], lanes))
        ranks = [e.select(taken, ranks[index + 1], ranks[index]) for index in range(len(ranks) - 1)]
    return largest


def _scale_for(e: Emitter, key: Value, code: int) -> Value:
    """The bits of a scale on which the input of this key takes at most this code."""
    bound = e.bitcast(e.greatest(e.or_(key, I32(0xFFFF)), I32(TINY)), F32)
    return e.bitcast(e.fmul(bound, F32(1 / code)), I32)


def round_scaled(e: Emitter, values: Value, inverse: Value) -> Value:
    ints = Vec(I32, values.type.count)
    rounded = e.madd(values, e.splat(inverse, ints.count), values.type(_ROUNDER))
    return e.sub(e.bitcast(rounded, ints), ints(_ROUNDER_BITS))


def emit_encode(form: Format, isa: Isa, e: Emitter, source: Value, target: Value, blocks: Value, stride: Value) -> None:
    """Encode a row of floats, into lines that are `stride` bytes apart."""
    largest = _largest_inputs(e, isa.lanes, source, blocks)
    scale_bits = e.greatest(_scale_for(e, largest[-1], _LARGEST_CODE), _scale_for(e, largest[0], _LARGEST_OUTLIER))
    scale = e.bitcast(scale_bits, F32)
    inverse = e.fdiv(F32(1), scale)

    order = form.byte_order
    code_lines = e.ceil_div(blocks, 2)
    e.write(Vec(I8, CACHE_LINE)(0), e.index(target, e.sub(code_lines, I64(1)), stride))  # for an odd count of blocks
    total = e.variable(Vec(I32, BLOCK)(0))
    with e.loop(blocks) as block:
        codes = round_scaled(e, e.read(Vec(F32, BLOCK), e.index(source, block, 4 * BLOCK)), inverse)
        e.advance(total, codes)
        low_bytes = e.trunc(codes, Vec(I8, BLOCK))
        line = e.index(target, e.udiv(block, I64(2)), stride)
        e.write(e.shuffle(low_bytes, low_bytes, order), e.index(line, e.urem(block, I64(2)), BLOCK))

    last_line = e.index(target, code_lines, stride)
    e.write(scale, last_line, _SCALE)
    e.write(I32(0), last_line, IS_LISTED)
    e.write(e.mul(e.invoke(f"llvm.vector.reduce.add.v{BLOCK}i32", I32, e.load(total)), I32(-128)), last_line, _OFFSET)
    positions = Vec(I8, BLOCK)([order.index(index) for index in range(BLOCK)])
    for entry, key in zip(ENTRIES, largest[:-1], strict=True):
        index = e.and_(key, I32(0xFFFF))
        value = e.read(Vec(F32, 1), e.index(source, e.zext(index, I64), 4))
        code = e.extract_element(round_scaled(e, value, inverse), I32(0))
        high_byte = e.and_(e.ashr(e.add(code, I32(128)), I32(8)), I32(0xFF))  # the low byte counts as signed
        in_block = e.urem(index, I32(BLOCK))
        position = e.add(e.sub(index, in_block), e.zext(e.extract_element(positions, in_block), I32))
        e.write(e.mul(e.udiv(position, I32(4)), I32(QUAD_ROW)), last_line, entry)
        e.write(e.shl(high_byte, e.mul(e.urem(position, I32(4)), I32(8))), last_line, entry + 4)


class _Rounding(NamedTuple):
    """For one group and one vector of columns: weight + 128 is the high byte of (code ^ flip) * multiplier + addend."""

    flip: Value
    even_multipliers: Value  # bytes: the multiplier where a 16-bit lane has its first code, and 0 at its second
    odd_multipliers: Value
    addends: Value


def _needs_doubling(form: Format, shift: int) -> bool:
    """A multiplier only shrinks, so the weights of codes that fill little of a byte would lose its top."""
    reach = max(form.code_offset, form.largest_code - form.code_offset) << shift
    return reach < _LEAST_REACH and not (form.zeros or form.minimums)


class Decoder:
    """Writes a panel's 32 float32 column scales, and rounds each block to bytes [8, 32 columns, 4 inputs]."""

    BLOCK_BYTES = BLOCK * PANEL
    WEIGHTS = 4 * PANEL  # where they follow the scales, in a whole decoded panel

    def __init__(
        self, reader: PanelReader, blocks: Value, scales: Value, prefetch: Callable[[], None] | None = None
    ) -> None:
        """It reads the scales of all blocks first, and calls `prefetch` for each."""
        self._e = reader.e
        self._reader = reader
        self._scales = scales
        self._columns = range(PANEL // reader.isa.lanes)
        self._shift = 8 - reader.form.largest_code.bit_length()  # codes are moved to the top of their byte
        self._doubles = _needs_doubling(reader.form, self._shift)
        self._boost = 2 ** (self._shift + self._doubles)  # of a code, before its multiplier
        self._high_bytes = MaskedShuffle(reader.e, reader.isa.lanes, (1, None, 3, None))
        self._inverses = self._choose_column_scales(blocks, prefetch)

    def _weight(self, group: Group, code: float) -> Value:
        e = self._e
        floats = self._reader.floats
        steps = e.fmul(e.fsub(floats(float(code)), group.zero), floats(float(self._reader.form.code_unit)))
        weight = e.fmul(steps, group.scale)
        return weight if group.minimum is None else e.fsub(weight, group.minimum)

    def _bounds(self, group: Group) -> list[Value]:
        """Magnitudes that must fit a byte: the group's extreme weights, and what keeps its multiplier below 256."""
        form = self._reader.form
        steps = 127.5 / self._boost
        extremes = [self._weight(group, 0), self._weight(group, form.largest_code)]
        if not form.zeros and not form.minimums:
            steps = max(steps, form.code_offset, form.largest_code - form.code_offset)
            extremes = []
        return [self._e.fmul(group.scale, self._reader.floats(steps * form.code_unit)), *extremes]

    def _choose_column_scales(self, blocks: Value, prefetch: Callable[[], None] | None) -> list[Value]:
        """Write them, and return 256 over each."""
        e = self._e
        reader = self._reader
        largest = [e.variable(reader.ints(TINY)) for _ in self._columns]
        with e.loop(blocks):
            if prefetch:
                prefetch()
            for groups in reader.next_groups(self._columns):
                for column, group in groups.items():
                    for bound in self._bounds(group):
                        magnitude = e.and_(e.bitcast(bound, reader.ints), reader.ints(MAGNITUDE))
                        e.store(e.greatest(e.load(largest[column]), magnitude), largest[column])
        reader.rewind()
        inverses = []
        for column in self._columns:
            scale = e.fmul(e.bitcast(e.load(largest[column]), reader.floats), reader.floats(1 / _LARGEST_CODE))
            e.write(scale, self._scales, 4 * reader.isa.lanes * column)
            inverses.append(e.fdiv(reader.floats(256.0), scale))
        return inverses

    def _spread(self, words: Value, pattern: tuple[int | None, ...]) -> Value:
        """Rearrange the bytes of each 32-bit lane. None gives a zero."""
        octets = Vec(I8, 4 * self._reader.isa.lanes)
        lanes = range(0, octets.count, 4)
        order = [octets.count if byte is None else first + byte for first in lanes for byte in pattern]
        return self._e.shuffle(self._e.bitcast(words, octets), octets(0), order)

    def _rounding(self, group: Group, inverse: Value) -> _Rounding:
        e = self._e
        form = self._reader.form
        ints = self._reader.ints
        floats = self._reader.floats
        shorts = Vec(I16, 2 * ints.count)
        scale_bits = e.bitcast(group.scale, ints)
        magnitude = e.bitcast(e.and_(scale_bits, ints(MAGNITUDE)), floats)
        multiplier = e.madd(magnitude, e.fmul(inverse, floats(form.code_unit / self._boost)), floats(_ROUNDER))
        even_multipliers = self._spread(multiplier, (0, None, 0, None))
        odd_multipliers = self._spread(multiplier, (None, 0, None, 0))

        middle_code = 128 >> self._shift  # flipping its top bit makes a code signed, and this one zero
        addend = floats(_ROUNDER + 128 * 256 + 128)  # the weights' offset, and a half to round with
        if form.zeros or form.minimums or form.code_offset != middle_code:
            addend = e.madd(self._weight(group, middle_code), inverse, addend)
        addends = e.bitcast(self._spread(addend, (0, 1, 0, 1)), shorts)

        # Multipliers are unsigned. For a negative scale all bits flip, which gives -code - 1. The addend adds the 1.
        negative = e.ashr(scale_bits, ints(31))
        one_step = e.bitcast(e.and_(e.bitcast(even_multipliers, ints), negative), shorts)
        addends = e.add(addends, self._doubled(one_step))
        return _Rounding(e.xor(negative, ints(0x80808080 - 2**32)), even_multipliers, odd_multipliers, addends)

    def _doubled(self, products: Value) -> Value:
        """If this format needs it."""
        return self._e.add(products, products) if self._doubles else products

    def _round(self, codes: Value, rounding: _Rounding) -> Value:
        e = self._e
        ints = self._reader.ints
        signed = e.xor(e.shl(codes, ints(self._shift)), rounding.flip)
        even = e.add(self._doubled(multiply_byte_pairs(e, rounding.even_multipliers, signed)), rounding.addends)
        odd = e.add(self._doubled(multiply_byte_pairs(e, rounding.odd_multipliers, signed)), rounding.addends)
        return self._high_bytes.merge(even, odd)

    def decode(self, block: Value, target: Value, on_progress: Callable[[int], None] = lambda _: None) -> None:
        """Blocks must come in order. `on_progress` gets the bytes written so far, before each column."""
        e = self._e
        form = self._reader.form
        parts = self._reader.next_groups(self._columns)
        for column in self._columns:
            on_progress(column * self.BLOCK_BYTES // len(self._columns))
            roundings = [self._rounding(groups[column], self._inverses[column]) for groups in parts]
            for quad, codes in enumerate(self._reader.byte_codes(block, column)):
                rounding = roundings[form.quads[quad][0] * form.parts // BLOCK]
                offset = quad * QUAD_ROW + 4 * self._reader.isa.lanes * column
                e.write(self._round(codes, rounding), target, offset)


class Finisher:
    """Turns a row's int32 sums into floats, with its outliers and both scales, and hands them to the epilogue."""

    def __init__(self, call: Call, decoded: Value) -> None:
        self._call = call
        self._offsets = range(0, SUMS_ROW, 4 * call.isa.lanes)
        self._weights = call.e.add(decoded, I64(Decoder.WEIGHTS))
        self._epilogue = Epilogue(call, read_sums(call.e, decoded))

    def _last_line(self, row: Value) -> Value:
        return self._call.row_address(row, self._call.e.sub(self._call.matrix.lines, I64(1)))

    def _high_sums(self, row: Value) -> dict[int, Value]:
        """The products of the high bytes of a row's outliers, by their offset in a row of sums."""
        e = self._call.e
        ints = Vec(I32, self._call.isa.lanes)
        last_line = self._last_line(row)
        high_sums = dict.fromkeys(self._offsets, ints(0))
        for entry in ENTRIES:
            quad = e.add(self._weights, e.zext(e.read(I32, last_line, entry), I64))
            high_bytes = e.splat(e.read(I32, last_line, entry + 4), ints.count)
            for offset in self._offsets:
                high_sums[offset] = dot_bytes(e, high_sums[offset], e.read(ints, quad, offset), high_bytes)
        return high_sums

    def finish(self, row: Value, sums: Value) -> None:
        """`sums` is the address of 32 int32."""
        e = self._call.e
        ints = Vec(I32, self._call.isa.lanes)
        last_line = self._last_line(row)
        high_sums = self._high_sums(row)
        row_offset = e.splat(e.read(I32, last_line, _OFFSET), ints.count)
        row_scale = e.splat(e.read(F32, last_line, _SCALE), ints.count)
        vectors = []
        for offset in self._offsets:
            total = e.add(e.add(e.read(ints, sums, offset), row_offset), e.shl(high_sums[offset], ints(8)))
            vectors.append(e.fmul(e.sitofp(total, row_scale.type), row_scale))
        self._epilogue.write(row, RowSums.of(e, vectors))
