"""The canonical form of a weight matrix, whatever format it is stored in, and its way into the packed layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpu_kernels import packing
from cpu_kernels.layout import BLOCK, FP4, SWIGLU, Activation, ExpertLayout, Format, Layout
from cpu_kernels.memory import allocate
from hybrid_moe.checkpoint.shards import Entry, alternate, derived
from hybrid_moe.config import Config
from hybrid_moe.errors import CheckpointError

_PIECE_BYTES = 1 << 20  # read, quantized and packed while it is in the L2 cache
_SCALE_TYPES = {"e8m0": "float8_e8m0fnu", "e4m3": "float8_e4m3fn"}
_BY_ROW = "values", "scales", "zeros", "factors", "bias", "lora_b"


def scale_type(form: Format) -> torch.dtype:
    return getattr(torch, _SCALE_TYPES.get(form.scale, form.scale))


def dequantize(form: Format, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Float32 weights from uint8 codes [rows, inputs], and float scales and uint8 zero points [rows, groups]."""

    def spread(each: Tensor) -> Tensor:
        return each.float().repeat_interleave(form.group or codes.shape[1], 1)[:, : codes.shape[1]]

    if form.integer:
        values = codes - (2.0 ** (form.bits - 1) if zeros is None else spread(zeros))
    elif form.bits == 4:
        values = torch.tensor(FP4, dtype=torch.float32, device=codes.device)[codes.int()]
    else:
        values = codes.view(torch.float8_e4m3fn).float()
    return values * spread(scales)


@dataclass(frozen=True)
class Matrix:
    stored: Layout
    values: Entry  # floats, or codes with the lowest bits first
    scales: Entry | None  # [outputs, groups]
    kept: Format  # in memory
    name: str = "a matrix"
    zeros: Entry | None = None  # uint8 [outputs, groups]
    factors: Entry | None = None  # float32 [outputs]
    order: Entry | None = None  # int32 [inputs]: the inputs, sorted by group
    bias: Entry | None = None  # [outputs]
    lora_a: Entry | None = None  # bfloat16 [adapters, rank, inputs]
    lora_b: Entry | None = None  # bfloat16 [outputs, adapters, rank], scaled

    @property
    def layout(self) -> Layout:
        return Layout(self.kept, self.stored.outputs, self.stored.inputs, self.bias is not None)

    def quantized(self, form: Format | None) -> "Matrix":
        """To be quantized as it loads. Integers and fp4 stay as they are stored."""
        if form is None or self.kept.integer or self.kept.bits == 4:
            return self
        return replace(self.expanded() if self.scales else self, kept=form)

    def expanded(self) -> "Matrix":
        """The same weights in float32."""
        entry = derived(lambda: self.floats().numpy(), "float32", (self.stored.outputs, self.stored.inputs))
        return replace(float_matrix(entry), name=self.name, bias=self.bias, lora_a=self.lora_a, lora_b=self.lora_b)

    def _mapped(self, change: Callable[[Entry], Entry]) -> "Matrix":
        parts: Any = {name: change(entry) for name in _BY_ROW if (entry := getattr(self, name))}
        return replace(self, stored=replace(self.stored, outputs=parts["values"].shape[0]), **parts)

    def rows(self, first: int, count: int) -> "Matrix":
        return self._mapped(lambda entry: entry.rows(first, count))

    def alternate(self, side: int) -> "Matrix":
        return self._mapped(lambda entry: alternate(entry, side))

    def selected(self, rows: np.ndarray | Entry) -> "Matrix":
        def select(entry: Entry) -> np.ndarray:
            return entry.read()[rows.tensor().numpy() if isinstance(rows, Entry) else rows]

        return self._mapped(lambda e: derived(lambda: select(e), e.dtype, (rows.shape[0], *e.shape[1:])))

    def pieces(self, nbytes: int = _PIECE_BYTES) -> Iterator[tuple[int, "Matrix"]]:
        step = max(BLOCK, nbytes // self.values.row_bytes // BLOCK * BLOCK)
        if step >= self.stored.outputs:
            yield 0, self
            return
        whole = replace(replace(self, lora_b=None)._mapped(Entry.resident), order=self.order and self.order.resident())
        for first in range(0, self.stored.outputs, step):
            yield first, whole.rows(first, step)

    def read(self) -> packing.Rows:
        """In the format that is kept."""
        values, biases = self.values.read(), self.bias.tensor().float().numpy() if self.bias else None
        if self.kept != self.stored.format:
            return packing.quantize(values, self.stored.format.element, self.kept)._replace(biases=biases)
        if self.order:
            values = packing.reorder(values, self.order.read(), self.kept.bits)
        scales, zeros, factors = (entry.read() if entry else None for entry in (self.scales, self.zeros, self.factors))
        return packing.Rows(values, scales, zeros, factors, biases)

    def not_finite(self) -> CheckpointError:
        what = "scales" if self.scales else "weights"
        return CheckpointError(f"The {what} of {self.name} are not all finite. Download the checkpoint again.")

    def pack(self, layout: Layout, target: np.ndarray, first: int = 0, every: int = 1) -> None:
        """Become rows `first` onwards of a packed matrix, in memory that starts zeroed. The order is not written."""
        for offset, piece in self.pieces():
            if not packing.pack(layout, piece.read(), target, first + offset, every):
                raise self.not_finite()

    def pack_order(self, target: np.ndarray) -> None:
        if self.order:
            target[: self.order.nbytes] = self.order.read().ravel()

    def floats(self) -> Tensor:
        """The stored weights [outputs, inputs]: in their own type, or in float32 if they are quantized."""
        if self.scales is None:
            return self.values.tensor()
        form, codes = self.stored.format, torch.from_numpy(self.values.read())
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1) if form.bits == 4 else codes
        order = self.order.tensor() if self.order else slice(self.stored.inputs)
        scales = self.scales.tensor().view(scale_type(form)).float()
        if self.factors:
            scales *= self.factors.tensor()[:, None]
        if not scales.isfinite().all():
            raise self.not_finite()
        found = dequantize(form, codes[:, order], scales, self.zeros.tensor() if self.zeros else None)
        return found[:, self.order.tensor().argsort()] if self.order else found


