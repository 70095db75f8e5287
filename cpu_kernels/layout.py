"""The one packed weight layout, which vector units, AMX tiles and GPU tensor cores all read in place.

A matrix is a run of panels, each holding 32 outputs:

    scales  [groups, 32]                 absent for float weights
    words   [inputs * bits / 32, 32]     int32; one column an output

Inputs come in blocks of 32. With P = 16 / bits, word 4a + t of a block holds input 8(aP + i) + 2t + h at bit
bits * i + 16h, for i < P and h < 2. So one shift and mask yields two neighbouring inputs in the halves of a word, which
is the operand form of both AMX and tensor cores. 16-bit and 32-bit weights keep their natural order. An integer weight
is (code - 2^(bits - 1)) * scale. Outputs and inputs are padded with zero bytes to multiples of 32.
"""

from dataclasses import dataclass

PANEL = 32  # outputs in a panel
BLOCK = 32  # inputs in a block
BITS = {"int4": 4, "int8": 8, "bfloat16": 16, "float16": 16, "float32": 32}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Format:
    element: str  # a key of BITS
    group: int = 0  # inputs that share a scale: a multiple of 32, or 0 for a whole row
    scale: str = "bfloat16"

    @property
    def bits(self) -> int:
        return BITS[self.element]

    @property
    def quantized(self) -> bool:
        return self.element.startswith("int")

    @property
    def scale_bytes(self) -> int:
        return BITS[self.scale] // 8 if self.quantized else 0

    def __str__(self) -> str:
        if not self.quantized:
            return self.element
        return f"{self.element} in groups of {self.group}" if self.group else f"{self.element} per channel"

    def position(self, index: int) -> tuple[int, int]:
        """The word of a block, and the bit in it, where input `index` of that block starts."""
        if self.bits == 32:
            return index, 0
        a, i = divmod(index // 8, 16 // self.bits)
        return 4 * a + index % 8 // 2, self.bits * i + 16 * (index % 2)


@dataclass(frozen=True)
class Layout:
    """The sizes of one packed matrix."""

    format: Format
    outputs: int
    inputs: int

    @property
    def panels(self) -> int:
        return ceil_div(self.outputs, PANEL)

    @property
    def blocks(self) -> int:
        return ceil_div(self.inputs, BLOCK)

    @property
    def group_blocks(self) -> int:
        return self.format.group // BLOCK or self.blocks

    @property
    def groups(self) -> int:
        return ceil_div(self.blocks, self.group_blocks)

    @property
    def scale_bytes(self) -> int:
        """Where a panel's words begin."""
        return self.groups * PANEL * self.format.scale_bytes

    @property
    def panel_bytes(self) -> int:
        return self.scale_bytes + self.blocks * BLOCK * PANEL * self.format.bits // 8

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes


@dataclass(frozen=True)
class ExpertLayout:
    """One expert: gate and up panels in turn, so that a task reads a matching pair as one run, then down panels."""

    hidden: int
    inner: int
    up_format: Format  # of gate and up
    down_format: Format

    @property
    def up(self) -> Layout:
        """Of gate, and of up."""
        return Layout(self.up_format, self.inner, self.hidden)

    @property
    def down(self) -> Layout:
        return Layout(self.down_format, self.hidden, self.inner)

    @property
    def down_offset(self) -> int:
        return 2 * self.up.nbytes

    @property
    def nbytes(self) -> int:
        return self.down_offset + self.down.nbytes
