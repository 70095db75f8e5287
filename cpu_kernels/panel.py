"""IR that walks one packed panel: its scales, its words as floats, and the prefetches that run ahead of them."""

from cpu_kernels.emit import F16, F32, I16, I32, I64, Emitter, Value, Vec
from cpu_kernels.isa import Isa
from cpu_kernels.layout import BLOCK, PANEL, Format

WORD_ROW = 4 * PANEL  # bytes from one word of an output to its next


class PanelReader:
    """Reads a panel block by block, in vectors that span `isa.lanes` outputs."""

    def __init__(self, e: Emitter, form: Format, isa: Isa, panel: Value, blocks: Value, group_blocks: Value) -> None:
        self.e, self.form, self.isa, self.panel, self.group_blocks = e, form, isa, panel, group_blocks
        self.block_bytes = form.bits * WORD_ROW
        self.ints, self.floats = Vec(I32, isa.lanes), Vec(F32, isa.lanes)
        groups = e.udiv(e.add(blocks, e.sub(group_blocks, I64(1))), group_blocks)
        self.words = e.index(panel, groups, PANEL * form.scale_bytes)
        self.nbytes = e.sub(e.index(self.words, blocks, self.block_bytes), panel)
        self._scales, self._left = e.variable(panel), e.variable(group_blocks)

    def rewind(self) -> None:
        self.e.store(self.panel, self._scales)
        self.e.store(self.group_blocks, self._left)

    def next_scales(self, columns: range) -> list[Value]:
        """The scales of the next block, for these vectors of the panel's width."""
        e, form, lanes = self.e, self.form, self.isa.lanes
        left = e.sub(e.load(self._left), I64(1))
        ended = e.icmp_signed("==", left, I64(0))
        e.store(e.select(ended, self.group_blocks, left), self._left)
        at = e.advance(self._scales, e.select(ended, I64(PANEL * form.scale_bytes), I64(0)))
        if form.scale == "float32":
            return [e.read(self.floats, at, 4 * lanes * column) for column in columns]
        halves = [e.read(Vec(I16, lanes), at, 2 * lanes * column) for column in columns]
        return [e.from_bf16(half) if form.scale == "bfloat16" else self._from_fp16(half) for half in halves]

    def word(self, block: Value, word: int, column: int) -> Value:
        at = self.e.index(self.words, block, self.block_bytes)
        return self.e.read(self.ints, at, word * WORD_ROW + 4 * self.isa.lanes * column)

    def weights(self, block: Value, index: int, column: int, scale: Value) -> Value:
        """The weights of input `index` of a block, as floats."""
        e, form, ints = self.e, self.form, self.ints
        word, bit = form.position(index)
        words = self.word(block, word, column)
        if form.element == "float32":
            return e.bitcast(words, self.floats)
        if form.element == "bfloat16":
            return e.bitcast(e.and_(words, ints(-65536)) if bit else e.shl(words, ints(16)), self.floats)
        shifted, zero = e.lshr(words, ints(bit)), 2.0 ** (form.bits - 1)
        if form.element == "float16":
            return self._from_fp16(e.trunc(shifted, Vec(I16, ints.count)))
        if form.bits == 4 and ints.count == 16:  # a table lookup reads four bits, so it needs no mask
            table = self.floats([code - zero for code in range(16)])
            return e.fmul(e.invoke("llvm.x86.avx512.permvar.sf.512", self.floats, table, shifted), scale)
        codes = e.sitofp(e.and_(shifted, ints(2**form.bits - 1)), self.floats)
        return e.madd(codes, scale, e.fmul(scale, self.floats(-zero)))

    def _from_fp16(self, halves: Value) -> Value:
        e, ints = self.e, self.ints
        if self.isa.x86:
            return e.fpext(e.bitcast(halves, Vec(F16, ints.count)), self.floats)
        # Move the fields into place and correct the exponent's bias. A conversion may need a library that is absent.
        moved = e.and_(e.shl(e.sext(halves, ints), ints(13)), ints(0x8FFFE000 - 2**32))
        return e.fmul(e.bitcast(moved, self.floats), self.floats(2.0**112))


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
