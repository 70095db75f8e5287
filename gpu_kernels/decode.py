"""Turns packed words (see cpu_kernels/layout.py) into tensor-core operands, in registers."""

from typing import Any

import triton
import triton.language as tl


@triton.constexpr_function
def _both(half: int) -> int:
    return half * 0x10001


@triton.constexpr_function
def _integer_assembly(bits: int, shift: int, bfloat16: bool, kind: str) -> str:
    """Set two codes as the mantissas of a power of two, and subtract that power and their offset."""
    mask = (1 << bits) - 1
    if not bfloat16:
        power, offset = 0x6400, f"mov.b32 b, {_both(0xE400 + (1 << (bits - 1)))};"
    elif bits == 4:
        power, offset = 0x4300, "mov.b32 b, 0xC308C308;"
    else:  # seven bits fit the mantissa; the eighth chooses between subtracting 256 and 128
        power, mask, offset = 0x4300, 0x7F, "lop3.b32 b, a, 0x00800080, 0xC380C380, 0x6A;"
    return f"""
        shr.u32 a, $2, {shift};
        {offset}
        lop3.b32 a, a, {_both(mask)}, {_both(power)}, 0xEA;
        fma.rn.{kind} a, a, one, b;"""


@triton.constexpr_function
def _float_assembly(form: Any, shift: int, bfloat16: bool, kind: str) -> str:
    """Move two codes' fields into place, and correct their exponents' bias, but for `unit`."""
    exponent_bits, top = 8 if bfloat16 else 5, 16 - form.bits
    gap, bias = exponent_bits - form.exponent_bits, 2 ** (exponent_bits - 1) - 1
    move = top - gap - shift
    correction = (2 * bias - 2 ** (form.exponent_bits - 1) + 1) << (15 - exponent_bits)
    return (
        f"""
        {"shl.b32" if move > 0 else "shr.u32"} a, $2, {abs(move)};
        and.b32 a, a, {_both(2 ** (form.bits - 1) - 1 << top - gap)};
        shl.b32 b, $2, {top - shift};
        lop3.b32 a, b, 0x80008000, a, 0xEA;
        """
        + f"mov.b32 b, {_both(correction)}; fma.rn.{kind} a, a, b, zero;" * (bfloat16 or form.bits == 4)
    )


@triton.constexpr_function
def unit(form: Any, dtype: Any) -> float:
    """What decoded weights are still to be multiplied by. It keeps the scales of fp8 within float16's range."""
    return 256.0 if form.element == "fp8" and dtype == tl.float16 else 1.0


@triton.constexpr_function
def _assembly(form: Any, index: int, bfloat16: bool, scaled: bool) -> str:
    kind, shift = "bf16x2" if bfloat16 else "f16x2", form.shifts[index]
    steps = (
        _integer_assembly(form.bits, shift, bfloat16, kind)
        if form.integer
        else _float_assembly(form, shift, bfloat16, kind)
    )
    steps += f"mov.b32 b, {{$4, $4}}; fma.rn.{kind} a, a, one, b;" * form.zeros
    steps += f"mov.b32 b, {{$3, $3}}; fma.rn.{kind} a, a, b, zero;" * scaled
    return f"""{{
        .reg .b32 a, b, one, zero;
        mov.b32 one, {_both(0x3F80 if bfloat16 else 0x3C00)};
        mov.b32 zero, 0x80008000;
        {steps}
        mov.b32 {{$0, $1}}, a;
    }}"""


@triton.constexpr_function
def shift(form: Any, index: int) -> int:
    return form.shifts[index]


