"""Decodes the composite formats of cpu_kernels/layout.py (most GGUF types) to quads of byte codes, in registers.

A strand is a quarter of a block: quads 2t and 2t + 1, which is what one thread gives a tensor core. Block and strand
numbers may be tensors, which broadcast against the outputs.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from gpu_kernels import decode, panels


@functools.cache
def grid_table(form: Any, device: torch.device) -> torch.Tensor | None:
    """The entries of a format's grid on the device, if it has one."""
    return torch.from_numpy(form.grid.entries()).to(device) if form.grid else None


@triton.constexpr_function
def _width(planes: tuple[int, ...], index: int) -> int:
    return planes[index] if index < len(planes) else 0


@triton.jit
def load_header(
    starts: tl.tensor, columns: tl.tensor, block: tl.tensor, LAYOUT: tl.constexpr, WORDS: tl.constexpr
) -> tuple:
    """What scales a block, as loaded: a scale, a minimum, and a word of each plane of tags.

    Those that a format lacks repeat the scale. The tuple has no names, since Triton 3.6 loses them within other tuples.
    """
    FORM: tl.constexpr = LAYOUT.format
    LOW_WIDTH: tl.constexpr = _width(FORM.tag_planes, 0)
    HIGH_WIDTH: tl.constexpr = _width(FORM.tag_planes, 1)
    group = block // LAYOUT.group_blocks
    scale = panels.load_scale_bits(starts, columns, group, FORM, WORDS)
    minimum = panels.load_minimum_bits(starts, columns, group, FORM, WORDS) if FORM.minimums else scale
    tags = starts + LAYOUT.tags_offset // 4 + columns
    low_tags = tl.load(tags + (block * LOW_WIDTH >> 5) * 32) if LOW_WIDTH else scale
    high_tags = tl.load(tags + (_width(LAYOUT.tag_rows, 0) + (block * HIGH_WIDTH >> 5)) * 32) if HIGH_WIDTH else scale
    return scale, minimum, low_tags, high_tags


