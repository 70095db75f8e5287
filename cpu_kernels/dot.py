"""Generates the vector microkernel of each format and instruction set: one panel times any number of rows.

Rows are encoded first, block by block, in the form that the multiply instruction wants:

    int8      integer and fp4 weights on x86: 32 codes in the weights' byte order, a float32 scale, and for each group
              of the block a word that cancels the offset of the weights' codes
    bfloat16  bfloat16 weights, where the CPU multiplies them directly
    float32   everything else
"""

import functools
import itertools
from typing import Any

from cpu_kernels.emit import F32, I8, I16, I32, I64, Emitter, Value, Vec, procedure
from cpu_kernels.isa import Isa
from cpu_kernels.jit import Kernel
from cpu_kernels.layout import BLOCK, FP4, PANEL, Format
from cpu_kernels.panel import PanelReader, Prefetcher

_FP4_OFFSET = 12  # twice an fp4 value is an integer from -12 to 12
PREFETCH_BYTES, PREFETCH_LEVEL = 4096, 2

_body: Any = None  # each variant's generated code
_Sums = dict[tuple[int, int], Value]  # by row and column


def encoding(form: Format, isa: Isa) -> str:
    if (form.integer or form.bits == 4) and isa.x86:
        return "int8"
    return "bfloat16" if form.element == "bfloat16" and isa.bf16 else "float32"


def block_bytes(form: Format, isa: Isa) -> int:
    return {"int8": BLOCK + 4 + 4 * form.parts, "bfloat16": 2 * BLOCK, "float32": 4 * BLOCK}[encoding(form, isa)]


def _byte_order(form: Format) -> list[int]:
    """The inputs of a block, in the order that the bytes of its words meet them: low nibbles before high ones."""

    def place(index: int) -> tuple[int, int, int]:
        word, bit = form.position(index)
        return word, bit % 8, bit // 8

    return sorted(range(BLOCK), key=place)


def to_int8(e: Emitter, form: Format, values: Value) -> tuple[Value, Value, Value]:
    """For whole blocks of floats: int32 codes, the same as bytes in the order of the weights, and their one scale."""
    count = values.type.count
    words, order = Vec(I32, count), [first + i for first in range(0, count, BLOCK) for i in _byte_order(form)]
    # Magnitudes compare as integers, so that a NaN wins and reaches the output through the scale.
    top = e.invoke(f"llvm.vector.reduce.smax.v{count}i32", I32, e.and_(e.bitcast(values, words), words(0x7FFFFFFF)))
    scale = e.fmul(e.bitcast(e.invoke("llvm.smax.i32", I32, top, I32(0x0D000000)), F32), F32(1 / 127))
    rounded = e.madd(values, e.splat(e.fdiv(F32(1), scale), count), values.type(1.5 * 2**23))
    codes = e.sub(e.bitcast(rounded, words), words(0x4B400000))
    narrow = e.trunc(codes, Vec(I8, count))
    return codes, e.shuffle(narrow, narrow, order), scale


def _emit_encode(form: Format, isa: Isa, e: Emitter, source: Value, target: Value, blocks: Value) -> None:
    floats, kind, size = Vec(F32, BLOCK), encoding(form, isa), BLOCK // form.parts
    with e.loop(blocks) as block:
        values, at = e.read(floats, e.index(source, block, 4 * BLOCK)), e.index(target, block, block_bytes(form, isa))
        if kind != "int8":
            e.write(e.to_bf16(values) if kind == "bfloat16" else values, at)
            return
        codes, narrow, scale = to_int8(e, form, values)
        e.write(narrow, at)
        e.write(scale if form.integer else e.fmul(scale, F32(0.5)), at, BLOCK)
        for part in range(form.parts):
            own = e.shuffle(codes, codes, range(part * size, (part + 1) * size))
            total = e.neg(e.invoke(f"llvm.vector.reduce.add.v{size}i32", I32, own))
            offset = I32(2 ** (form.bits - 1) if form.integer else _FP4_OFFSET)
            e.write(e.sitofp(total, F32) if form.zeros else e.mul(total, offset), at, BLOCK + 4 + 4 * part)


