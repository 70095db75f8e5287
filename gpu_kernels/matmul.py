"""Dense layers and experts on weights in the layout that they have in RAM. Chooses between `matvec` and `gemm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_kernels import gemm, inputs, lora, matvec
from gpu_kernels.gemm import Grouping, Rows
from gpu_kernels.panels import PackedMatrix
from gpu_kernels.routing import Sorted
from gpu_kernels.target import target

_MATVEC_ROWS = 4  # up to this many may be multiplied one by one, with the weights in the L2 cache
_GEMM_OUTPUTS = 128  # of a tile
EXACT_ROWS = 48  # up to this many rows an expert, inputs are never rounded to 8 bits


class Slots(NamedTuple):
    """Packed experts on the GPU."""

    weights: Tensor  # uint8 [any, layout.nbytes or more]
    table: Tensor  # int32 [experts]: each expert's slot, or -1
    held: int  # how many experts have one
    picks: int | None = None  # of those experts, if the host knows
    choices: Tensor | None = None  # int32 [tokens]: each one's adapter or -1, if the layout has any


def rows_for(layout: Any, x: Tensor, mean_rows: float) -> Rows:
    """With few rows an expert, the time goes to reading the weights, and rounding the inputs would gain nothing."""
    if mean_rows > EXACT_ROWS and inputs.rounds(layout, target(x.device).fp8):
        return Rows(*inputs.quantize(x, layout.format.activations))
    return Rows(x)


def linear(layout: Any, weights: Tensor, x: Tensor, out: Tensor) -> None:
    """out [tokens, outputs] = x [tokens, inputs] @ weights.T + bias. `weights` is uint8, packed as `layout` says."""
    matrix = PackedMatrix(layout, weights.view(torch.int32), layout.panel_bytes)
    if layout.format.ordered:
        x = x.index_select(1, matrix.words[layout.order_offset // 4 :])
    gemm_fills_gpu = layout.outputs >= _GEMM_OUTPUTS * target(x.device).processors
    by_row = len(x) == 1 or (len(x) <= _MATVEC_ROWS and not gemm_fills_gpu)
    if by_row and matvec.supports(layout):
        matvec.launch(matrix, x, out)
    else:
        gemm.launch(matrix, rows_for(layout, x, len(x)), out, mean_rows=len(x))


def _multiply_picks(
    matrix: PackedMatrix, slots: Slots, picks: Tensor | Sorted, x: Tensor, out: Tensor, updates: Tensor | None = None
) -> None:
    layout = matrix.layout
    if not isinstance(picks, Sorted):
        if matvec.supports(layout) and not layout.format.ordered:
            matvec.launch(matrix, x, out, picks, slots.table, updates)
            return
        mean_rows = 1.0
    elif slots.picks:
        mean_rows = slots.picks / slots.held
    else:
        mean_rows = len(out) / len(slots.table)
    # Rounding takes a pass over all picks, which a few streamed experts would not repay.
    rows = Rows(x) if slots.picks else rows_for(layout, x, mean_rows)
    grouping = Grouping(picks, slots.table, most_picks=slots.picks or len(out), held=slots.held)
    gemm.launch(matrix, rows, out, mean_rows, grouping, updates)


def experts(layout: Any, slots: Slots, x: Tensor, picks: Tensor | Sorted, intermediate: Tensor, out: Tensor) -> None:
    """For each pick p of an expert that is in `slots`, set out[p] to that expert's output for x[p // top_k].

    x      [tokens, hidden]  16-bit and contiguous, as are scratch [picks, intermediate] and out [picks, hidden]
    picks  sorted, or the int32 ids [tokens, top_k] themselves, which reads an expert once for each of its picks

    Rows of other picks, and of id -1, are not written. Sums are in float32.
    """
    words = slots.weights.view(torch.int32)
    ids = picks.ids if isinstance(picks, Sorted) else picks
    updates = lora.of_gate_and_up(layout, slots, x, ids) if layout.rank else None
    if layout.up_format.ordered:
        x = inputs.reorder(layout, words, slots.table, x, ids)

    if not layout.gated:
        up = PackedMatrix(layout.up, words, layout.up.panel_bytes, activation=layout.activation, own_gate=True)
        _multiply_picks(up, slots, picks, x, intermediate, updates)
    elif layout.gate_format is None:
        gate_and_up = PackedMatrix(layout.up, words, layout.up.panel_bytes, sides=2, activation=layout.activation)
        _multiply_picks(gate_and_up, slots, picks, x, intermediate, updates)
    else:
        gate = PackedMatrix(layout.gate, words, layout.pair_bytes)
        up_words = words[:, layout.gate.panel_bytes // 4 :]
        up = PackedMatrix(layout.up, up_words, layout.pair_bytes, activation=layout.activation)
        up_updates = None if updates is None else updates[:, layout.intermediate :]
        _multiply_picks(gate, slots, picks, x, intermediate, updates)
        _multiply_picks(up, slots, picks, x, intermediate, up_updates)

    down = PackedMatrix(layout.down, words[:, layout.down_offset // 4 :], layout.down.panel_bytes)
    _multiply_picks(down, slots, picks, intermediate, out)
    if layout.rank:
        lora.add_to_down(layout, slots, intermediate, ids, out)
