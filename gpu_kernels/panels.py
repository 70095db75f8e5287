"""A packed matrix as the matmul kernels take it, and readers of its scales, zero points, factors and biases.

In the readers, `panels` are int32 pointers to the start of each output's panel, and `columns` are the outputs' places
in it. cpu_kernels/layout.py describes the layout.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import constants


class PackedMatrix(NamedTuple):
    """One matrix, or that of every expert in a run of slots, and what becomes of its product."""

    layout: Any
    words: Tensor  # int32, from the first panel on: [any] or [slots, any]
    panel_bytes: int  # from one panel to the next
    sides: int = 1  # 2 if its panels are those of gate and of up in turn
    activation: Any = None  # with one side, this matrix is up, and the output already holds gate's product
    own_gate: bool = False  # or there is no gate, and this matrix's product serves as both

    def constants(self) -> dict[str, Any]:
        """Keywords for a kernel."""
        return {
            "LAYOUT": constants(self.layout),
            "SLOT_WORDS": self.words.stride(0) if self.words.ndim == 2 else 0,
            "PANEL_WORDS": self.panel_bytes // 4,
            "SIDES": self.sides,
            "ACTIVATION": constants(self.activation),
            "OWN_GATE": self.own_gate,
        }


@triton.jit
def as_loaded(numbers: tl.tensor) -> tl.tensor:
    """These numbers, which are not negative, from a load that is always masked.

    Triton decodes in the tensor cores' layout only if all that the weights depend on is loaded or constant. Otherwise
    they pass through shared memory, which makes a matmul several times slower.
    """
    nowhere = numbers.to(tl.int64).to(tl.pointer_type(tl.int32))
    return tl.load(nowhere, mask=numbers < 0, other=numbers)


@triton.jit
def in_one_thread(words: tl.tuple) -> tl.tensor:
    """[outputs, any, 4], from four words [outputs, any, 1] that stay in one thread.

    Without wgmma, Triton passes decoded weights through shared memory. A thread then writes them 16 bytes at a time,
    and meets no bank conflicts.
    """
    joined = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3]))
    return joined.reshape(words[0].shape[0], words[0].shape[1], 4)


@triton.jit
def _load_item(items: tl.tensor, columns: tl.tensor, BYTES: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """In the low bits of an int32. Triton pipelines no load of under 32 bits, so with WORDS its neighbours come too."""
    if WORDS:
        bits = tl.load(items + columns // (4 // BYTES)) >> as_loaded(columns % (4 // BYTES) * (8 * BYTES))
    else:
        TYPE: tl.constexpr = tl.int8 if BYTES == 1 else tl.int16 if BYTES == 2 else tl.int32
        bits = tl.load(items.to(tl.pointer_type(TYPE)) + columns).to(tl.int32)
    return bits


@triton.jit
def load_scale_bits(
    panels: tl.tensor, columns: tl.tensor, group: tl.tensor, FORM: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    return _load_item(panels + group * (FORM.group_bytes // 4), columns, FORM.scale_bytes, WORDS)


@triton.jit
def load_minimum_bits(
    panels: tl.tensor, columns: tl.tensor, group: tl.tensor, FORM: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    return load_scale_bits(panels + 8 * FORM.scale_bytes, columns, group, FORM, WORDS)


@triton.jit
def load_zeros(
    panels: tl.tensor, columns: tl.tensor, group: tl.tensor, FORM: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    return _load_item(panels + (group * (FORM.group_bytes // 4) + 8 * FORM.scale_bytes), columns, 1, WORDS) & 255


@triton.jit
def to_scales(bits: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Float32, from the bits of scales or of minimums."""
    if FORM.scale == "float32":
        scales = bits.to(tl.float32, bitcast=True)
    elif FORM.scale == "bfloat16":
        scales = (bits << 16).to(tl.float32, bitcast=True)
    elif FORM.scale == "float16":
        scales = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORM.scale == "e8m0":
        scales = ((bits & 255) << 23).to(tl.float32, bitcast=True)
    else:  # e4m3: move its fields into place, and correct the exponent's bias
        scales = (((bits << 24) >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    return scales


@triton.jit
def apply_factors_and_biases(sums: tl.tensor, panels: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.format.factored:
        sums *= tl.load(panels + LAYOUT.factors_offset // 4 + columns).to(tl.float32, bitcast=True)
    if LAYOUT.biased:
        sums += tl.load(panels + LAYOUT.biases_offset // 4 + columns).to(tl.float32, bitcast=True)
    return sums


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(x / CAP)."""
    return CAP - 2 * CAP / (1 + tl.exp(x * (2 / CAP)))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """See `Activation` in cpu_kernels/layout.py. A NaN passes every limit."""
    if KIND.gate_limit < 1e38:
        gate = tl.where(gate > KIND.gate_limit, KIND.gate_limit, gate)
    if KIND.gate_cap != 0:
        gate = _soft_cap(gate, KIND.gate_cap) / (1 + tl.exp(gate * -KIND.slope))
        up = _soft_cap(up, KIND.up_cap)
    elif KIND.normal:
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
