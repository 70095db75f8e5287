"""IR that walks one packed panel: its scales, its words as floats, and the prefetches that run ahead of them."""

from typing import NamedTuple

from llvmlite import ir

from cpu_kernels.emit import F16, F32, I8, I16, I32, I64, VOID, Emitter, Value, Vec
from cpu_kernels.isa import Isa
from cpu_kernels.layout import BLOCK, FP4, PANEL, Format

WORD_ROW = 4 * PANEL  # bytes from one word of an output to its next


class Group(NamedTuple):
    """Float vectors."""

    scale: Value
    zero: Value


class PanelReader:
    """Reads a panel block by block, in vectors that span `isa.lanes` outputs."""

    def __init__(self, e: Emitter, form: Format, isa: Isa, panel: Value, blocks: Value, group_blocks: Value) -> None:
        self.e, self.form, self.isa, self.panel, self.group_blocks = e, form, isa, panel, group_blocks
        self.block_bytes, self._step = form.bits * WORD_ROW, form.parts * form.group_bytes
        self.ints, self.floats = Vec(I32, isa.lanes), Vec(F32, isa.lanes)
        groups = e.udiv(e.add(blocks, e.sub(group_blocks, I64(1))), group_blocks)
        self.words = e.index(panel, e.ceil_div(e.mul(groups, I64(self._step)), 64), 64)
        self.nbytes = e.sub(e.index(self.words, blocks, self.block_bytes), panel)
        self._scales, self._left, self._buffer = e.variable(panel), e.variable(group_blocks), e.buffer(64)
        # Small floats are read as float16, whose exponent has another bias.
        self.unit = 2.0 ** (16 - 2 ** (form.exponent_bits - 1)) if form.quantized and not form.integer else 1.0

    def rewind(self) -> None:
        self.e.store(self.panel, self._scales)
        self.e.store(self.group_blocks, self._left)

    def next_groups(self, columns: range) -> list[dict[int, Group]]:
        """For each part of the next block, the groups of these vectors of the panel's width."""
        e, form = self.e, self.form
        left = e.sub(e.load(self._left), I64(1))
        ended = e.icmp_signed("==", left, I64(0))
        e.store(e.select(ended, self.group_blocks, left), self._left)
        at = e.advance(self._scales, e.select(ended, I64(self._step), I64(0)))
        return [{c: self._group(at, part * form.group_bytes, c) for c in columns} for part in range(form.parts)]

    def _group(self, at: Value, offset: int, column: int) -> Group:
        e, form, lanes = self.e, self.form, self.isa.lanes
        kind = Vec({1: I8, 2: I16, 4: F32}[form.scale_bytes], lanes)
        scale, zero = e.read(kind, at, offset + form.scale_bytes * lanes * column), self.floats(2.0 ** (form.bits - 1))
        if form.scale == "e8m0":
            scale = e.bitcast(e.shl(e.zext(scale, self.ints), self.ints(23)), self.floats)
        elif form.scale == "e4m3":
            shorts = Vec(I16, lanes)
            halves = e.and_(e.shl(e.sext(scale, shorts), shorts(7)), shorts(0x3F80 - 0x8000))
            scale = e.fmul(self._from_fp16(halves), self.floats(256.0))
        elif form.scale != "float32":
            scale = e.from_bf16(scale) if form.scale == "bfloat16" else self._from_fp16(scale)
        if form.zeros:
            codes = e.read(Vec(I8, lanes), at, offset + PANEL * form.scale_bytes + lanes * column)
            zero = e.sitofp(e.zext(codes, self.ints), self.floats)
        return Group(scale, zero)

    def word(self, block: Value, word: int, column: int) -> Value:
        at = self.e.index(self.words, block, self.block_bytes)
        return self.e.read(self.ints, at, word * WORD_ROW + 4 * self.isa.lanes * column)

    def weights(self, block: Value, index: int, column: int, zero: Value) -> Value:
        """The weights of input `index` of a block, as floats. Their scale and `unit` are still to be applied."""
        e, form, ints = self.e, self.form, self.ints
        word, bit = form.position(index)
        words = self.word(block, word, column)
        if form.element == "float32":
            return e.bitcast(words, self.floats)
        if form.element == "bfloat16":
            return e.bitcast(e.and_(words, ints(-65536)) if bit else e.shl(words, ints(16)), self.floats)
        shifted = e.lshr(words, ints(bit))
        if form.element == "float16":
            return self._from_fp16(e.trunc(shifted, Vec(I16, ints.count)))
        if form.bits == 4 and ints.count == 16 and not form.zeros:  # a table lookup reads four bits: it needs no mask
            table = [code - 8.0 for code in range(16)] if form.integer else [value / self.unit for value in FP4]
            return e.invoke("llvm.x86.avx512.permvar.sf.512", self.floats, self.floats(table), shifted)
        if form.integer:
            return e.fsub(e.sitofp(e.and_(shifted, ints(2**form.bits - 1)), self.floats), zero)
        both = self._small_floats(words, bit % 16)
        return self._from_fp16(e.shuffle(both, both, range(bit // 16, both.type.count, 2)))

    def _small_floats(self, words: Value, bit: int) -> Value:
        """The codes at this bit of both halves of each word, as float16."""
        e, bits, shorts, gap = self.e, self.form.bits, Vec(I16, 2 * self.isa.lanes), 5 - self.form.exponent_bits
        top = e.shl(e.bitcast(words, shorts), shorts(16 - bits - bit))
        return e.and_(e.ashr(top, shorts(gap)), shorts((2 ** (bits - 1) - 1 << 16 - bits - gap) - 0x8000))

    def pairs(self, block: Value, index: int, column: int) -> list[Value]:
        """On x86, fp8 weights of inputs `index` and `index + 1` in turn: for half of the outputs, then for the others.

        They pass through memory, from where a conversion needs no shuffle.
        """
        e, (word, bit) = self.e, self.form.position(index)
        e.write(self._small_floats(self.word(block, word, column), bit), self._buffer)
        e.asm(ir.FunctionType(VOID, [I64]), "", "r,~{memory}", [self._buffer], side_effect=True)  # keeps the store
        return [
            self._from_fp16(e.read(Vec(I16, self.isa.lanes), self._buffer, 2 * self.isa.lanes * i)) for i in range(2)
        ]

    def _from_fp16(self, halves: Value) -> Value:
        e, ints = self.e, self.ints
        if self.isa.x86:
            return e.fpext(e.bitcast(halves, Vec(F16, ints.count)), self.floats)
        # Move the fields into place and correct the exponent's bias. A conversion may need a library that is absent.
        moved = e.and_(e.shl(e.sext(halves, ints), ints(13)), ints(0x8FFFE000 - 2**32))
        value = e.fmul(e.bitcast(moved, self.floats), self.floats(2.0**112))
        return e.invoke(f"llvm.arithmetic.fence.v{ints.count}f32", self.floats, value)  # or other factors would join it


class Prefetcher:
    """Requests one panel's worth of memory from `start`, spread evenly over `steps` calls of `step`.

    Panels lie end to end, so this runs on into the panel that the same worker most likely takes next.
    """

    def __init__(self, reader: PanelReader, start: Value, steps: Value, level: int) -> None:
        e = self.e = reader.e
        self.lines, self.level = reader.form.bits * BLOCK * PANEL // 8 // 64 + reader.form.quantized, level
        self.stride = e.udiv(reader.nbytes, steps)
        self.gap = e.ceil_div(self.stride, self.lines)
        self.at = e.variable(start)

    def step(self) -> None:
        at = self.e.advance(self.at, self.stride)
        for line in range(self.lines):
            self.e.prefetch(self.e.index(at, I64(line), self.gap), self.level)