class _Tile:
    """Sums for some rows and some of a panel's column vectors, held in registers across all blocks."""

    def __init__(self, reader: PanelReader, rows: int, columns: range) -> None:
        self.e, self.reader, self.columns, self.lanes = reader.e, reader, columns, reader.isa.lanes
        self.sums = {(row, c): self.e.variable(reader.floats(0.0)) for row in range(rows) for c in columns}

    def _products(self, block: Value, rows: list[Value], inputs: range, zeros: dict[int, Value], totals: _Sums) -> None:
        for index in inputs:
            weights = {c: self.reader.weights(block, index, c, zeros.get(c)) for c in self.columns}
            for (row, column), total in totals.items():
                x = self.e.splat(self.e.read(F32, rows[row], 4 * index), self.lanes)
                totals[row, column] = self.e.madd(weights[column], x, total)

    def _paired_products(self, block: Value, rows: list[Value], totals: _Sums) -> None:
        e, reader = self.e, self.reader
        halves = {key: [total, total] for key, total in totals.items()}
        for index, column in itertools.product(range(0, BLOCK, 2), self.columns):
            weights = reader.pairs(block, index, column)
            for row, at in enumerate(rows):
                x = e.bitcast(e.splat(e.read(I64, at, 4 * index), self.lanes // 2), reader.floats)
                halves[row, column] = [e.madd(w, x, s) for w, s in zip(weights, halves[row, column], strict=True)]
        for key, (low, high) in halves.items():
            totals[key] = e.fadd(*(e.shuffle(low, high, range(odd, 2 * self.lanes, 2)) for odd in range(2)))

    def add_float32(self, block: Value, rows: list[Value]) -> None:
        e, reader, size = self.e, self.reader, BLOCK // self.reader.form.parts
        if not reader.form.quantized:
            self._products(block, rows, range(BLOCK), {}, totals := {key: e.load(at) for key, at in self.sums.items()})
            for key, slot in self.sums.items():
                e.store(totals[key], slot)
            return
        for part, groups in enumerate(reader.next_groups(self.columns)):
            totals, zeros = dict.fromkeys(self.sums, reader.floats(0.0)), {c: group.zero for c, group in groups.items()}
            if reader.form.element == "fp8" and reader.isa.x86 and 2 * len(totals) <= self.lanes:
                self._paired_products(block, rows, totals)
            else:
                self._products(block, rows, range(part * size, (part + 1) * size), zeros, totals)
            for (row, column), slot in self.sums.items():
                scale = e.fmul(groups[column].scale, reader.floats(reader.unit))
                e.store(e.madd(totals[row, column], scale, e.load(slot)), slot)

    def add_bfloat16(self, block: Value, rows: list[Value]) -> None:
        e, reader = self.e, self.reader
        for word in range(BLOCK // 2):
            for (row, column), slot in self.sums.items():
                pairs = reader.word(block, word, column), e.splat(e.read(I32, rows[row], 4 * word), self.lanes)
                e.store(e.invoke("llvm.x86.avx512bf16.dpbf16ps.512", reader.floats, e.load(slot), *pairs), slot)

    def add_int8(self, block: Value, rows: list[Value]) -> None:
        e, reader, form = self.e, self.reader, self.reader.form
        for part, groups in enumerate(reader.next_groups(self.columns)):
            offsets = [e.splat(e.read(I32, row, BLOCK + 4 + 4 * part), self.lanes) for row in rows]
            totals = {key: reader.ints(0) if form.zeros else offsets[key[0]] for key in self.sums}
            steps = range(part, BLOCK // 4, form.parts)
            (self._sum_vnni if reader.isa.vnni else self._sum_pairs)(block, rows, steps, totals)
            for (row, column), slot in self.sums.items():
                total, group = e.sitofp(totals[row, column], reader.floats), groups[column]
                if form.zeros:
                    total = e.madd(e.bitcast(offsets[row], reader.floats), group.zero, total)
                scale = e.fmul(group.scale, e.splat(e.read(F32, rows[row], BLOCK), self.lanes))
                e.store(e.madd(total, scale, e.load(slot)), slot)

    def _nibbles(self, block: Value, word: int, column: int, high: int) -> Value:
        e, ints, octets = self.e, self.reader.ints, Vec(I8, 4 * self.lanes)
        codes = e.and_(e.lshr(self.reader.word(block, word, column), ints(4 * high)), ints(0x0F0F0F0F))
        if self.reader.form.integer:
            return codes
        table = octets([int(2 * value) + _FP4_OFFSET for value in FP4] * (self.lanes // 4))
        name = "llvm.x86.avx512.pshuf.b.512" if self.lanes == 16 else "llvm.x86.avx2.pshuf.b"
        return e.bitcast(e.invoke(name, octets, table, e.bitcast(codes, octets)), ints)

    def _sum_vnni(self, block: Value, rows: list[Value], steps: range, totals: _Sums) -> None:
        e, reader = self.e, self.reader
        for step in steps:
            for (row, column), total in totals.items():
                if reader.form.bits == 4:
                    codes = self._nibbles(block, step // 2, column, step % 2)
                else:
                    codes = reader.word(block, step, column)
                x = e.splat(e.read(I32, rows[row], 4 * step), self.lanes)
                name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
                totals[row, column] = e.invoke(name, reader.ints, total, codes, x)

    def _sum_pairs(self, block: Value, rows: list[Value], steps: range, totals: _Sums) -> None:
        """Without VNNI, products add up in 16 bits. A block of nibbles just fits, so 8-bit codes go as two nibbles."""
        e, form = self.e, self.reader.form
        octets, shorts = Vec(I8, 4 * self.lanes), Vec(I16, 2 * self.lanes)
        multiply, widen = (
            ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")
            if self.lanes == 16
            else ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")
        )
        runs = [steps] if form.integer else [steps[first : first + 4] for first in range(0, len(steps), 4)]
        for high, run in itertools.product(range(form.bits // 4), runs):
            partial = dict.fromkeys(totals, shorts(0))
            for step in run:
                word, half = divmod(step, 2) if form.bits == 4 else (step, high)
                for row, column in totals:
                    codes = e.bitcast(self._nibbles(block, word, column, half), octets)
                    x = e.bitcast(e.splat(e.read(I32, rows[row], 4 * step), self.lanes), octets)
                    partial[row, column] = e.pinned(e.add(partial[row, column], e.invoke(multiply, shorts, codes, x)))
            for key, pairs in partial.items():
                totals[key] = e.add(totals[key], e.invoke(widen, self.reader.ints, pairs, shorts(16**high)))


def _emit_dot(
    form: Format, isa: Isa, e: Emitter, panel: Value, rows: Value, count: Value, out: Value, blocks: Value, group: Value
) -> None:
    kind, reader = encoding(form, isa), PanelReader(e, form, isa, panel, blocks, group)
    width = PANEL // isa.lanes
    # Rows by column vectors: as many sums as the registers hold, then smaller tiles for the rows that remain.
    shapes = [(6, 2), (4, 2), (3, 2), (2, 2), (1, 2)] if isa.lanes == 16 else [(4, 2), (2, 4), (1, 4)]
    passes, left = I64(0), count
    for height, span in shapes:
        passes, left = e.index(passes, e.udiv(left, I64(height)), width // span), e.urem(left, I64(height))
    # A single pass streams. With more, the first needs the whole panel at once, so fetch the next panel meanwhile.
    distance = e.select(
        e.icmp_signed("==", passes, I64(1)), I64(PREFETCH_BYTES), e.sub(reader.nbytes, e.sub(reader.words, panel))
    )
    ahead = Prefetcher(reader, e.add(reader.words, distance), e.mul(passes, blocks), PREFETCH_LEVEL)
    done = e.variable(I64(0))
    for height, span in shapes:
        with e.loop(e.udiv(e.sub(count, e.load(done)), I64(height))):
            first = e.advance(done, I64(height))
            starts = [e.read(I64, e.index(rows, first, 8), 8 * row) for row in range(height)]
            for column in range(0, width, span):
                tile = _Tile(reader, height, range(column, column + span))
                reader.rewind()
                with e.loop(blocks) as block:
                    ahead.step()
                    getattr(tile, f"add_{kind}")(block, [e.index(at, block, block_bytes(form, isa)) for at in starts])
                for (row, c), slot in tile.sums.items():
                    e.write(e.load(slot), e.index(out, first, 4 * PANEL), 4 * (PANEL * row + isa.lanes * c))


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
    variant, encode = f"{form.tag}_{isa.name}", procedure(3, functools.partial(_emit_encode, form, isa))
    dot = procedure(6, functools.partial(_emit_dot, form, isa))
    return Kernel(_encode, variant, _body=encode), Kernel(_dot, variant, _body=dot)
