"""The canonical form of a weight matrix, whatever format it is stored in, and its way into the packed layout."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpu_kernels import packing
from cpu_kernels.calls import Calls
from cpu_kernels.elements import FP4
from cpu_kernels.layout import BLOCK, SWIGLU, Activation, ExpertLayout, Format, Layout
from cpu_kernels.memory import allocate
from cpu_kernels.quantizing import quantize
from hybrid_moe.checkpoint.shards import Entry, alternate, derived
from hybrid_moe.config import Config
from hybrid_moe.errors import CheckpointError

_PIECE_BYTES = 1 << 20  # read, quantized and packed while it is in the L2 cache
_SCALE_TYPES = {"e8m0": "float8_e8m0fnu", "e4m3": "float8_e4m3fn"}
_FIELDS_BY_ROW = "values", "scales", "zeros", "factors", "bias", "lora_b"


@functools.cache
def _first_equal(layout: ExpertLayout) -> ExpertLayout:
    """It has its sizes worked out already."""
    return layout


def scale_type(form: Format) -> torch.dtype:
    return getattr(torch, _SCALE_TYPES.get(form.scale, form.scale))


def dequantize(form: Format, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Float32 weights from uint8 codes [rows, inputs], and float scales and uint8 zero points [rows, groups].

    Not for composite formats.
    """
    inputs = codes.shape[1]

    def by_input(by_group: Tensor) -> Tensor:
        return by_group.float().repeat_interleave(form.group or inputs, 1)[:, :inputs]

    if form.integer:
        values = codes - (float(form.code_offset) if zeros is None else by_input(zeros))
    elif form.element == "fp4":
        values = torch.tensor(FP4, dtype=torch.float32, device=codes.device)[codes.int()]
    else:
        values = codes.view(torch.float8_e4m3fn).float()
    return values * by_input(scales)


