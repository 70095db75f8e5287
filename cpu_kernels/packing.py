"""Moves weights from a checkpoint's row-by-row order into panels, and quantizes float rows."""

import numpy as np

from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import floats, int32s, uint8s, uint16s
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.layout import BLOCK, PANEL, Format, Layout, ceil_div

_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F800000}


@helper
def _pack_row(source: int, target: int, blocks: int, bits: int) -> None:
    words, pairs, mask = int32s(target), 16 // bits, (1 << bits) - 1
    for block in range(blocks):
        for word in range(bits):
            packed = 0
            for i in range(pairs):
                at = 16 * block + 4 * (word // 4 * pairs + i) + word % 4
                pair = uint8s(source)[at] if bits == 4 else uint16s(source)[at]
                packed |= ((pair & mask) | (pair >> bits << 16)) << (bits * i)
            words[(block * bits + word) * PANEL] = packed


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
def _pack_scales(source: int, target: int, first: int, rows: int, stride: int, groups: int, infinity: int) -> int:
    """`infinity` has the bits of that value in the scales' type. Returns 1 if all are finite."""
    finite = True
    for row in range(rows):
        panel, column = target + (first + row) // PANEL * stride, (first + row) % PANEL
        for group in range(groups):
            if infinity < 1 << 16:
                bits = np.int32(uint16s(source)[row * groups + group])
                uint16s(panel)[group * PANEL + column] = bits
            else:
                bits = int32s(source)[row * groups + group]
                int32s(panel)[group * PANEL + column] = bits
            finite &= bits & infinity != infinity
    return finite


def _padded_bytes(rows: np.ndarray, width: int) -> np.ndarray:
    data = np.ascontiguousarray(rows).view(np.uint8)
    return data if data.shape[1] == width else np.pad(data, ((0, 0), (0, width - data.shape[1])))


def pack(
    layout: Layout, values: np.ndarray, scales: np.ndarray | None, target: np.ndarray, first: int = 0, every: int = 1
) -> bool:
    """Write rows `first` onwards of a matrix into `target`, which starts zeroed. Other rows are left alone.

    values  [rows, ...]     each row's elements in order, lowest bits first, as any dtype
    scales  [rows, groups]  of the format's scale type, as any dtype of that width; None for float weights
    target  [bytes]         uint8; the matrix takes one panel in `every`

    Returns whether all scales are finite.
    """
    rows, stride, form = len(values), every * layout.panel_bytes, layout.format
    if first + rows > layout.outputs or target.nbytes < (layout.panels - 1) * stride + layout.panel_bytes:
        raise ValueError(f"rows {first} to {first + rows} of {layout} do not fit in {target.nbytes} bytes")
    data, at = _padded_bytes(values, layout.blocks * BLOCK * form.bits // 8), target.ctypes.data
    _pack_words(data.ctypes.data, at + layout.scale_bytes, first, rows, stride, layout.blocks, form.bits)
    if scales is None:
        return True
    data = np.ascontiguousarray(scales).view(np.uint8).reshape(rows, layout.groups * form.scale_bytes)
    return bool(_pack_scales(data.ctypes.data, at, first, rows, stride, layout.groups, _INFINITY[form.scale]))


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


def quantize(values: np.ndarray, element: str, form: Format) -> tuple[np.ndarray, np.ndarray]:
    """Codes and bfloat16 scales for `pack`, from rows of floats of type `element`."""
    source = to_float32(values, element)
    rows, width = len(source), ceil_div(source.shape[1], BLOCK) * BLOCK
    source, group = _padded_bytes(source, 4 * width), form.group or width
    codes = np.empty((rows, width * form.bits // 8), np.uint8)
    scales = np.empty((rows, ceil_div(width, group)), np.uint32)
    _quantize(source.ctypes.data, codes.ctypes.data, scales.ctypes.data, rows, width, group, form.bits)
    return codes, (scales >> 16).astype(np.uint16)
