"""IR that decodes one packed panel (see layout.py): its scales, and its words as byte codes or as floats.

Every CPU matmul reads weights through `PanelReader`, so a format that it decodes runs on all of them.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from cpu_kernels import grid_lookup
from cpu_kernels.elements import FP4, Grid
from cpu_kernels.emit import CACHE_LINE, F16, F32, I8, I16, I32, I64, Emitter, Value, Vec
from cpu_kernels.isa import Isa, gathers_fast
from cpu_kernels.layout import BLOCK, EVEN_SIGN_BITS, PANEL, QUADS, WORD_ROW, Format

_EACH_BYTE = 0x01010101


class Group(NamedTuple):
    """Float vectors for one part of a block: weight = (code - zero) * unit * scale - minimum."""

    scale: Value
    zero: Value
    minimum: Value = None  # if the format has minimums


class Cursor(NamedTuple):
    """A block's number, and the address of the scales of its first group."""

    block: Value
    scales: Value


class PanelReader:
    """Reads a panel block by block. A column is one vector of `isa.lanes` of the panel's outputs."""

    def __init__(self, e: Emitter, form: Format, isa: Isa, panel: Value, blocks: Value, group_blocks: Value) -> None:
        self.e = e
        self.form = form
        self.isa = isa
        self.panel = panel
        self.group_blocks = group_blocks
        self.ints = Vec(I32, isa.lanes)
        self.floats = Vec(F32, isa.lanes)
        self.block_bytes = form.bits * WORD_ROW
        # Small floats are read as float16, whose exponent has another bias.
        self.unit = 2.0 ** (16 - 2 ** (form.exponent_bits - 1)) if form.exponent_bits else 1.0

        self._scales_step = form.block_groups * form.group_bytes
        groups = e.udiv(e.add(blocks, e.sub(group_blocks, I64(1))), group_blocks)
        address = e.index(panel, e.ceil_div(e.mul(groups, I64(self._scales_step)), 64), 64)
        self._tag_planes = []
        for width in form.tag_planes:
            self._tag_planes.append(address)
            address = e.index(address, e.ceil_div(e.mul(blocks, I64(width)), 32), WORD_ROW)
        self.words = address
        self.nbytes = e.sub(e.index(self.words, blocks, self.block_bytes), panel)

        self._next_block = e.variable(I64(0))
        self._next_scales = e.variable(panel)
        self._blocks_left = e.variable(group_blocks)  # in the current group
        self._buffer = e.buffer(64)
        self._emitted: dict[tuple[object, ...], Value] = {}

    def rewind(self) -> None:
        self.e.store(I64(0), self._next_block)
        self.e.store(self.panel, self._next_scales)
        self.e.store(self.group_blocks, self._blocks_left)

    def advance(self) -> Cursor:
        """Step to the next block. Counting spares a division by the size of a group."""
        e = self.e
        blocks_left = e.sub(e.load(self._blocks_left), I64(1))
        group_ends = e.icmp_signed("==", blocks_left, I64(0))
        e.store(e.select(group_ends, self.group_blocks, blocks_left), self._blocks_left)
        scales = e.advance(self._next_scales, e.select(group_ends, I64(self._scales_step), I64(0)))
        return Cursor(e.advance(self._next_block, I64(1)), scales)

    def next_groups(self, columns: range) -> list[dict[int, Group]]:
        """Step to the next block. For each of its parts, the groups of these columns."""
        cursor = self.advance()
        return [{column: self.group(cursor, part, column) for column in columns} for part in range(self.form.parts)]

    def group(self, cursor: Cursor, part: int, column: int) -> Group:
        e = self.e
        form = self.form
        offset = part % form.block_groups * form.group_bytes
        after_scales = offset + PANEL * form.scale_bytes
        scale = self._scales(cursor.scales, offset, column)
        minimum = self._scales(cursor.scales, after_scales, column) if form.minimums else None
        zero = self.floats(float(form.code_offset))
        if form.zeros:
            zero_points = e.read(Vec(I8, self.isa.lanes), cursor.scales, after_scales + self.isa.lanes * column)
            zero = e.sitofp(e.zext(zero_points, self.ints), self.floats)
        if subscales := form.subscales:
            tag = self._tag(cursor.block, column)
            subscale = e.sitofp(self._bits(tag, part * subscales.bits, subscales.bits), self.floats)
            if subscales.offset or subscales.unit != 1:
                subscale = e.madd(subscale, self.floats(subscales.unit), self.floats(subscales.addend))
            scale = e.fmul(scale, subscale)
            if form.minimums:
                subminimum = self._bits(tag, (form.parts + part) * subscales.bits, subscales.bits)
                minimum = e.fmul(minimum, e.sitofp(subminimum, self.floats))
        return Group(scale, zero, minimum)

    def word(self, block: Value, word: int, column: int) -> Value:
        address = self.e.index(self.words, block, self.block_bytes)
        return self.e.read(self.ints, address, word * WORD_ROW + 4 * self.isa.lanes * column)

    def byte_codes(self, block: Value, column: int) -> list[Value]:
        """All quads of a block."""
        return [self.quad(block, quad, column) for quad in range(QUADS)]

    def quad(self, block: Value, quad: int, column: int) -> Value:
        """On x86, the unsigned byte codes of the inputs `form.quads[quad]`."""
        stored = self.stored_quad(block, quad, column)
        return self.look_up(self.form.table, stored) if self.form.table else stored

    def nibbles(self, block: Value, quad: int, column: int, shift: int) -> Value:
        """On x86, the four bits from `shift` on of each of those codes."""
        stored = self.stored_quad(block, quad, column)
        if self.form.table:
            return self.look_up(tuple(code >> shift & 15 for code in self.form.table), stored)
        return self._move(stored, shift, 0, 0x0F * _EACH_BYTE)

    def stored_quad(self, block: Value, quad: int, column: int) -> Value:
        """A quad's codes, before any table."""
        e = self.e
        if grid := self.form.grid:
            nibbles = self._once(self._grid_nibbles, grid, block, quad // 2, column)
            return self._move(nibbles, 4 * (quad % 2), 0, 0x0F * _EACH_BYTE)
        codes = self.ints(0)
        for field in self.form.bit_fields(quad):
            mask = (2**field.width - 1 << field.code_shift) * _EACH_BYTE
            codes = e.or_(codes, self._move(self.word(block, field.word, column), field.shift, field.code_shift, mask))
        return codes

    def byte_code(self, block: Value, index: int, column: int) -> Value:
        """The code of one input of a block, in the low byte."""
        e = self.e
        quad, byte = divmod(self.form.byte_order.index(index), 4)
        if self.isa.x86 or not self.form.table:
            return self._byte(self._once(self.quad, block, quad, column), byte)
        # With no byte shuffle, choose one of the table's four words, and shift it.
        code = self._bits(self._once(self.stored_quad, block, quad, column), 8 * byte, 4)
        words = self.ints(0)
        for first in range(0, 16, 4):
            word = self.ints(int.from_bytes(bytes(self.form.table[first : first + 4]), "little"))
            words = e.select(e.icmp_signed(">=", code, self.ints(first)), word, words)
        return self._bits(e.lshr(words, self._move(code, 0, 3, 24)), 0, 8)

    def look_up(self, table: tuple[int, ...], codes: Value) -> Value:
        """On x86, the entry of a table of 16 bytes for each byte of `codes`."""
        e = self.e
        octets = Vec(I8, 4 * self.isa.lanes)
        shuffle = "llvm.x86.avx512.pshuf.b.512" if self.isa.lanes == 16 else "llvm.x86.avx2.pshuf.b"
        repeated = octets(list(table) * (self.isa.lanes // 4))
        return e.bitcast(e.invoke(shuffle, octets, repeated, e.bitcast(codes, octets)), self.ints)

    def weights(self, block: Value, index: int, column: int, zero: Value) -> Value:
        """The weights of input `index` of a block, as floats. `unit`, their scale and any minimum are yet to apply."""
        e = self.e
        form = self.form
        ints = self.ints
        if form.composite:
            return e.fsub(e.sitofp(self.byte_code(block, index, column), self.floats), zero)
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
        halves = self._small_floats(words, bit % 16)
        return self._from_fp16(e.shuffle(halves, halves, range(bit // 16, halves.type.count, 2)))

    def pairs(self, block: Value, index: int, column: int) -> list[Value]:
        """On x86, fp8 weights of inputs `index` and `index + 1` in turn: for half of the outputs, then for the others.

        They pass through memory, from where a conversion needs no shuffle.
        """
        e = self.e
        lanes = self.isa.lanes
        word, bit = self.form.position(index)
        grid_lookup.write_for_reading(e, self._small_floats(self.word(block, word, column), bit), self._buffer)
        return [self._from_fp16(e.read(Vec(I16, lanes), self._buffer, 2 * lanes * half)) for half in range(2)]

    def _once(self, emit: Callable[..., Value], *arguments: object) -> Value:
        """Emit a value once in a basic block. LLVM merges no loads across inline assembly or a store."""
        key = (self.e.builder.block, emit, *arguments)
        if key not in self._emitted:
            self._emitted[key] = emit(*arguments)
        return self._emitted[key]

    def _move(self, words: Value, source_bit: int, target_bit: int, mask: int) -> Value:
        """Shift one bit of each word onto another, and keep those under the mask."""
        e = self.e
        distance = self.ints(abs(source_bit - target_bit))
        shifted = e.lshr(words, distance) if source_bit >= target_bit else e.shl(words, distance)
        return e.and_(shifted, self.ints(mask))

    def _bits(self, words: Value, first: int, count: int) -> Value:
        return self._move(words, first, 0, 2**count - 1)

    def _byte(self, words: Value, byte: int) -> Value:
        """One byte of each word. On x86 a shuffle does it in one instruction."""
        if not self.isa.x86 or byte in (0, 3):
            return self._bits(words, 8 * byte, 8)
        octets = Vec(I8, 4 * self.isa.lanes)
        order = [index + byte if index % 4 == 0 else octets.count for index in range(octets.count)]
        return self.e.bitcast(self.e.shuffle(self.e.bitcast(words, octets), octets(0), order), self.ints)

    def _scales(self, address: Value, offset: int, column: int) -> Value:
        """A column of a group's scales, or of its minimums, as floats."""
        return self._once(self._read_scales, address, offset, column)

    def _read_scales(self, address: Value, offset: int, column: int) -> Value:
        e = self.e
        form = self.form
        lanes = self.isa.lanes
        stored_type = Vec({1: I8, 2: I16, 4: F32}[form.scale_bytes], lanes)
        stored = e.read(stored_type, address, offset + form.scale_bytes * lanes * column)
        if form.scale == "e8m0":
            return e.bitcast(e.shl(e.zext(stored, self.ints), self.ints(23)), self.floats)
        if form.scale == "e4m3":
            shorts = Vec(I16, lanes)
            halves = e.and_(e.shl(e.sext(stored, shorts), shorts(7)), shorts(0x3F80 - 0x8000))
            return e.fmul(self._from_fp16(halves), self.floats(256.0))
        if form.scale == "bfloat16":
            return e.from_bf16(stored)
        return self._from_fp16(stored) if form.scale == "float16" else stored

    def _tag(self, block: Value, column: int) -> Value:
        """A block's tag in the low bits. The bits above it are arbitrary."""
        return self._once(self._read_tag, block, column)

    def _read_tag(self, block: Value, column: int) -> Value:
        e = self.e
        lanes = self.isa.lanes
        pieces = []  # each with its width
        for plane, width in zip(self._tag_planes, self.form.tag_planes, strict=True):
            first_bit = e.mul(block, I64(width))
            words = e.read(self.ints, e.index(plane, e.lshr(first_bit, I64(5)), WORD_ROW), 4 * lanes * column)
            shift = e.trunc(e.and_(first_bit, I64(31)), I32)
            pieces.append((e.lshr(words, e.splat(shift, lanes)), width))
        if self.form.grid and self.form.grid.even_signs:
            signs = self.word(block, self.form.bits - 1, column)
            pieces.append((e.lshr(signs, self.ints(EVEN_SIGN_BITS)), 32 - EVEN_SIGN_BITS))
        tag, _ = pieces.pop()
        for piece, width in reversed(pieces):
            tag = e.or_(e.shl(tag, self.ints(width)), self._bits(piece, 0, width))
        return tag

    def _grid_nibbles(self, grid: Grid, block: Value, run: int, column: int) -> Value:
        """The 4-bit codes of inputs 8 * run onwards, in the order of `Grid.entries`."""
        e = self.e
        signs = self.word(block, self.form.bits - 1, column)
        if grid.even_signs:
            signs = self._bits(signs, 0, EVEN_SIGN_BITS)
            signs = e.xor(signs, e.shl(signs, self.ints(4)))
        nibbles = self._move(signs, run, 3, 0x88 * _EACH_BYTE)
        run_entries = 8 // grid.entry_size
        for half in range(run_entries):
            entries = self._grid_entries(grid, block, run * run_entries + half, column)
            nibbles = e.or_(nibbles, e.shl(entries, self.ints(4 * half)))
        return nibbles

    def _grid_entries(self, grid: Grid, block: Value, entry: int, column: int) -> Value:
        word, byte = divmod(entry, 4)
        if not (self.isa.x86 and gathers_fast()):
            return self._once(self._stored_indices, grid, block)[word, column].entries(byte)
        index = self._bits(self.word(block, word, column), 8 * byte, 8)
        if high_bits := grid.index_bits - 8:
            first_bit = self.form.subscale_bits + entry * high_bits
            index = self.e.or_(index, self._move(self._tag(block, column), first_bit, 8, 2**high_bits - 1 << 8))
        return grid_lookup.gather(self.e, grid, index)

    def _stored_indices(self, grid: Grid, block: Value) -> dict[tuple[int, int], grid_lookup.StoredIndices]:
        """By word and column. They are stored all at once, since a load soon after its store has to wait."""
        e = self.e
        words = e.index(self.words, block, self.block_bytes)
        width = 4 * (grid.index_bits - 8)  # of the high bits of a word's indices
        indices = {}
        for column, word in itertools.product(range(PANEL // self.isa.lanes), range(8 // grid.entry_size)):
            low_bytes = e.add(words, I64(word * WORD_ROW + 4 * self.isa.lanes * column))
            first_bit = self.form.subscale_bits + word * width
            high_bits = self._bits(self._tag(block, column), first_bit, width) if width else None
            indices[word, column] = grid_lookup.StoredIndices(e, grid, self.isa, low_bytes, high_bits)
        return indices

    def _small_floats(self, words: Value, bit: int) -> Value:
        """The fp4 or fp8 codes at this bit of both halves of each word, as float16."""
        e = self.e
        bits = self.form.bits
        shorts = Vec(I16, 2 * self.isa.lanes)
        gap = 5 - self.form.exponent_bits  # between the sign and the exponent
        at_top = e.shl(e.bitcast(words, shorts), shorts(16 - bits - bit))
        magnitude_mask = 2 ** (bits - 1) - 1 << 16 - bits - gap
        return e.and_(e.ashr(at_top, shorts(gap)), shorts(magnitude_mask - 0x8000))

    def _from_fp16(self, halves: Value) -> Value:
        e = self.e
        ints = self.ints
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
        e = reader.e
        form = reader.form
        self._e = e
        self._level = level
        scale_lines = 2 if form.minimums or sum(form.tag_planes) > 12 else 1 if form.quantized else 0
        self._lines = form.bits * BLOCK * PANEL // 8 // 64 + scale_lines  # a block has at most so many
        self._stride = e.udiv(reader.nbytes, steps)
        self._gap = e.ceil_div(self._stride, self._lines)
        self._next = e.variable(start)

    def step(self) -> None:
        address = self._e.advance(self._next, self._stride)
        for line in range(self._lines):
            self._e.prefetch(self._e.index(address, I64(line), self._gap), self._level)


class SpreadPrefetcher:
    """Requests `nbytes` from `start` on, evenly over `steps` calls of `step`, however many those are."""

    _BURST_LINES = 3

    def __init__(self, e: Emitter, start: Value, nbytes: Value, steps: Value) -> None:
        self._e = e
        self._step_bytes = e.ceil_div(nbytes, steps)
        self._next_line = e.variable(start)
        self._due = e.variable(start)

    def step(self) -> None:
        e = self._e
        e.advance(self._due, self._step_bytes)
        with e.loop_while(lambda: e.icmp_signed("<", e.load(self._next_line), e.load(self._due))):
            line = e.advance(self._next_line, I64(self._BURST_LINES * CACHE_LINE))
            for index in range(self._BURST_LINES):
                e.prefetch(e.add(line, I64(index * CACHE_LINE)), level=2)
