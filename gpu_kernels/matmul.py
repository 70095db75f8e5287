"""Matmuls that read packed weights in the layout that they have in RAM: grouped by expert, or dense.

The weights are the left operand. Tensor cores take that one from registers, where it is decoded, and its 64-row
minimum on Hopper then falls on the outputs and not on the few tokens of a decode step.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels import decode, matvec
from gpu_kernels.target import await_inputs, chain, target


class Sorted(NamedTuple):
    """Picks by expert. A pick is token * top_k + choice."""

    order: Tensor  # int32 [picks]
    counts: Tensor  # int32 [experts]


class Slots(NamedTuple):
    """Packed experts on the GPU."""

    weights: Tensor  # uint8 [any, layout.nbytes]
    table: Tensor  # int32 [experts]: each expert's slot, or -1
    held: int  # how many experts have one
    picks: int | None = None  # of those experts, if the host knows


class Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


@triton.jit
def _find_rows(
    tile: tl.tensor, picks: tl.tensor, counts: tl.tensor, table: tl.tensor, experts: tl.tensor,
    MODE: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's slot, or -1, and its picks, padded with -1."""
    rows = tl.arange(0, ROWS)
    if MODE == "direct":
        expert = tl.load(picks + tile)
        slot = tl.load(table + expert, mask=expert >= 0, other=-1)
        found = tl.where(rows == 0, tile, -1)
    else:
        each = tl.arange(0, EXPERTS)
        count = tl.load(counts + each, mask=each < experts, other=0)
        slots = tl.load(table + each, mask=each < experts, other=-1)
        tiles = tl.where(slots >= 0, tl.cdiv(count, ROWS), 0)
        index = tile - (tl.cumsum(tiles) - tiles)
        mine = (index >= 0) & (index < tiles)
        slot = tl.max(tl.where(mine, slots, -1))
        first = tl.max(tl.where(mine, tl.cumsum(count) - count + index * ROWS, 0))
        left = tl.max(tl.where(mine, count - index * ROWS, 0))
        found = tl.load(picks + first + rows, mask=rows < left, other=-1)
    return slot, found


