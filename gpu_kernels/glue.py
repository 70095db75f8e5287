"""What a library's grouped matmuls need around them: picks in padded blocks, the activation, and rows put back."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels import panels
from gpu_kernels.matmul import Sorted, find_rows
from gpu_kernels.target import constants


@triton.jit(do_not_specialize=["experts", "filler"])
def _in_blocks(
    picks: tl.tensor, counts: tl.tensor, table: tl.tensor, order: tl.tensor, slots: tl.tensor, length: tl.tensor,
    experts: tl.tensor, filler: tl.tensor, EXPERTS: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    tile, rows, each = tl.program_id(0), tl.arange(0, triton.next_power_of_2(HEIGHT)), tl.arange(0, EXPERTS)
    slot, found = find_rows(tile, picks, counts, table, experts, "sorted", EXPERTS, HEIGHT)
    tl.store(order + tile * HEIGHT + rows, tl.where(found < 0, filler, found), mask=rows < HEIGHT)
    tl.store(slots + tile, tl.maximum(slot, 0))
    if tile == 0:
        held = tl.load(table + each, mask=each < experts, other=-1) >= 0
        tl.store(length, HEIGHT * tl.sum(tl.cdiv(tl.load(counts + each, mask=held, other=0), HEIGHT)))


def in_blocks(picks: Sorted, table: Tensor, held: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """The picks of experts in `table`, in blocks padded with their count; each block's slot; the length in use."""
    total = len(picks.order)
    tiles = min(total, total // height + held)
    found = table.new_empty(tiles * height), table.new_empty(tiles), table.new_empty(1)
    sizes = len(table), total, triton.next_power_of_2(len(table)), height
    _in_blocks[(tiles,)](picks.order, picks.counts, table, *found, *sizes, num_warps=1)
    return found


@triton.jit
def _activate(both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    gate = tl.load(both + 2 * row * WIDTH + at, mask=at < WIDTH).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * WIDTH + at, mask=at < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + at, panels.activate(gate, up, KIND), mask=at < WIDTH)


def activate(both: Tensor, out: Tensor, activation: Any) -> None:
    """From rows of gate, then up."""
    _activate[len(out), triton.cdiv(out.shape[1], 1024)](both, out, out.shape[1], constants(activation))


@triton.jit
def _scatter(source: tl.tensor, order: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    place = tl.load(order + row).to(tl.int64)
    mask = (at < WIDTH) & (place < tl.num_programs(0))
    tl.store(out + place * WIDTH + at, tl.load(source + row * WIDTH + at, mask=mask), mask=mask)


def scatter(source: Tensor, order: Tensor, out: Tensor) -> None:
    """out[order] = source, but for padding."""
    _scatter[len(out), triton.cdiv(out.shape[1], 1024)](source, order, out, out.shape[1])