def _update(a: Tensor, b: Tensor) -> Tensor:
    """As int16 [adapters, ...], from A [adapters, rank, inputs] and B [outputs, adapters, rank]."""
    parts = (torch.nn.functional.pad(part, (0, -part.shape[2] % BLOCK)) for part in (a, b.permute(1, 2, 0)))
    return torch.cat([part.flatten(1) for part in parts], 1).view(torch.int16)


@dataclass(frozen=True)
class Expert:
    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation = SWIGLU

    @property
    def layout(self) -> ExpertLayout:
        up, down = self.up.layout, replace(self.down.kept, ordered=False)
        adapters, rank = max(m.lora_a.shape[:2] if m.lora_a else (0, 0) for m in (self.gate, self.up, self.down))
        return ExpertLayout(up.inputs, up.outputs, up.format, down, up.biased, self.activation, adapters, rank)

    def quantized(self, form: Format | None) -> "Expert":
        return Expert(self.gate.quantized(form), self.up.quantized(form), self.down.quantized(form), self.activation)

    def pack(self, target: np.ndarray) -> None:
        """Into layout.nbytes of zeroed memory, or over another expert of this layout."""
        layout, order = self.layout, self.down.order.tensor().numpy() if self.down.order else None
        gate, up = (matrix if order is None else matrix.selected(order) for matrix in (self.gate, self.up))
        for side, matrix in enumerate((gate, up)):
            matrix.pack(layout.up, target[side * layout.up.panel_bytes :], every=2)
            matrix.pack_order(target[layout.order_offset + side * layout.up.order_bytes :])
        self.down.pack(layout.down, target[layout.down_offset :])
        updates = target[layout.updates_offset :].view(np.int16).reshape(layout.adapters, 3, layout.update_bytes // 2)
        for side, matrix in enumerate((gate, up, self.down)):
            if matrix.lora_a and matrix.lora_b:
                a = matrix.lora_a.tensor()
                updates[:, side] = _update(
                    a[:, :, order] if side == 2 and order is not None else a, matrix.lora_b.tensor()
                )


def uniform(experts: Sequence[Expert], layer: int) -> tuple[Expert, ...]:
    if len({(e.gate.kept, e.up.kept, e.down.kept) for e in experts}) > 1 or experts[0].gate.kept != experts[0].up.kept:
        raise CheckpointError(
            f"The experts of layer {layer} mix formats. Use a checkpoint in which a layer's gate and up weights have "
            "one format, and its down weights one."
        )
    return tuple(experts)


@dataclass(frozen=True)
class Projection:
    """Matrices of one format and one input, run as one. An ordered one is alone."""

    matrices: tuple[Matrix, ...]

    @property
    def layout(self) -> Layout:
        first, biased = self.matrices[0].layout, any(matrix.bias for matrix in self.matrices)
        return Layout(first.format, sum(matrix.layout.outputs for matrix in self.matrices), first.inputs, biased)

    def packed(self) -> np.ndarray:
        memory, first = allocate(self.layout.nbytes), 0
        for matrix in self.matrices:
            matrix.pack(self.layout, memory, first)
            first += matrix.layout.outputs
        self.matrices[0].pack_order(memory[self.layout.order_offset :])
        return memory

    @property
    def rank(self) -> int:
        return sum(matrix.lora_a.shape[1] for matrix in self.matrices if matrix.lora_a)

    @property
    def nbytes(self) -> int:
        adapters = max(matrix.lora_a.shape[0] if matrix.lora_a else 0 for matrix in self.matrices)
        return self.layout.nbytes + 2 * adapters * self.rank * (self.layout.inputs + self.layout.outputs)

    def updates(self) -> Tensor:
        """Each adapter's updates of all the matrices, as one whose B is block-diagonal."""
        a = torch.cat([matrix.lora_a.tensor() for matrix in self.matrices if matrix.lora_a], 1)
        b, row, column = a.new_zeros(self.layout.outputs, len(a), self.rank), 0, 0
        for matrix in self.matrices:
            if matrix.lora_b:
                b[row : row + matrix.layout.outputs, :, column : column + matrix.lora_b.shape[2]] = (
                    matrix.lora_b.tensor()
                )
                column += matrix.lora_b.shape[2]
            row += matrix.layout.outputs
        return _update(a, b)

    def bias(self) -> Tensor | None:
        parts = [m.bias.tensor().float() if m.bias else torch.zeros(m.layout.outputs) for m in self.matrices]
        return torch.cat(parts) if self.layout.biased else None


def projections(*matrices: Matrix) -> tuple[Projection, ...]:
    """As few as can compute these, side by side."""
    joined = len({matrix.kept for matrix in matrices}) == 1 and not matrices[0].kept.ordered
    return (Projection(matrices),) if joined else tuple(Projection((matrix,)) for matrix in matrices)


def float_matrix(entry: Entry) -> Matrix:
    return Matrix(Layout(Format(entry.dtype), entry.shape[0], entry.shape[1]), entry, None, Format(entry.dtype))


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
