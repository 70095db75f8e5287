"""The canonical form of a weight matrix, whatever format it is stored in, and its way into the packed layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from cpu_kernels import packing
from cpu_kernels.layout import BLOCK, ExpertLayout, Format, Layout
from cpu_kernels.memory import allocate
from hybrid_moe.checkpoint.shards import Entry
from hybrid_moe.config import Config
from hybrid_moe.errors import CheckpointError

_PIECE_BYTES = 1 << 20  # read, quantized and packed while it is in the L2 cache


@dataclass(frozen=True)
class Matrix:
    stored: Layout
    values: Entry  # floats, or codes with the lowest bits first
    scales: Entry | None
    kept: Format  # in memory
    name: str = "a matrix"

    @property
    def layout(self) -> Layout:
        return replace(self.stored, format=self.kept)

    def quantized(self, form: Format | None) -> "Matrix":
        """To be quantized as it loads. Integers stay as they are stored."""
        return self if form is None or self.stored.format.quantized else replace(self, kept=form)

    def rows(self, first: int, count: int) -> "Matrix":
        values, scales = self.values.rows(first, count), self.scales and self.scales.rows(first, count)
        return replace(self, stored=replace(self.stored, outputs=values.shape[0]), values=values, scales=scales)

    def pieces(self, nbytes: int = _PIECE_BYTES) -> Iterator[tuple[int, "Matrix"]]:
        step = max(BLOCK, nbytes // self.values.row_bytes // BLOCK * BLOCK)
        if step >= self.stored.outputs:
            yield 0, self
            return
        whole = replace(self, values=self.values.resident(), scales=self.scales and self.scales.resident())
        for first in range(0, self.stored.outputs, step):
            yield first, whole.rows(first, step)

    def read(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows and the scales, as bytes, in the format that is kept."""
        if self.kept != self.stored.format:
            return packing.quantize(self.values.read(), self.stored.format.element, self.kept)
        return self.values.read(), self.scales.read() if self.scales else None

    def not_finite(self) -> CheckpointError:
        what = "scales" if self.scales else "weights"
        return CheckpointError(f"The {what} of {self.name} are not all finite. Download the checkpoint again.")

    def pack(self, layout: Layout, target: np.ndarray, first: int = 0, every: int = 1) -> None:
        """Become rows `first` onwards of a packed matrix, in memory that starts zeroed."""
        for offset, piece in self.pieces():
            if not packing.pack(layout, *piece.read(), target, first + offset, every):
                raise self.not_finite()

    def floats(self) -> torch.Tensor:
        """The stored weights [outputs, inputs]: in their own type, or in float32 if they are integers."""
        if self.scales is None:
            return self.values.tensor()
        form, codes = self.stored.format, torch.from_numpy(self.values.read())
        if form.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        scales = self.scales.tensor().float().repeat_interleave(BLOCK * self.stored.group_blocks, 1)
        return (codes[:, : self.stored.inputs] - 2.0 ** (form.bits - 1)) * scales[:, : self.stored.inputs]


@dataclass(frozen=True)
class Expert:
    gate: Matrix
    up: Matrix
    down: Matrix

    @property
    def layout(self) -> ExpertLayout:
        return ExpertLayout(self.up.stored.inputs, self.up.stored.outputs, self.up.kept, self.down.kept)

    def quantized(self, form: Format | None) -> "Expert":
        return Expert(self.gate.quantized(form), self.up.quantized(form), self.down.quantized(form))

    def pack(self, target: np.ndarray) -> None:
        """Into layout.nbytes of zeroed memory, or over another expert of this layout."""
        layout = self.layout
        self.gate.pack(layout.up, target, every=2)
        self.up.pack(layout.up, target[layout.up.panel_bytes :], every=2)
        self.down.pack(layout.down, target[layout.down_offset :])


def uniform(experts: Sequence[Expert], layer: int) -> tuple[Expert, ...]:
    if len({(e.gate.kept, e.up.kept, e.down.kept) for e in experts}) > 1 or experts[0].gate.kept != experts[0].up.kept:
        raise CheckpointError(
            f"The experts of layer {layer} mix formats. Use a checkpoint in which a layer's gate and up weights have "
            "one format, and its down weights one."
        )
    return tuple(experts)


@dataclass(frozen=True)
class Projection:
    """Matrices of one format and one input, run as one."""

    matrices: tuple[Matrix, ...]
    biases: tuple[Entry, ...] = ()

    @property
    def layout(self) -> Layout:
        first = self.matrices[0].layout
        return Layout(first.format, sum(matrix.layout.outputs for matrix in self.matrices), first.inputs)

    def packed(self) -> np.ndarray:
        memory, first = allocate(self.layout.nbytes), 0
        for matrix in self.matrices:
            matrix.pack(self.layout, memory, first)
            first += matrix.layout.outputs
        return memory

    def bias(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor | None:
        return torch.cat([entry.tensor().to(device, dtype) for entry in self.biases]) if self.biases else None


def float_matrix(entry: Entry) -> Matrix:
    return Matrix(Layout(Format(entry.dtype), *entry.shape), entry, None, Format(entry.dtype))


def load_format(element: str, group: int | str) -> Format | None:
    """What the settings `quantize` and `quantize_group_size` ask for."""
    if element == "none":
        return None
    return Format(element, {"auto": 32 if element == "int4" else 128, "channel": 0}.get(group, group))  # type: ignore[arg-type]


def load_formats(config: Config) -> tuple[Format | None, Format | None, Format | None]:
    """For experts, dense weights and the output layer. No later layer averages out the last one's errors."""
    elements = config.quantize, config.quantize_dense, "none" if config.quantize_dense == "none" else "int8"
    experts, dense, head = (load_format(element, config.quantize_group_size) for element in elements)
    return experts, dense, head
