"""Moves weights from a checkpoint's row-by-row order into panels, and quantizes float rows."""

from typing import NamedTuple

import numpy as np

from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import floats, int32s, uint8s, uint16s
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.layout import BLOCK, PANEL, Format, Layout, ceil_div

# Scales that have all these bits set are not finite.
_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F800000, "e8m0": 0xFF, "e4m3": 0x7F}


class Rows(NamedTuple):
    """Some rows of a matrix, as any dtype of the right width, with what its format has."""

    values: np.ndarray  # [rows, ...]: each row's elements in order, lowest bits first
    scales: np.ndarray | None = None  # [rows, groups]
    zeros: np.ndarray | None = None  # uint8 [rows, groups]
    factors: np.ndarray | None = None  # float32 [rows]
    biases: np.ndarray | None = None  # float32 [rows]


@helper
def _swap(a: int, b: int, shift: int, mask: int) -> tuple[int, int]:
    """Exchange the bits of `b` under the mask with those of `a` that lie `shift` higher."""
    differing = (a >> shift ^ b) & mask
    return a ^ differing << shift, b ^ differing


@helper
def _pack_row(source: int, target: int, blocks: int, bits: int) -> None:
    """Each 16 bytes become four words, by a transpose: see `Format.position`."""
    given, words = int32s(source), int32s(target)
    for at in range(0, blocks * bits, 4):
        a, b, c, d = given[at], given[at + 1], given[at + 2], given[at + 3]
        if bits == 4:
            (a, c), (b, d) = _swap(a, c, 4, 0x0F0F0F0F), _swap(b, d, 4, 0x0F0F0F0F)
        else:
            b, c = c, b
        (a, b), (c, d) = _swap(a, b, 8, 0x00FF00FF), _swap(c, d, 8, 0x00FF00FF)
        if bits == 4:
            (a, c), (b, d) = _swap(a, c, 16, 0xFFFF), _swap(b, d, 16, 0xFFFF)
        else:
            (a, b), (c, d) = _swap(a, b, 16, 0xFFFF), _swap(c, d, 16, 0xFFFF)
        words[at * PANEL], words[(at + 1) * PANEL], words[(at + 2) * PANEL], words[(at + 3) * PANEL] = a, b, c, d


@Kernel
def _pack_words(source: int, target: int, first: int, rows: int, stride: int, blocks: int, bits: int) -> int:
    for row in range(rows):
        origin = source + row * blocks * bits * 4
        column = target + (first + row) // PANEL * stride + (first + row) % PANEL * 4
        if bits == 4:
            _pack_row(origin, column, blocks, 4)
        elif bits == 8:
            _pack_row(origin, column, blocks, 8)
        else:
            for word in range(blocks * bits):
                int32s(column)[word * PANEL] = int32s(origin)[word]
    return 0


@Kernel
def _pack_columns(
    source: int, target: int, first: int, rows: int, stride: int, count: int, width: int, step: int, infinity: int
) -> int:
    """Each row's `count` items of `width` bytes go `step` bytes apart. Returns 1 if none has all bits of `infinity`."""
    finite = True
    for row in range(rows):
        column = target + (first + row) // PANEL * stride + (first + row) % PANEL * width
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
    return finite


