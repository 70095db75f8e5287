"""Moves weights from a checkpoint's row-by-row order into the panels of layout.py."""

from typing import NamedTuple

import numpy as np

from cpu_kernels.bit_moves import BitMoves, move_bits
from cpu_kernels.calls import Calls
from cpu_kernels.intrinsics import int32s, uint8s, uint16s
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.layout import BLOCK, PANEL, Layout

# Floats that have all these bits set are not finite.
_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F800000, "e8m0": 0xFF, "e4m3": 0x7F}


class Rows(NamedTuple):
    """Some rows of a matrix, as any dtype of the right width, with what its format has."""

    values: np.ndarray  # [rows, ...]: each row's elements in order, lowest bits first, unless there are `moves`
    scales: np.ndarray | None = None  # [rows, groups]
    zeros: np.ndarray | None = None  # uint8 [rows, groups]
    factors: np.ndarray | None = None  # float32 [rows]
    biases: np.ndarray | None = None  # float32 [rows]
    minimums: np.ndarray | None = None  # [rows, groups]
    moves: BitMoves | None = None  # from a row of `values` to its tags and words


class _Items(NamedTuple):
    """One or more items for each row, such as its scales, and their place in a panel."""

    values: np.ndarray | None
    offset: int
    item_bytes: int
    most: int  # in a row
    infinity: int | None = None  # for those that must be finite


@helper
def _swap(a: int, b: int, shift: int, mask: int) -> tuple[int, int]:
    """Exchange the bits of `b` under the mask with those of `a` that lie `shift` higher."""
    differing = (a >> shift ^ b) & mask
    return a ^ differing << shift, b ^ differing


@helper
def _pack_codes(source: int, target: int, blocks: int, bits: int) -> None:
    """One row. Each 16 bytes become four words, by a transpose: see `Format.position`."""
    stored = int32s(source)
    words = int32s(target)
    for first in range(0, blocks * bits, 4):
        a = stored[first]
        b = stored[first + 1]
        c = stored[first + 2]
        d = stored[first + 3]
        if bits == 4:
            a, c = _swap(a, c, 4, 0x0F0F0F0F)
            b, d = _swap(b, d, 4, 0x0F0F0F0F)
        else:
            b, c = c, b
        a, b = _swap(a, b, 8, 0x00FF00FF)
        c, d = _swap(c, d, 8, 0x00FF00FF)
        if bits == 4:
            a, c = _swap(a, c, 16, 0xFFFF)
            b, d = _swap(b, d, 16, 0xFFFF)
        else:
            a, b = _swap(a, b, 16, 0xFFFF)
            c, d = _swap(c, d, 16, 0xFFFF)
        words[first * PANEL] = a
        words[(first + 1) * PANEL] = b
        words[(first + 2) * PANEL] = c
        words[(first + 3) * PANEL] = d


@Kernel
def _pack_words(source: int, target: int, first: int, rows: int, panel_stride: int, blocks: int, bits: int) -> int:
    for row in range(rows):
        stored = source + row * blocks * bits * 4
        column = target + (first + row) // PANEL * panel_stride + (first + row) % PANEL * 4
        if bits == 4:  # a constant in each call, so that each loop is compiled for its width
            _pack_codes(stored, column, blocks, 4)
        elif bits == 8:
            _pack_codes(stored, column, blocks, 8)
        else:
            for word in range(blocks * bits):
                int32s(column)[word * PANEL] = int32s(stored)[word]
    return 0


@Kernel
def _pack_items(
    source: int, target: int, first: int, rows: int, panel_stride: int, count: int, width: int, step: int, infinity: int
) -> int:
    """Each row's `count` items of `width` bytes go `step` bytes apart. Returns 0 if any has all bits of `infinity`."""
    finite = True
    for row in range(rows):
        column = target + (first + row) // PANEL * panel_stride + (first + row) % PANEL * width
        for index in range(count):
            if width == 1:
                bits = np.int32(uint8s(source)[row * count + index])
                uint8s(column + index * step)[0] = bits
            elif width == 2:
                bits = np.int32(uint16s(source)[row * count + index])
                uint16s(column + index * step)[0] = bits
            else:
                bits = int32s(source)[row * count + index]
                int32s(column + index * step)[0] = bits
            finite &= bits & infinity != infinity
    return finite or infinity == 0