@triton.jit
def tiny_floats(words: tl.tensor, FORM: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    """The fp4 or fp8 codes at BIT as float32, with their exponents as they are: 2^-126 or 2^-120 times too small."""
    GAP: tl.constexpr = 8 - FORM.exponent_bits
    MASK: tl.constexpr = ((2 ** (FORM.bits - 1) - 1) << (32 - FORM.bits - GAP)) - 2**31
    return (((words << (32 - FORM.bits - BIT)) >> GAP) & MASK).to(tl.float32, bitcast=True)


@triton.jit
def _plain(words: tl.tensor, TYPE: tl.constexpr, FORM: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    if FORM.integer:
        values = ((words >> BIT) & (2**FORM.bits - 1)) - 2 ** (FORM.bits - 1)
    else:
        values = tiny_floats(words, FORM, BIT) * (2.0 ** (128 - 2 ** (FORM.exponent_bits - 1)) / unit(FORM, TYPE))
    return values.to(TYPE)


@triton.jit
def _pair(
    words: tl.tensor, scales: tl.tensor, offsets: tl.tensor, TYPE: tl.constexpr, FORM: tl.constexpr,
    INDEX: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pair INDEX of each word, along a new last axis."""
    ASSEMBLY: tl.constexpr = _assembly(FORM, INDEX, tl.bfloat16 == TYPE, scales is not None)
    if not NATIVE:
        low, high = _plain(words, TYPE, FORM, shift(FORM, INDEX)), _plain(words, TYPE, FORM, shift(FORM, INDEX) + 16)
        if FORM.zeros:
            low, high = low + offsets, high + offsets
        if scales is not None:
            low, high = low * scales, high * scales
    elif FORM.zeros:
        operands = [words, offsets if scales is None else scales, offsets]
        low, high = tl.inline_asm_elementwise(ASSEMBLY, "=h,=h,r,h,h", operands, (TYPE.value, TYPE.value), True, 1)
    elif scales is None:
        low, high = tl.inline_asm_elementwise(ASSEMBLY, "=h,=h,r", [words], (TYPE.value, TYPE.value), True, 1)
    else:
        low, high = tl.inline_asm_elementwise(ASSEMBLY, "=h,=h,r,h", [words, scales], (TYPE.value, TYPE.value), True, 1)
    return tl.join(low, high)


@triton.jit
def codes(
    words: tl.tensor, scales: tl.tensor, later_scales: tl.tensor, offsets: tl.tensor, TYPE: tl.constexpr,
    FORM: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """16-bit weights [outputs, inputs] from words [outputs, inputs * bits / 128, 4]. Others are so too, or None.

    later_scales  of each block's last 16 inputs
    offsets       2^(bits - 1) less the zero points
    """
    first, second = (
        _pair(words, scales, offsets, TYPE, FORM, 0, NATIVE),
        _pair(words, scales, offsets, TYPE, FORM, 1, NATIVE),
    )
    if FORM.bits == 4:
        third = _pair(words, later_scales, offsets, TYPE, FORM, 2, NATIVE)
        fourth = _pair(words, later_scales, offsets, TYPE, FORM, 3, NATIVE)
        ordered = tl.join(tl.join(first, third), tl.join(second, fourth)).permute(0, 1, 4, 5, 2, 3)
    else:
        ordered = tl.join(first, second).permute(0, 1, 4, 2, 3)
    return ordered.reshape(words.shape[0], words.shape[1] * 128 // FORM.bits)


@triton.jit
def floats(words: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Weights [outputs, inputs] from words [outputs, any, 4]."""
    if FORM.element == "float32":
        values = words.to(tl.float32, bitcast=True).reshape(words.shape[0], words.shape[1] * 4)
    else:
        halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).reshape(words.shape[0], words.shape[1] * 8)
        values = halves.to(tl.bfloat16 if FORM.element == "bfloat16" else tl.float16, bitcast=True)
    return values


@triton.jit
def _widened(nibbles: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Four int4 codes, one to a byte, as int8 times 16, or as fp8 times 2^-9: its first 16 values are evenly spaced."""
    if tl.int8 == TYPE:
        return (nibbles << 4) ^ -0x7F7F7F80
    else:
        negative = (~nibbles >> 3) & 0x01010101
        return (((nibbles & 0x07070707) ^ (negative * 7)) + negative) | (negative << 7)


@triton.jit
def octets(words: tl.tensor, TYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """8-bit weights [outputs, inputs], with the inputs in the order that `inputs.quantize` gives them."""
    if FORM.bits == 4:
        low, high = _widened(words & 0x0F0F0F0F, TYPE), _widened((words >> 4) & 0x0F0F0F0F, TYPE)
        words = tl.join(low, high).permute(0, 1, 3, 2)
    elif FORM.integer:
        words ^= -0x7F7F7F80
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(words.shape[0], 4 * words.numel // words.shape[0]).to(TYPE, bitcast=True)


@triton.constexpr_function
def octet_unit(form: Any, dtype: Any) -> float:
    return 1.0 if form.bits == 8 else 1 / 16 if dtype == tl.int8 else 512.0
