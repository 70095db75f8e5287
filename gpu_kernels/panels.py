"""Reads the parts of packed panels other than their words: scales, zero points, factors and biases.

`panels` are int32 pointers to the start of each output's panel, and `columns` are the outputs' places in it.
"""

import triton
import triton.language as tl


@triton.jit
def _item(panels: tl.tensor, columns: tl.tensor, BYTES: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """In the low bits of an int32. Triton pipelines no load of under 32 bits, so with WORDS its neighbours come too."""
    if WORDS:
        found = tl.load(panels + columns // (4 // BYTES)) >> (columns % (4 // BYTES) * (8 * BYTES))
    else:
        kind: tl.constexpr = tl.int8 if BYTES == 1 else tl.int16 if BYTES == 2 else tl.int32
        found = tl.load(panels.to(tl.pointer_type(kind)) + columns).to(tl.int32)
    return found


@triton.jit
def raw_scales(
    panels: tl.tensor, columns: tl.tensor, group: tl.tensor, FORM: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    return _item(panels + group * (FORM.group_bytes // 4), columns, FORM.scale_bytes, WORDS)


@triton.jit
def scales(bits: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Float32, from `raw_scales`."""
    if FORM.scale == "float32":
        found = bits.to(tl.float32, bitcast=True)
    elif FORM.scale == "bfloat16":
        found = (bits << 16).to(tl.float32, bitcast=True)
    elif FORM.scale == "float16":
        found = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORM.scale == "e8m0":
        found = ((bits & 255) << 23).to(tl.float32, bitcast=True)
    else:
        found = (((bits << 24) >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    return found


@triton.jit
def zeros(
    panels: tl.tensor, columns: tl.tensor, group: tl.tensor, FORM: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    return _item(panels + (group * (FORM.group_bytes // 4) + 8 * FORM.scale_bytes), columns, 1, WORDS) & 255


@triton.jit
def finish(sums: tl.tensor, panels: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.format.factored:
        sums *= tl.load(panels + LAYOUT.factors_offset // 4 + columns).to(tl.float32, bitcast=True)
    if LAYOUT.biased:
        sums += tl.load(panels + LAYOUT.biases_offset // 4 + columns).to(tl.float32, bitcast=True)
    return sums


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """See `Activation` in cpu_kernels/layout.py. A NaN passes every limit."""
    if KIND.gate_limit < 1e38:
        gate = tl.where(gate > KIND.gate_limit, KIND.gate_limit, gate)
    if KIND.normal:
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.5**0.5)
    elif KIND.cubic != 0:
        gate /= 1 + tl.exp(gate * (-KIND.slope - KIND.cubic * gate * gate))
    else:
        gate /= 1 + tl.exp(gate * -KIND.slope)
    if KIND.limit < 1e38:
        gate = tl.where(gate > KIND.limit, KIND.limit, gate)
    if KIND.up_limit < 1e38:
        up = tl.where(up > KIND.up_limit, KIND.up_limit, tl.where(up < -KIND.up_limit, -KIND.up_limit, up))
    if KIND.up_offset != 0:
        up += KIND.up_offset
    return gate * up