@triton.jit
def _load_as_words(scales: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Triton pipelines no load of under 32 bits, so a 16-bit scale comes with its neighbour."""
    if scales.dtype.element_ty == tl.float32:
        found = tl.load(scales)
    else:
        both = tl.load((scales - odd).to(tl.pointer_type(tl.int32)))
        found = (both >> (16 * odd)).to(tl.int16).to(scales.dtype.element_ty, bitcast=True)
    return found


@triton.jit(do_not_specialize=["tokens", "experts"])
def _matmul(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, out: tl.tensor, bias: tl.tensor,
    picks: tl.tensor, counts: tl.tensor, table: tl.tensor, tokens: tl.tensor, experts: tl.tensor,
    SLOT_BYTES: tl.constexpr, PANEL_BYTES: tl.constexpr, SCALE_BYTES: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ELEMENT: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, PICKS_A_ROW: tl.constexpr,
    MODE: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    NATIVE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    PANELS: tl.constexpr = (N + 31) // 32 * (2 if GATED else 1)
    COLUMNS: tl.constexpr = (PANELS * 32 + BLOCK_N - 1) // BLOCK_N
    tile, column = tl.program_id(0) // COLUMNS, tl.program_id(0) % COLUMNS
    if MODE == "dense":
        slot, rows = tile * 0, tile * ROWS + tl.arange(0, ROWS)
        rows = tl.where(rows < tokens, rows, -1)
    else:
        slot, rows = _find_rows(tile, picks, counts, table, experts, MODE, EXPERTS, ROWS)
    if slot < 0:
        return

    outputs = column * BLOCK_N + tl.arange(0, BLOCK_N)
    panels = outputs // 32 if PANELS * 32 % BLOCK_N == 0 else outputs // 32 % PANELS
    SCALE_SIZE: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth // 8
    scales += slot.to(tl.int64) * (SLOT_BYTES // SCALE_SIZE) + panels * (PANEL_BYTES // SCALE_SIZE) + outputs % 32
    words += slot.to(tl.int64) * (SLOT_BYTES // 4) + SCALE_BYTES // 4 + panels * (PANEL_BYTES // 4) + outputs % 32
    quads = tl.arange(0, BLOCK_K * BITS // 128)
    words = words[:, None, None] + quads[None, :, None] * 128 + tl.arange(0, 4)[None, None, :] * 32
    inputs = tl.arange(0, BLOCK_K)
    x += (rows // PICKS_A_ROW).to(tl.int64)[None, :] * K + inputs[:, None]
    sums = tl.zeros((BLOCK_N, ROWS), tl.float32)
    TYPE: tl.constexpr = x.dtype.element_ty
    SCALED: tl.constexpr = BITS <= 8 and GROUP > 0
    LATE: tl.constexpr = SCALED and GROUP % BLOCK_K == 0 and 2 * ROWS <= BLOCK_K  # the sums are fewer than the weights
    if LATE:
        upcoming = tl.load(scales)  # one round early, since Triton pipelines only the loads that feed a dot
    for k in range(0, K, BLOCK_K):
        packed = tl.load(words + k * BITS)
        if LATE:
            scale, upcoming = upcoming, tl.load(scales + tl.minimum(k + BLOCK_K, K - 1) // GROUP * 32)
        if BITS > 8:
            weights = decode.floats(packed, ELEMENT).to(TYPE)
        elif SCALED and not LATE:
            starts = quads[None, :] * (128 // BITS)
            scale = _load_as_words(scales[:, None] + (k + starts) // GROUP * 32, outputs[:, None] % 2).to(TYPE)
            weights = decode.integers(packed, tl.broadcast_to(scale[:, :, None], packed.shape), TYPE, BITS, NATIVE)
        else:
            weights = decode.integers(packed, None, TYPE, BITS, NATIVE)
        wanted = rows[None, :] >= 0 if K % BLOCK_K == 0 else (rows[None, :] >= 0) & (k + inputs[:, None] < K)
        values = tl.load(x + k, mask=wanted, other=0.0)
        if LATE:
            sums += tl.dot(weights, values) * scale.to(tl.float32)[:, None]
        else:
            sums = tl.dot(weights, values, sums)
            if NATIVE:
                # Hopper multiplies in the background, and Triton 3.6 lets the next round overwrite the registers that
                # hold the weights meanwhile. Touching the sums makes it wait.
                sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)

    if BITS <= 8 and GROUP == 0:
        sums *= tl.load(scales).to(tl.float32)[:, None]
    if GATED:
        gate, up = sums.reshape(BLOCK_N // 64, 2, 32, ROWS).permute(0, 2, 3, 1).split()
        result = matvec.swiglu(gate, up).reshape(BLOCK_N // 2, ROWS)
        places = column * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    else:
        result, places = sums, outputs
    if bias is not None:
        result += tl.load(bias + places, mask=places < N).to(tl.float32)[:, None]
    mask = (rows[None, :] >= 0) & (places[:, None] < N)
    tl.store(out + rows.to(tl.int64)[None, :] * N + places[:, None], result, mask=mask)


def choose_tiles(layout: Any, rows: float, shared_bytes: int) -> Tiles:
    """For `rows` rows an expert on average. Few heights, since each one is compiled."""
    if rows <= 10:
        tiles = Tiles(16, 64, 128, 4, 3)
    elif rows <= 24:
        tiles = Tiles(32, 128, 128, 4, 3)
    elif rows <= 96:
        tiles = Tiles(64, 128, 64, 4, 4 if layout.format.quantized else 3)
    else:
        tiles = Tiles(128, 128, 64, 8, 4 if layout.format.quantized else 3)
    inputs = tiles.inputs
    while inputs > 32 and (
        layout.blocks * 32 % inputs
        or tiles.stages * inputs * (2 * tiles.rows + tiles.outputs * layout.format.bits // 8)
        > min(shared_bytes, 96 << 10)
    ):
        inputs //= 2
    return tiles._replace(inputs=inputs)


def _launch(layout: Any, weights: Tensor, tiles: Tiles, count: int, *tensors: Any, **constants: Any) -> None:
    x, out, *rest = tensors
    form, columns = layout.format, triton.cdiv(layout.panels * 32 * (1 + constants["GATED"]), tiles.outputs)
    _matmul[(count * columns,)](
        x,
        weights.view(torch.int32),
        weights.view(getattr(torch, form.scale)),
        out,
        *rest,
        PANEL_BYTES=layout.panel_bytes,
        SCALE_BYTES=layout.scale_bytes,
        N=layout.outputs,
        K=layout.inputs,
        ELEMENT=form.element,
        BITS=form.bits,
        GROUP=form.group,
        ROWS=tiles.rows,
        BLOCK_N=tiles.outputs,
        BLOCK_K=tiles.inputs,
        NATIVE=target(x.device).native,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **chain(x.device),
        **constants,
    )


def linear(layout: Any, weights: Tensor, bias: Tensor | None, x: Tensor, out: Tensor) -> None:
    """out [tokens, outputs] = x [tokens, inputs] @ weights.T + bias. `weights` is uint8, packed as `layout` says."""
    if len(x) == 1 and matvec.supports(layout):
        return matvec.launch(layout, weights, x, out, bias=bias)
    tiles = choose_tiles(layout, len(x), target(x.device).shared_bytes)
    constants = {"SLOT_BYTES": 0, "GATED": False, "PICKS_A_ROW": 1, "MODE": "dense", "EXPERTS": 0}
    _launch(
        layout, weights, tiles, triton.cdiv(len(x), tiles.rows), x, out, bias, None, None, None, len(x), 0, **constants
    )


def experts(layout: Any, slots: Slots, x: Tensor, picks: Tensor | Sorted, inner: Tensor, out: Tensor) -> None:
    """For each pick p of an expert that is in `slots`, set out[p] to that expert's output for x[p // top_k].

    x      [tokens, hidden]  16-bit and contiguous, as are scratch `inner` [picks, inner] and out [picks, hidden]
    picks  sorted, or the int32 ids [tokens, top_k] themselves, which reads an expert once for each of its picks

    Rows of other picks, and of id -1, are not written. Sums are in float32.
    """
    total, grouped, table = len(out), isinstance(picks, Sorted), slots.table
    most, mean = (slots.picks, slots.picks / slots.held) if slots.picks else (total, total / len(table))
    lists = tuple(picks) if grouped else (picks, None)
    for matrix, weights, source, result, gated in (
        (layout.up, slots.weights, x, inner, True),
        (layout.down, slots.weights[:, layout.down_offset :], inner, out, False),
    ):
        if not isinstance(picks, Sorted) and matvec.supports(matrix):
            matvec.launch(matrix, weights, source, result, routing=(picks, table), gated=gated)
            continue
        tiles = choose_tiles(matrix, mean if grouped else 1, target(x.device).shared_bytes)
        count = min(most, most // tiles.rows + slots.held) if grouped else total
        _launch(
            matrix,
            weights,
            tiles,
            count,
            *(source, result, None, *lists, table, 0, len(table)),
            SLOT_BYTES=layout.nbytes,
            GATED=gated,
            PICKS_A_ROW=total // len(source),
            MODE="sorted" if grouped else "direct",
            EXPERTS=triton.next_power_of_2(len(table)),
        )
