"""The one packed weight layout, which vector units, AMX tiles and GPU tensor cores all read in place.

A matrix is a run of panels, each holding 32 outputs:

    groups   [groups]                  32 scales and then, if the format has them, 32 zero points of a byte each or 32
                                       minimums. Absent for float weights, and padded to 64 bytes
    tags     [any, 32]                 int32, if the format has subscales; one column an output
    words    [inputs * bits / 32, 32]  int32; one column an output
    factors  [32]                      float32, if the scales are e4m3: they multiply the sums
    biases   [32]                      float32, if the matrix has them

Inputs come in blocks of 32. With P = 16 / bits, word 4a + t of a block holds input 8(aP + i) + 2t + h in half h, for
i < P and h < 2, at the place that `Format.shifts` gives for i. So one shift and mask yields two neighbouring inputs,
which is the operand form of both AMX and tensor cores. 16-bit and 32-bit weights keep their natural order. An integer
weight is (code - zero point) * scale, with 2^(bits - 1) where there are no zero points. Outputs and inputs are padded
with zero bytes to multiples of 32.

Seen byte by byte, a block is 8 quads. A quad is the codes of 4 inputs, one in each byte of a word, which is the operand
form of VNNI. Composite formats (most GGUF types) decode to quads too, and add any of these to the above:

    bit planes  Codes of 2, 3, 5 or 6 bits are cut into planes of 1, 2 or 4, which follow each other in a block's words.
                Each word of a plane of width w holds 8 / w quads, lowest bits first
    a table     of the 16 values that codes stand for
    a grid      A block's words are the low bytes of its indices, and then its signs: bit 8j + 4h + t is that of input
                8t + 4h + j. Even signs are stored as 28 bits p, and are p ^ (p << 4)
    minimums    A weight is code * scale - minimum
    subscales   Small integers, each for 16 or 32 inputs, multiply a group's scale and minimum

A block's tag holds its subscales, then its subminimums, then the high bits of its grid indices. Tags too are cut into
planes, each a run of whole words. The 4 bits that even signs leave free in their word are the top of the tag.

In an ordered format (act-order), the inputs are sorted by group. The panels are followed by that order, as int32.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from cpu_kernels.elements import ELEMENTS, Grid

PANEL = 32  # outputs in a panel
BLOCK = 32  # inputs in a block
QUADS = BLOCK // 4  # in a block
WORD_ROW = 4 * PANEL  # bytes from one word of an output to its next
EVEN_SIGN_BITS = 28  # that the signs of a block take, if they are even
NO_LIMIT = 3e38
_SCALE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "e8m0": 1, "e4m3": 1}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class BitField(NamedTuple):
    """Where some bits of a quad's codes lie in each byte of one of a block's words."""

    word: int
    shift: int
    width: int
    code_shift: int  # where they belong in the code


@dataclass(frozen=True)
class Subscales:
    """The second level of GGUF's K and IQ scales: scale * (subscale - offset) * unit, and minimum * its own."""

    group: int  # inputs that share one: 16 or 32
    bits: int
    offset: float = 0.0
    unit: float = 1.0

    @property
    def addend(self) -> float:
        """To subscale * unit."""
        return -self.offset * self.unit