@Kernel
def _reorder(source: int, target: int, order: int, rows: int, inputs: int, bits: int) -> int:
    row_bytes = inputs * bits // 8
    columns = int32s(order)
    for row in range(rows):
        codes = uint8s(source + row * row_bytes)
        out = uint8s(target + row * row_bytes)
        for byte in range(row_bytes):
            if bits == 8:
                out[byte] = codes[columns[byte]]
            else:
                even = columns[2 * byte]
                odd = columns[2 * byte + 1]
                low = codes[even >> 1] >> 4 * (even & 1)
                high = codes[odd >> 1] >> 4 * (odd & 1)
                out[byte] = low & 15 | high << 4
    return 0


def reorder(values: np.ndarray, order: np.ndarray, bits: int) -> np.ndarray:
    """Contiguous uint8 rows of codes, with their columns in an int32 `order`, which must be a permutation."""
    out = np.empty_like(values)
    _reorder(values.ctypes.data, out.ctypes.data, order.ctypes.data, len(values), len(order), bits)
    return out


def padded_bytes(rows: np.ndarray, width: int) -> np.ndarray:
    """Contiguous uint8 [rows, width]."""
    data = np.ascontiguousarray(rows).view(np.uint8)
    return data if data.shape[1] == width else np.pad(data, ((0, 0), (0, width - data.shape[1])))


def _row_items(layout: Layout, rows: Rows) -> list[_Items]:
    form = layout.format
    after_scales = PANEL * form.scale_bytes
    return [
        _Items(rows.scales, 0, form.scale_bytes, layout.groups, _INFINITY[form.scale]),
        _Items(rows.zeros, after_scales, 1, layout.groups),
        _Items(rows.minimums, after_scales, form.scale_bytes, layout.groups, _INFINITY[form.scale]),
        _Items(rows.factors, layout.factors_offset, 4, 1, _INFINITY["float32"]),
        _Items(rows.biases, layout.biases_offset, 4, 1),
    ]


def pack(layout: Layout, rows: Rows, target: np.ndarray, first: int = 0, panel_stride: int | None = None) -> bool:
    """Write rows `first` onwards of a matrix into uint8 `target`, which starts zeroed. Other rows are left alone.

    Panels lie end to end, or `panel_stride` bytes apart. Returns whether all scales are finite.
    """
    calls = Calls()
    pack_later(layout, rows, target, first, panel_stride, calls)
    return calls.make()


def pack_later(
    layout: Layout, rows: Rows, target: np.ndarray, first: int, panel_stride: int | None, calls: Calls
) -> None:
    """Add a `pack` to `calls`. Earlier ones may be what fills `rows`, if those are contiguous and of whole blocks."""
    form = layout.format
    row_count = len(rows.values)
    panel_stride = panel_stride or layout.panel_bytes
    if first + row_count > layout.outputs or target.nbytes < (layout.panels - 1) * panel_stride + layout.panel_bytes:
        raise ValueError(f"rows {first} to {first + row_count} of {layout} do not fit in {target.nbytes} bytes")
    address = target.ctypes.data

    if rows.moves:
        source = padded_bytes(rows.values, 4 * rows.moves.source_words)
        move_bits(rows.moves, source, address + layout.tags_offset, first, panel_stride, calls)
    else:
        source = padded_bytes(rows.values, layout.blocks * BLOCK * form.bits // 8)
        words = address + layout.words_offset
        stored = calls.address(source)
        calls.add(_pack_words.address, stored, words, first, row_count, panel_stride, layout.blocks, form.bits)

    group_bytes = form.group_bytes
    for items in _row_items(layout, rows):
        if items.values is None:
            continue
        source = np.ascontiguousarray(items.values).view(np.uint8).reshape(row_count, -1)
        count = source.shape[1] // items.item_bytes
        if count > items.most:
            raise ValueError(f"{count} items a row do not fit in {layout}")
        calls.add(
            _pack_items.address,
            calls.address(source),
            address + items.offset,
            first,
            row_count,
            panel_stride,
            count,
            items.item_bytes,
            group_bytes,
            items.infinity or 0,
            expected=1,
        )


def to_float32(values: np.ndarray, element: str) -> np.ndarray:
    """A float32 copy of floats of type `element`, whatever dtype holds their bytes."""
    if element == "bfloat16":
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.view(element).astype(np.float32)