@triton.jit
def load_strand(
    starts: tl.tensor, columns: tl.tensor, block: tl.tensor, strand: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The words that hold a strand: of the low and of the high bit plane, or of a grid's indices and signs."""
    FORM: tl.constexpr = LAYOUT.format
    LOW_WORDS: tl.constexpr = FORM.bits - 1 if FORM.grid is not None else _width(FORM.planes, 0)
    HIGH_WORDS: tl.constexpr = FORM.bits - LOW_WORDS
    words = starts + LAYOUT.words_offset // 4 + columns + block * (32 * FORM.bits)
    low = tl.load(words + strand * LOW_WORDS // 4 * 32)
    if HIGH_WORDS == 0:
        high = low
    elif HIGH_WORDS == 1:
        high = tl.load(words + LOW_WORDS * 32)
    else:
        high = tl.load(words + (LOW_WORDS + strand * HIGH_WORDS // 4) * 32)
    return low, high


@triton.jit
def to_tag(header: tl.tuple, signs: tl.tensor, block: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A block's tag in the low bits. The bits above it are arbitrary. `signs` is the high word of any strand."""
    LOW_WIDTH: tl.constexpr = _width(FORM.tag_planes, 0)
    HIGH_WIDTH: tl.constexpr = _width(FORM.tag_planes, 1)
    _, _, low_tags, high_tags = header
    tag = (low_tags >> (block * LOW_WIDTH & 31)) & (2**LOW_WIDTH - 1)
    if HIGH_WIDTH:
        tag |= high_tags >> (block * HIGH_WIDTH & 31) << LOW_WIDTH
    if FORM.grid is not None and FORM.grid.even_signs:
        tag |= signs >> 28 << LOW_WIDTH
    return tag


@triton.jit
def scale_and_minimum(
    header: tl.tuple, tag: tl.tensor, part: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In float32, for one part of a block: weight = code * scale - minimum. Any offset is in the minimum."""
    scale_bits, minimum_bits, _, _ = header
    scale = panels.to_scales(scale_bits, FORM)
    if FORM.subscales is not None:
        BITS: tl.constexpr = FORM.subscales.bits
        subscale = ((tag >> (part * BITS)) & (2**BITS - 1)).to(tl.float32)
        scale *= subscale * FORM.subscales.unit + FORM.subscales.addend
    if FORM.minimums:
        minimum = panels.to_scales(minimum_bits, FORM)
        if FORM.subscales is not None:
            minimum *= ((tag >> ((FORM.parts + part) * BITS)) & (2**BITS - 1)).to(tl.float32)
    else:
        minimum = scale * FORM.code_offset
    return scale, minimum


@triton.constexpr_function
def _has_table(form: Any) -> bool:
    return bool(form.table)


@triton.constexpr_function
def _table_word(form: Any, index: int) -> int:
    return int.from_bytes(bytes(form.table[4 * index : 4 * index + 4]), "little", signed=True)


@triton.constexpr_function
def _table_assembly(form: Any) -> str:
    """`prmt` looks up four nibbles among 8 bytes. So look in both halves of the table, and choose by the top bit."""
    words = [_table_word(form, index) % 2**32 for index in range(4)]
    look_up = f"""
        prmt.b32 a, {words[0]}, {words[1]}, index;
        prmt.b32 b, {words[2]}, {words[3]}, index;"""
    return f"""{{
        .reg .b32 a, b, index, choice, low, high;
        and.b32 index, $2, 0x77777777;
        shr.u32 choice, $2, 1;
        lop3.b32 choice, choice, 0x44444444, 0x32103210, 0xEA;
        {look_up}
        prmt.b32 low, a, b, choice;
        shr.u32 index, index, 16;
        shr.u32 choice, choice, 16;
        {look_up}
        prmt.b32 high, a, b, choice;
        prmt.b32 $0, low, high, 0x6420;
        prmt.b32 $1, low, high, 0x7531;
    }}"""


@triton.jit
def _plain_look_up(nibbles: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A quad from the low nibble of each byte."""
    quad = tl.zeros_like(nibbles)
    for byte in tl.static_range(4):
        code = (nibbles >> (8 * byte)) & 15
        low = tl.where(code % 8 < 4, _table_word(FORM, 0), _table_word(FORM, 1))
        high = tl.where(code % 8 < 4, _table_word(FORM, 2), _table_word(FORM, 3))
        quad |= ((tl.where(code < 8, low, high) >> (code % 4 * 8)) & 255) << (8 * byte)
    return quad


@triton.jit
def _gather(pointers: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Triton would give a `tl.load` a layout of its own, and pass the indices and results through shared memory."""
    if NATIVE:
        return tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [pointers], tl.int32, True, 1)
    else:
        return tl.load(pointers)


@triton.jit
def _grid_nibbles(
    indices: tl.tensor, signs: tl.tensor, tag: tl.tensor, strand: tl.tensor, grid: tl.tensor, FORM: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    ENTRIES: tl.constexpr = 8 // FORM.grid.entry_size  # in a strand
    HIGH_BITS: tl.constexpr = FORM.grid.index_bits - 8
    if FORM.grid.even_signs:
        signs &= 0x0FFFFFFF
        signs ^= signs << 4
    nibbles = (signs << (3 - strand)) & -0x77777778  # 0x88888888
    for half in tl.static_range(ENTRIES):
        entry = strand * ENTRIES + half
        index = (indices >> (entry % 4 * 8)) & 255
        if HIGH_BITS:
            index |= ((tag >> (FORM.subscale_bits + entry * HIGH_BITS)) & (2**HIGH_BITS - 1)) << 8
        nibbles |= _gather(grid + index, NATIVE) << (4 * half)
    return nibbles


@triton.jit
def _plane_quad(low: tl.tensor, high: tl.tensor, quad: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    LOW_WIDTH: tl.constexpr = _width(FORM.planes, 0)
    HIGH_WIDTH: tl.constexpr = _width(FORM.planes, 1)
    codes = (low >> (quad * LOW_WIDTH % 8)) & ((2**LOW_WIDTH - 1) * 0x01010101)
    if HIGH_WIDTH:
        codes |= (high >> (quad * HIGH_WIDTH % 8) << LOW_WIDTH) & (((2**HIGH_WIDTH - 1) << LOW_WIDTH) * 0x01010101)
    return codes


@triton.jit
def quads(
    low: tl.tensor, high: tl.tensor, tag: tl.tensor, strand: tl.tensor, grid: tl.tensor, FORM: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A strand's two quads, from the words of `load_strand`."""
    if FORM.grid is not None:
        low = _grid_nibbles(low, high, tag, strand, grid, FORM, NATIVE)
    if not _has_table(FORM):
        first = _plane_quad(low, high, 2 * strand, FORM)
        second = _plane_quad(low, high, 2 * strand + 1, FORM)
    elif NATIVE:
        first, second = tl.inline_asm_elementwise(
            _table_assembly(FORM), "=r,=r,r", [low], (tl.int32, tl.int32), True, 1
        )
    else:
        first = _plain_look_up(low, FORM)
        second = _plain_look_up(low >> 4, FORM)
    return first, second


@triton.constexpr_function
def _centre(form: Any) -> int:
    """Subtracted from codes before they are scaled in 16 bits, so that a scale's rounding meets small factors."""
    return 2 ** (form.bits - 1) if form.minimums else form.code_offset


@triton.constexpr_function
def _pair_assembly(form: Any, pair: int, bfloat16: bool) -> str:
    """The operands are a quad ($2), its scale ($3) and an addend ($4)."""
    steps = decode.integer_steps(form.largest_code.bit_length(), 8 * pair, _centre(form), bfloat16)
    steps += "mov.b32 b, {$3, $3}; mov.b32 c, {$4, $4};"
    steps += f"fma.rn.{'bf16x2' if bfloat16 else 'f16x2'} a, a, b, {'c' if form.minimums else 'zero'};"
    return decode.pair_assembly(steps, bfloat16)


@triton.jit
def _pair(
    quad: tl.tensor, scale: tl.tensor, addend: tl.tensor, FORM: tl.constexpr, PAIR: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """Bytes PAIR and PAIR + 2 of a quad as 16-bit weights, along a new last axis."""
    TYPE: tl.constexpr = scale.dtype
    if NATIVE:
        ASSEMBLY: tl.constexpr = _pair_assembly(FORM, PAIR, tl.bfloat16 == TYPE)
        operands = [quad, scale, addend]
        low, high = tl.inline_asm_elementwise(ASSEMBLY, "=h,=h,r,h,h", operands, (TYPE.value, TYPE.value), True, 1)
    else:
        low = (((quad >> (8 * PAIR)) & 255) - _centre(FORM)).to(TYPE) * scale
        high = (((quad >> (8 * PAIR + 16)) & 255) - _centre(FORM)).to(TYPE) * scale
        if FORM.minimums:
            low += addend
            high += addend
    return tl.join(low, high)


@triton.jit
def _pairs(
    quad: tl.tensor, header: tl.tuple, tag: tl.tensor, part: tl.tensor, TYPE: tl.constexpr, FORM: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    scale, minimum = scale_and_minimum(header, tag, part, FORM)
    addend = scale * _centre(FORM) - minimum if FORM.minimums else scale
    scale = tl.broadcast_to(scale.to(TYPE), quad.shape)
    addend = tl.broadcast_to(addend.to(TYPE), quad.shape)
    return _pair(quad, scale, addend, FORM, 0, NATIVE), _pair(quad, scale, addend, FORM, 1, NATIVE)


@triton.jit
def operand(
    starts: tl.tensor, columns: tl.tensor, first_block: tl.tensor, grid: tl.tensor,
    TYPE: tl.constexpr, LAYOUT: tl.constexpr, BLOCKS: tl.constexpr, NATIVE: tl.constexpr, WGMMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Scaled 16-bit weights [outputs, BLOCKS * 32], for vectors of the outputs' panels and columns."""
    FORM: tl.constexpr = LAYOUT.format
    starts = starts[:, None, None]
    columns = columns[:, None, None]
    block = first_block + tl.arange(0, BLOCKS)[None, :, None]
    strand = tl.arange(0, 4)[None, None, :]
    header = load_header(starts, columns, block, LAYOUT, True)
    if WGMMA and FORM.grid is None:  # a strand of a grid is not what a thread gives the tensor cores
        low, high = load_strand(starts, columns, block, strand, LAYOUT)
        block = panels.as_loaded(block)
        strand = panels.as_loaded(strand)
    else:
        strands = [load_strand(starts, columns, block, index, LAYOUT) for index in (0, 1, 2, 3)]
        low = panels.in_one_thread([words[0] for words in strands])
        high = panels.in_one_thread([words[1] for words in strands])
    tag = to_tag(header, high, block, FORM)
    first_quad, second_quad = quads(low, high, tag, strand, grid, FORM, NATIVE)
    if FORM.grid is not None:  # a strand is 8 inputs in a row
        first_part = strand // 2 if FORM.parts == 2 else 0
        second_part = first_part
    else:
        first_part = 0
        second_part = FORM.parts - 1
    first, second = _pairs(first_quad, header, tag, first_part, TYPE, FORM, NATIVE)
    third, fourth = _pairs(second_quad, header, tag, second_part, TYPE, FORM, NATIVE)
    weights = tl.join(tl.join(first, third), tl.join(second, fourth))  # [outputs, block, strand, half, quad, pair]
    weights = weights.permute(0, 1, 2, 4, 3, 5) if FORM.grid is not None else weights.permute(0, 1, 4, 5, 2, 3)
    return weights.reshape(starts.shape[0], BLOCKS * 32)
