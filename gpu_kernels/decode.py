"""Turns packed words (see cpu_kernels/layout.py) into tensor-core operands, in registers."""

import triton
import triton.language as tl


@triton.constexpr_function
def _pair_assembly(bits: int, shift: int, bfloat16: bool, scaled: bool) -> str:
    """Two codes at once: set them as the mantissas of a power of two, subtract that power and their offset, scale."""
    mask = (1 << bits) - 1
    if not bfloat16:
        power, offset = 0x6400, f"mov.b32 b, {(0xE400 + (1 << (bits - 1))) * 0x10001};"
    elif bits == 4:
        power, offset = 0x4300, "mov.b32 b, 0xC308C308;"
    else:  # seven bits fit the mantissa; the eighth chooses between subtracting 256 and 128
        power, mask, offset = 0x4300, 0x7F, "lop3.b32 b, a, 0x00800080, 0xC380C380, 0x6A;"
    kind, one = ("bf16x2", 0x3F803F80) if bfloat16 else ("f16x2", 0x3C003C00)
    scaling = f"mov.b32 b, {{$3, $3}}; mov.b32 c, 0x80008000; fma.rn.{kind} a, a, b, c;" if scaled else ""
    return f"""{{
        .reg .b32 a, b, c;
        shr.u32 a, $2, {shift};
        {offset}
        lop3.b32 a, a, {mask * 0x10001}, {power * 0x10001}, 0xEA;
        mov.b32 c, {one};
        fma.rn.{kind} a, a, c, b;
        {scaling}
        mov.b32 {{$0, $1}}, a;
    }}"""


@triton.jit
def _pair(
    words: tl.tensor,
    scales: tl.tensor,
    TYPE: tl.constexpr,
    BITS: tl.constexpr,
    INDEX: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Pair INDEX of each word, along a new last axis."""
    ASSEMBLY: tl.constexpr = _pair_assembly(BITS, BITS * INDEX, tl.bfloat16 == TYPE, scales is not None)
    if not NATIVE:
        low = (((words >> (BITS * INDEX)) & (2**BITS - 1)) - 2 ** (BITS - 1)).to(TYPE)
        high = (((words >> (BITS * INDEX + 16)) & (2**BITS - 1)) - 2 ** (BITS - 1)).to(TYPE)
        if scales is not None:
            low, high = low * scales, high * scales
    elif scales is None:
        low, high = tl.inline_asm_elementwise(ASSEMBLY, "=h,=h,r", [words], (TYPE.value, TYPE.value), True, 1)
    else:
        low, high = tl.inline_asm_elementwise(
            ASSEMBLY, "=h,=h,r,h", [words, scales], (scales.dtype, scales.dtype), True, 1
        )
    return tl.join(low, high)


@triton.jit
def integers(
    words: tl.tensor, scales: tl.tensor, TYPE: tl.constexpr, BITS: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """Weights [outputs, inputs] from words and, unless None, their scales, both [outputs, inputs * BITS / 128, 4]."""
    first, second = _pair(words, scales, TYPE, BITS, 0, NATIVE), _pair(words, scales, TYPE, BITS, 1, NATIVE)
    if BITS == 4:
        third, fourth = _pair(words, scales, TYPE, BITS, 2, NATIVE), _pair(words, scales, TYPE, BITS, 3, NATIVE)
        ordered = tl.join(tl.join(first, third), tl.join(second, fourth)).permute(0, 1, 4, 5, 2, 3)
    else:
        ordered = tl.join(first, second).permute(0, 1, 4, 2, 3)
    return ordered.reshape(words.shape[0], words.shape[1] * 128 // BITS)


@triton.jit
def floats(words: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Weights [outputs, inputs] from words [outputs, any, 4]."""
    if ELEMENT == "float32":
        values = words.to(tl.float32, bitcast=True).reshape(words.shape[0], words.shape[1] * 4)
    else:
        halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).reshape(words.shape[0], words.shape[1] * 8)
        values = halves.to(tl.bfloat16 if ELEMENT == "bfloat16" else tl.float16, bitcast=True)
    return values