@dataclass(frozen=True)
class Matrix:
    """One linear layer of a checkpoint. It names the stored tensors, and reads them only to pack or to dequantize."""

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
        """In memory."""
        return Layout(self.kept, self.stored.outputs, self.stored.inputs, self.bias is not None)

    def quantized(self, form: Format | None) -> "Matrix":
        """To be quantized as it loads, if it is stored as floats of 8 bits or more. Others stay as they are."""
        if form is None or self.kept.byte_coded:
            return self
        return replace(self.expanded() if self.stored.format.quantized else self, kept=form)

    def expanded(self) -> "Matrix":
        """The same weights in float32."""
        entry = derived(lambda: self.floats().numpy(), "float32", (self.stored.outputs, self.stored.inputs))
        return replace(float_matrix(entry), name=self.name, bias=self.bias, lora_a=self.lora_a, lora_b=self.lora_b)

    def _map_rows(self, change: Callable[[Entry], Entry]) -> "Matrix":
        """Change every tensor that has a row for each output."""
        changed: Any = {name: change(getattr(self, name)) for name in _FIELDS_BY_ROW if getattr(self, name)}
        stored = replace(self.stored, outputs=changed["values"].shape[0])
        return replace(self, stored=stored, **changed)

    def rows(self, first: int, count: int) -> "Matrix":
        return self._map_rows(lambda entry: entry.rows(first, count))

    def alternate(self, side: int) -> "Matrix":
        """The even or the odd rows."""
        return self._map_rows(lambda entry: alternate(entry, side))

    def selected(self, rows: np.ndarray | Entry) -> "Matrix":
        """The rows with these numbers, in this order."""

        def read_selected(entry: Entry) -> np.ndarray:
            numbers = rows.tensor().numpy() if isinstance(rows, Entry) else rows
            return entry.read()[numbers]

        def select(entry: Entry) -> Entry:
            return derived(lambda: read_selected(entry), entry.dtype, (rows.shape[0], *entry.shape[1:]))

        return self._map_rows(select)

    def pieces(self, nbytes: int = _PIECE_BYTES) -> Iterator[tuple[int, "Matrix"]]:
        """Runs of whole panels of about `nbytes`, each with its first row."""
        piece_rows = max(BLOCK, nbytes // self.values.row_bytes // BLOCK * BLOCK)
        if piece_rows >= self.stored.outputs:
            yield 0, self
            return
        order = self.order.resident() if self.order else None
        resident = replace(self, order=order, lora_b=None)._map_rows(Entry.resident)
        for first in range(0, self.stored.outputs, piece_rows):
            yield first, resident.rows(first, piece_rows)

    def read_bias(self) -> np.ndarray | None:
        return self.bias.tensor().float().numpy() if self.bias else None

    def read(self, calls: Calls | None = None) -> packing.Rows:
        """In the format that is kept. What `packing.pack` takes as it is stored may be left to `calls`."""
        as_stored = self.kept == self.stored.format and not self.order and self.stored.inputs % BLOCK == 0
        values = self.values.read(calls if as_stored else None)
        if self.kept != self.stored.format:
            return quantize(values, self.stored.format.element, self.kept)._replace(biases=self.read_bias())
        if self.order:
            values = packing.reorder(values, self.order.read(), self.kept.bits)
        return packing.Rows(
            values,
            scales=self.scales.read(calls) if self.scales else None,
            zeros=self.zeros.read(calls) if self.zeros else None,
            factors=self.factors.read(calls) if self.factors else None,
            biases=self.read_bias(),
        )

    def not_finite(self) -> CheckpointError:
        what = "scales" if self.stored.format.quantized else "weights"
        return CheckpointError(f"The {what} of {self.name} are not all finite. Download the checkpoint again.")

    def pack(
        self,
        layout: Layout,
        target: np.ndarray,
        first: int = 0,
        panel_stride: int | None = None,
        later: Calls | None = None,
    ) -> None:
        """Become rows `first` onwards of a packed matrix, in memory that starts zeroed. The order is not written.

        A small matrix leaves its work to the calls `later`. If those fail, a pack without them says why.
        """
        for offset, piece in self.pieces():
            calls = later if later and piece is self else Calls()
            packing.pack_later(layout, piece.read(calls), target, first + offset, panel_stride, calls)
            if calls is later or calls.make():
                continue
            # A read was cut short or a scale is not finite. Plain reads tell which.
            if not packing.pack(layout, piece.read(), target, first + offset, panel_stride):
                raise self.not_finite()

    def pack_order(self, target: np.ndarray) -> None:
        if self.order:
            target[: self.order.nbytes] = self.order.read().ravel()

    def floats(self) -> Tensor:
        """The stored weights [outputs, inputs]: in their own type, or in float32 if they are quantized."""
        if self.scales is None:
            return self.values.tensor()
        form = self.stored.format
        codes = torch.from_numpy(self.values.read())
        if form.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        scales = self.scales.tensor().view(scale_type(form)).float()
        if self.factors:
            scales *= self.factors.tensor()[:, None]
        if not scales.isfinite().all():
            raise self.not_finite()
        zeros = self.zeros.tensor() if self.zeros else None
        if self.order is None:
            return dequantize(form, codes[:, : self.stored.inputs], scales, zeros)
        order = self.order.tensor()
        return dequantize(form, codes[:, order], scales, zeros)[:, order.argsort()]


def _packed_updates(lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """As int16 [adapters, ...], from A [adapters, rank, inputs] and B [outputs, adapters, rank]."""
    factors = (lora_a, lora_b.permute(1, 2, 0))
    padded = [torch.nn.functional.pad(factor, (0, -factor.shape[2] % BLOCK)) for factor in factors]
    return torch.cat([factor.flatten(1) for factor in padded], 1).view(torch.int16)


@dataclass(frozen=True)
class Expert:
    """An MLP: down(activation(gate(x), up(x))). With no gate, up(x) takes its place."""

    gate: Matrix | None
    up: Matrix
    down: Matrix
    activation: Activation = SWIGLU

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)

    @property
    def layout(self) -> ExpertLayout:
        lora_shapes = [matrix.lora_a.shape[:2] for matrix in self.matrices if matrix.lora_a]
        adapters, rank = max(lora_shapes, default=(0, 0))
        return ExpertLayout(
            hidden=self.up.stored.inputs,
            intermediate=self.up.stored.outputs,
            up_format=self.up.kept,
            down_format=replace(self.down.kept, ordered=False) if self.down.kept.ordered else self.down.kept,
            biased=self.up.bias is not None,
            activation=self.activation,
            adapters=adapters,
            rank=rank,
            gate_format=self.gate.kept if self.gate and self.gate.kept != self.up.kept else None,
            gated=self.gate is not None,
        )

    def quantized(self, form: Format | None) -> "Expert":
        gate = self.gate.quantized(form) if self.gate else None
        return Expert(gate, self.up.quantized(form), self.down.quantized(form), self.activation)

    def pack(self, target: np.ndarray) -> None:
        """Into layout.nbytes of zeroed memory, or over another expert of this layout."""
        calls = Calls()
        self._pack(target, calls)
        if not calls.make():
            self._pack(target, None)

    def _pack(self, target: np.ndarray, later: Calls | None) -> None:
        layout = _first_equal(self.layout)
        down_order = self.down.order.tensor().numpy() if self.down.order else None
        up = self.up if down_order is None else self.up.selected(down_order)
        gate = up
        if self.gate:
            gate = self.gate if down_order is None else self.gate.selected(down_order)
            gate.pack(layout.gate, target, panel_stride=layout.pair_bytes, later=later)
            gate.pack_order(target[layout.order_offset :])
        up.pack(layout.up, target[layout.gate_panel_bytes :], panel_stride=layout.pair_bytes, later=later)
        up.pack_order(target[layout.up_order_offset :])
        self.down.pack(layout.down, target[layout.down_offset :], later=later)
        if not layout.rank:
            return

        updates = target[layout.updates_offset :].view(np.int16).reshape(layout.adapters, 3, layout.update_bytes // 2)
        for index, matrix in enumerate((gate, up, self.down)):
            if matrix.lora_a and matrix.lora_b:
                lora_a = matrix.lora_a.tensor()
                if matrix is self.down and down_order is not None:
                    lora_a = lora_a[:, :, down_order]
                updates[:, index] = _packed_updates(lora_a, matrix.lora_b.tensor())


def uniform(experts: Sequence[Expert], layer: int) -> tuple[Expert, ...]:
    """Refuse a layer whose experts would not all have one layout."""
    formats = {((expert.gate or expert.up).kept, expert.up.kept, expert.down.kept) for expert in experts}
    if len(formats) > 1:
        raise CheckpointError(
            f"The experts of layer {layer} mix formats. Use a checkpoint in which they all have the same."
        )
    gate, up, _ = formats.pop()
    if gate != up and not (gate.name and up.name):  # only GGUF's types, which have names, are tested in pairs
        raise CheckpointError(
            f"The experts of layer {layer} mix formats: {gate} for gate and {up} for up. Use a checkpoint in which "
            "these two have the same."
        )
    return tuple(experts)


@dataclass(frozen=True)
class Projection:
    """Matrices of one format and one input, fused into one, as Q, K and V are. An ordered one is alone."""

    matrices: tuple[Matrix, ...]

    @property
    def layout(self) -> Layout:
        first = self.matrices[0].layout
        outputs = sum(matrix.layout.outputs for matrix in self.matrices)
        return Layout(first.format, outputs, first.inputs, biased=any(matrix.bias for matrix in self.matrices))

    def packed(self) -> np.ndarray:
        memory = allocate(self.layout.nbytes)
        first_row = 0
        for matrix in self.matrices:
            matrix.pack(self.layout, memory, first_row)
            first_row += matrix.layout.outputs
        self.matrices[0].pack_order(memory[self.layout.order_offset :])
        return memory

    @property
    def rank(self) -> int:
        """Of the fused LoRA update."""
        return sum(matrix.lora_a.shape[1] for matrix in self.matrices if matrix.lora_a)

    @property
    def nbytes(self) -> int:
        """With its adapters."""
        adapters = max(matrix.lora_a.shape[0] if matrix.lora_a else 0 for matrix in self.matrices)
        return self.layout.nbytes + 2 * adapters * self.rank * (self.layout.inputs + self.layout.outputs)

    def updates(self) -> Tensor:
        """Each adapter's updates of all the matrices, as one whose B is block-diagonal."""
        lora_a = torch.cat([matrix.lora_a.tensor() for matrix in self.matrices if matrix.lora_a], 1)
        lora_b = lora_a.new_zeros(self.layout.outputs, len(lora_a), self.rank)
        first_row = 0
        first_rank = 0
        for matrix in self.matrices:
            end_row = first_row + matrix.layout.outputs
            if matrix.lora_b:
                end_rank = first_rank + matrix.lora_b.shape[2]
                lora_b[first_row:end_row, :, first_rank:end_rank] = matrix.lora_b.tensor()
                first_rank = end_rank
            first_row = end_row
        return _packed_updates(lora_a, lora_b)

    def bias(self) -> Tensor | None:
        if not self.layout.biased:
            return None
        biases = [
            matrix.bias.tensor().float() if matrix.bias else torch.zeros(matrix.layout.outputs)
            for matrix in self.matrices
        ]
        return torch.cat(biases)


def projections(*matrices: Matrix) -> tuple[Projection, ...]:
    """As few as can compute these, side by side. Neighbours of one format are fused."""
    runs: list[list[Matrix]] = []
    for matrix in matrices:
        if runs and runs[-1][0].kept == matrix.kept and not matrix.kept.ordered:
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    return tuple(Projection(tuple(run)) for run in runs)


def float_matrix(entry: Entry) -> Matrix:
    form = Format(entry.dtype)
    return Matrix(Layout(form, entry.shape[0], entry.shape[1]), entry, scales=None, kept=form)


def load_format(element: str, group: int | str) -> Format | None:
    """What the settings `quantize` and `quantize_group_size` ask for."""
    if element == "none":
        return None
    if group == "auto":
        return Format(element, 32 if element == "int4" else 128)
    return Format(element, 0 if group == "channel" else int(group))


def load_formats(config: Config) -> tuple[Format | None, Format | None, Format | None]:
    """For experts, dense weights and the output layer. No later layer averages out the last one's errors."""
    head_element = "none" if config.quantize_dense == "none" else "int8"
    experts = load_format(config.quantize, config.quantize_group_size)
    dense = load_format(config.quantize_dense, config.quantize_group_size)
    head = load_format(head_element, config.quantize_group_size)
    return experts, dense, head