@Kernel
def _reorder(source: int, target: int, order: int, rows: int, inputs: int, bits: int) -> int:
    for row in range(rows):
        codes, out, at = (
            uint8s(source + row * inputs * bits // 8),
            uint8s(target + row * inputs * bits // 8),
            int32s(order),
        )
        for i in range(inputs * bits // 8):
            if bits == 8:
                out[i] = codes[at[i]]
            else:
                low, high = at[2 * i], at[2 * i + 1]
                out[i] = codes[low >> 1] >> 4 * (low & 1) & 15 | codes[high >> 1] >> 4 * (high & 1) << 4
    return 0


def reorder(values: np.ndarray, order: np.ndarray, bits: int) -> np.ndarray:
    """Contiguous uint8 rows of codes, with their columns in an int32 `order`, which must be a permutation."""
    out = np.empty_like(values)
    _reorder(values.ctypes.data, out.ctypes.data, order.ctypes.data, len(values), len(order), bits)
    return out


def _padded_bytes(rows: np.ndarray, width: int) -> np.ndarray:
    data = np.ascontiguousarray(rows).view(np.uint8)
    return data if data.shape[1] == width else np.pad(data, ((0, 0), (0, width - data.shape[1])))


def pack(layout: Layout, given: Rows, target: np.ndarray, first: int = 0, every: int = 1) -> bool:
    """Write rows `first` onwards of a matrix into uint8 `target`, which starts zeroed. Other rows are left alone.

    The matrix takes one panel in `every`. Returns whether all scales are finite.
    """
    rows, stride, form = len(given.values), every * layout.panel_bytes, layout.format
    if first + rows > layout.outputs or target.nbytes < (layout.panels - 1) * stride + layout.panel_bytes:
        raise ValueError(f"rows {first} to {first + rows} of {layout} do not fit in {target.nbytes} bytes")
    data, at = _padded_bytes(given.values, layout.blocks * BLOCK * form.bits // 8), target.ctypes.data
    _pack_words(data.ctypes.data, at + layout.words_offset, first, rows, stride, layout.blocks, form.bits)
    finite = True
    for items, offset, width, infinity in (
        (given.scales, 0, form.scale_bytes, _INFINITY[form.scale]),
        (given.zeros, PANEL * form.scale_bytes, 1, -1),
        (given.factors, layout.factors_offset, 4, _INFINITY["float32"]),
        (given.biases, layout.biases_offset, 4, -1),
    ):
        if items is not None:
            data = np.ascontiguousarray(items).view(np.uint8).reshape(rows, -1)
            if (count := data.shape[1] // width) > (layout.groups if offset < layout.words_offset else 1):
                raise ValueError(f"{count} items a row do not fit in {layout}")
            sizes = first, rows, stride, count, width, form.group_bytes
            finite &= bool(_pack_columns(data.ctypes.data, at + offset, *sizes, infinity)) or infinity < 0
    return finite


@helper
def _codes(values: int, inverse: float, half: int) -> v.Vector:
    return v.minimum(v.splat(half - 1), v.maximum(v.splat(-half), v.rint(v.load(values) * v.splat(inverse))))


@helper
def _best_scale(values: int, count: int, half: int) -> float:
    """The group's extreme value takes the code -half, which has no positive twin, so a scale may be negative."""
    high = low = v.splat(0.0)
    for at in range(values, values + 4 * count, 64):
        high, low = v.maximum(high, v.load(at)), v.maximum(low, v.splat(0.0) - v.load(at))
    extreme = v.largest(high) if v.largest(high) > v.largest(low) else -v.largest(low)
    if abs(extreme) < 1e-30:
        return 0.0
    if half > 8:
        return extreme / (0.5 - half)
    best, best_gain = 0.0, -1.0
    for step in range(-3, 4):  # try nearby grids, and give each the scale of least squared error
        cross = square = v.splat(0.0)
        for at in range(values, values + 4 * count, 64):
            codes = _codes(at, (0.3 * step - half) / extreme, half)
            cross, square = cross + codes * v.load(at), square + codes * codes
        scale = v.total(cross) / v.total(square)
        if scale * v.total(cross) > best_gain:
            best, best_gain = scale, scale * v.total(cross)
    return best


@Kernel
def _quantize(source: int, codes: int, scales: int, rows: int, width: int, group: int, bits: int) -> int:
    """Overwrites `source` with the codes as floats on the way."""
    half, groups = 1 << (bits - 1), (width + group - 1) // group
    for row in range(rows):
        line = source + 4 * row * width
        for index in range(groups):
            start, count = line + 4 * index * group, min(group, width - index * group)
            scale = v.largest(v.round_bf16(v.splat(_best_scale(start, count, half))))
            floats(scales)[row * groups + index] = scale
            for at in range(start, start + 4 * count, 64):
                v.store(at, _codes(at, 1 / scale if scale else 0.0, half) + v.splat(half))
        found, packed = floats(line), uint8s(codes + row * width * bits // 8)
        if bits == 8:
            for i in range(width):
                packed[i] = np.int32(found[i])
        else:
            for i in range(width // 2):
                packed[i] = np.int32(found[2 * i] + np.float32(16) * found[2 * i + 1])
    return 0


def to_float32(values: np.ndarray, element: str) -> np.ndarray:
    """A float32 copy of floats of type `element`, whatever dtype holds their bytes."""
    if element == "bfloat16":
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.view(element).astype(np.float32)


def quantize(values: np.ndarray, element: str, form: Format) -> Rows:
    """Codes and bfloat16 scales for `pack`, from rows of floats of type `element`."""
    source = to_float32(values, element)
    rows, width = len(source), ceil_div(source.shape[1], BLOCK) * BLOCK
    source, group = _padded_bytes(source, 4 * width), form.group or width
    codes = np.empty((rows, width * form.bits // 8), np.uint8)
    scales = np.empty((rows, ceil_div(width, group)), np.uint32)
    _quantize(source.ctypes.data, codes.ctypes.data, scales.ctypes.data, rows, width, group, form.bits)
    return Rows(codes, (scales >> 16).astype(np.uint16))
