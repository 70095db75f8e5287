"""The canonical form of a weight matrix, whatever format it is stored in, and its way into the packed layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from cpu_kernels import packing
from cpu_kernels.layout import BLOCK, ExpertLayout, Format, Layout
from hybrid_moe.checkpoint.shards import Entry

_PIECE_BYTES = 1 << 20  # read, quantized and packed while it is in the L2 cache


@dataclass(frozen=True)
class Matrix:
    stored: Layout
    values: Entry  # floats, or codes with the lowest bits first
    scales: Entry | None
    kept: Format  # in memory

    @property
    def layout(self) -> Layout:
        return replace(self.stored, format=self.kept)

    def quantized(self, form: Format | None) -> "Matrix":
        """To be quantized as it loads. Integers stay as they are stored."""
        return self if form is None or self.stored.format.quantized else replace(self, kept=form)

    def rows(self, first: int, count: int) -> "Matrix":
        values, scales = self.values.rows(first, count), self.scales and self.scales.rows(first, count)
        return Matrix(replace(self.stored, outputs=values.shape[0]), values, scales, self.kept)

    def pieces(self, nbytes: int = _PIECE_BYTES) -> Iterator[tuple[int, "Matrix"]]:
        step = max(BLOCK, nbytes // self.values.row_bytes // BLOCK * BLOCK)
        for first in range(0, self.stored.outputs, step):
            yield first, self if step >= self.stored.outputs else self.rows(first, step)

    def pack(self, layout: Layout, target: np.ndarray, first: int = 0, every: int = 1) -> None:
        """Become rows `first` onwards of a packed matrix, in memory that starts zeroed."""
        for offset, piece in self.pieces():
            values, scales = piece.values.read(), piece.scales.read() if piece.scales else None
            if self.kept != self.stored.format:
                values, scales = packing.quantize(values, self.stored.format.element, self.kept)
            packing.pack(layout, values, scales, target, first + offset, every)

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


def float_matrix(entry: Entry) -> Matrix:
    return Matrix(Layout(Format(entry.dtype), *entry.shape), entry, None, Format(entry.dtype))


def load_format(element: str, group: int | str) -> Format | None:
    """What the settings `quantize` and `quantize_group_size` ask for."""
    if element == "none":
        return None
    return Format(element, {"auto": 32 if element == "int4" else 128, "channel": 0}.get(group, group))  # type: ignore[arg-type]