@dataclass(frozen=True)
class Format:
    """How the weights of a matrix are coded and scaled."""

    element: str  # a key of ELEMENTS
    group: int = 0  # inputs that share a scale: a multiple of 32, 16 for fp4, or 0 for a whole row
    scale: str = "bfloat16"  # the name of a torch float, e8m0 or e4m3
    zeros: bool = False
    ordered: bool = False
    activations: str = ""  # int8 or fp8, if the checkpoint is made for inputs of that type
    minimums: bool = False  # of the type of the scales
    subscales: Subscales | None = None
    name: str = field(default="", compare=False)  # what users call it, if not what `__str__` would

    @property
    def bits(self) -> int:
        """Of a code, which is also the number of words in a block. A grid's fraction of a bit is in the tags."""
        return ELEMENTS[self.element].bits

    @property
    def quantized(self) -> bool:
        return self.bits <= 8

    @property
    def integer(self) -> bool:
        return self.element.startswith("int")

    @property
    def exponent_bits(self) -> int:
        return ELEMENTS[self.element].exponent_bits

    @property
    def composite(self) -> bool:
        """Whether a weight takes more than one int4, int8, fp4 or fp8 code, a zero point and a scale."""
        simple_codes = self.element in ("int4", "int8", "fp4", "fp8")
        return self.quantized and (not simple_codes or self.minimums or self.subscales is not None)

    @property
    def planes(self) -> tuple[int, ...]:
        return ELEMENTS[self.element].planes

    @property
    def table(self) -> tuple[int, ...]:
        return ELEMENTS[self.element].table

    @property
    def grid(self) -> Grid | None:
        return ELEMENTS[self.element].grid

    @property
    def byte_coded(self) -> bool:
        """Whether weights decode to unsigned bytes: (code - code_offset) * code_unit * scale - minimum."""
        return self.integer or bool(self.table)

    @property
    def code_offset(self) -> int:
        """The code of zero, unless the format has zero points."""
        return 0 if self.minimums else ELEMENTS[self.element].offset

    @property
    def code_unit(self) -> float:
        return ELEMENTS[self.element].unit

    @property
    def largest_code(self) -> int:
        return max(self.table, default=2**self.bits - 1)

    @property
    def scale_bytes(self) -> int:
        return _SCALE_BYTES[self.scale] if self.quantized else 0

    @property
    def group_bytes(self) -> int:
        zero_bytes = 1 if self.zeros else 0
        minimum_bytes = self.scale_bytes if self.minimums else 0
        return PANEL * (self.scale_bytes + zero_bytes + minimum_bytes)

    @property
    def block_groups(self) -> int:
        """Groups that a block touches."""
        return 2 if self.group == BLOCK // 2 else 1

    @property
    def parts(self) -> int:
        """Runs of inputs in a block that are scaled apart."""
        return BLOCK // self.subscales.group if self.subscales else self.block_groups

    @property
    def factored(self) -> bool:
        return self.scale == "e4m3"

    @property
    def subscale_bits(self) -> int:
        """Of a block's subscales and subminimums together."""
        if not self.subscales:
            return 0
        return self.parts * self.subscales.bits * (2 if self.minimums else 1)

    @property
    def tag_planes(self) -> tuple[int, ...]:
        """Their widths, lowest bits first."""
        bits = self.subscale_bits
        if self.grid:
            bits += BLOCK // self.grid.entry_size * (self.grid.index_bits - 8)
        if self.grid and self.grid.even_signs:
            bits -= 32 - EVEN_SIGN_BITS
        return tuple(width for width in (16, 8, 4, 2) if bits & width)

    def essence(self) -> "Format":
        """All that a CPU microkernel depends on."""
        group = self.group if self.block_groups > 1 else 0
        return replace(self, group=group, ordered=False, activations="", name="")

    @property
    def tag(self) -> str:
        """An identifier that tells essences apart, for the names of kernels."""
        words = [self.element, str(self.group), self.scale]
        if self.zeros:
            words.append("zeros")
        if self.minimums:
            words.append("minimums")
        if self.subscales:
            words += [str(value).replace(".", "p").replace("-", "m") for value in vars(self.subscales).values()]
        return "_".join(words)

    def __str__(self) -> str:
        if self.name or not self.quantized:
            return self.name or self.element
        prefix = {"e8m0": "mx", "e4m3": "nv"}.get(self.scale, "")
        grouping = f"in groups of {self.group}" if self.group else "per channel"
        extras = {"zero points": self.zeros, "act-order": self.ordered, f"{self.activations} inputs": self.activations}
        listed = " and ".join(extra for extra, present in extras.items() if present)
        text = f"{prefix}{self.element} {grouping}"
        return f"{text} with {listed}" if listed else text

    @property
    def shifts(self) -> tuple[int, ...]:
        """Where each pair of a word starts in both halves. A block's first 16 inputs take the low nibbles."""
        return 0, 8, 4, 12

    def position(self, index: int) -> tuple[int, int]:
        """The word of a block, and the bit in it, where input `index` of that block starts. Not for bit planes."""
        if self.bits == 32:
            return index, 0
        word_run, pair = divmod(index // 8, 16 // self.bits)
        return 4 * word_run + index % 8 // 2, self.shifts[pair] + 16 * (index % 2)

    @property
    def quads(self) -> tuple[tuple[int, ...], ...]:
        """For each quad of a block, the inputs that its bytes stand for."""
        if self.grid:
            return tuple(tuple(range(4 * quad, 4 * quad + 4)) for quad in range(QUADS))
        if self.bits == 8:
            firsts = [16 * half + 2 * word for half in range(2) for word in range(4)]
        else:
            firsts = [16 * half + 2 * word for word in range(4) for half in range(2)]
        return tuple((first, first + 8, first + 1, first + 9) for first in firsts)

    @property
    def byte_order(self) -> tuple[int, ...]:
        """The inputs of a block, quad after quad."""
        return tuple(index for quad in self.quads for index in quad)

    def bit_fields(self, quad: int) -> list[BitField]:
        """A quad's place in each bit plane."""
        fields = []
        lower_bits = 0  # which is also the first word of the plane
        for width in self.planes:
            word, shift = divmod(quad * width, 8)
            fields.append(BitField(lower_bits + word, shift, width, code_shift=lower_bits))
            lower_bits += width
        return fields


@dataclass(frozen=True)
class Layout:
    """The sizes of one packed matrix. Offsets are in bytes from the start of a panel, but for that of the order."""

    format: Format
    outputs: int
    inputs: int
    biased: bool = False

    @property
    def panels(self) -> int:
        return ceil_div(self.outputs, PANEL)

    @cached_property
    def blocks(self) -> int:
        return ceil_div(self.inputs, BLOCK)

    @property
    def group_blocks(self) -> int:
        """Blocks in a group."""
        return ceil_div(self.format.group, BLOCK) or self.blocks

    @cached_property
    def groups(self) -> int:
        return ceil_div(self.blocks, self.group_blocks) * self.format.block_groups

    @cached_property
    def tags_offset(self) -> int:
        return ceil_div(self.groups * self.format.group_bytes, 64) * 64

    @cached_property
    def tag_rows(self) -> tuple[int, ...]:
        """Words of an output in each plane of tags."""
        return tuple(ceil_div(self.blocks * width, 32) for width in self.format.tag_planes)

    @cached_property
    def words_offset(self) -> int:
        return self.tags_offset + sum(self.tag_rows) * WORD_ROW

    @cached_property
    def factors_offset(self) -> int:
        return self.words_offset + self.blocks * self.format.bits * WORD_ROW

    @property
    def biases_offset(self) -> int:
        return self.factors_offset + (WORD_ROW if self.format.factored else 0)

    @cached_property
    def panel_bytes(self) -> int:
        return self.biases_offset + (WORD_ROW if self.biased else 0)

    @property
    def order_offset(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def order_bytes(self) -> int:
        return 4 * self.blocks * BLOCK if self.format.ordered else 0

    @cached_property
    def nbytes(self) -> int:
        return self.order_offset + self.order_bytes


@dataclass(frozen=True)
class Activation:
    """With g = min(gate, gate_limit): min(g * share(g), limit) * (clamp(up, -up_limit, up_limit) + up_offset).

    share(g) is sigmoid(slope * g + cubic * g^3), or with `normal` the normal distribution function.
    With the caps, which go together and with a plain sigmoid, the factor g is gate_cap * tanh(g / gate_cap), and up is
    bounded likewise.
    """

    slope: float = 1.0
    cubic: float = 0.0
    normal: bool = False
    gate_limit: float = NO_LIMIT
    limit: float = NO_LIMIT
    up_limit: float = NO_LIMIT
    up_offset: float = 0.0
    gate_cap: float = 0.0
    up_cap: float = 0.0


SWIGLU = Activation()


@dataclass(frozen=True)
class ExpertLayout:
    """One expert: gate and up panels in turn, so that a task reads a matching pair as one run, then down panels.

    The orders of gate and of up follow. Down needs none: the outputs of gate and up are in its order. Last come each
    adapter's updates of gate, up and down, as cpu_kernels/lora.py lays them out.

    If it is not `gated`, up's product is its own gate. Gate then has no panels and no order, and its updates are up's.
    """

    hidden: int
    intermediate: int
    up_format: Format
    down_format: Format
    biased: bool = False
    activation: Activation = SWIGLU
    adapters: int = 0
    rank: int = 0
    gate_format: Format | None = None  # if it is not that of up, as in some GGUF files. Neither is then ordered
    gated: bool = True

    @cached_property
    def gate(self) -> Layout:
        return replace(self.up, format=self.gate_format or self.up_format)

    @cached_property
    def up(self) -> Layout:
        return Layout(self.up_format, self.intermediate, self.hidden, self.biased)

    @cached_property
    def down(self) -> Layout:
        return Layout(self.down_format, self.hidden, self.intermediate, self.biased)

    @property
    def formats(self) -> tuple[Format, ...]:
        """Those of gate, up and down, each once."""
        return tuple(dict.fromkeys((self.gate.format, self.up_format, self.down_format)))

    @property
    def sides(self) -> int:
        """How many matrices multiply the input."""
        return 2 if self.gated else 1

    @property
    def gate_panel_bytes(self) -> int:
        return self.gate.panel_bytes if self.gated else 0

    @cached_property
    def pair_bytes(self) -> int:
        """Of a gate panel and the up panel after it."""
        return self.gate_panel_bytes + self.up.panel_bytes

    @cached_property
    def down_offset(self) -> int:
        return self.up.panels * self.pair_bytes

    @property
    def order_offset(self) -> int:
        return self.down_offset + self.down.nbytes

    @property
    def up_order_offset(self) -> int:
        return self.updates_offset - self.up.order_bytes

    @property
    def updates_offset(self) -> int:
        return self.order_offset + self.sides * self.up.order_bytes

    @property
    def update_bytes(self) -> int:
        """Of one adapter's A and B for one matrix, in bfloat16."""
        return 2 * self.rank * BLOCK * (self.up.blocks + self.down.blocks)

    @cached_property
    def nbytes(self) -> int:
        return self.updates_offset + 3 * self.adapters * self.update_bytes
