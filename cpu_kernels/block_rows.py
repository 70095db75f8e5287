"""Decodes chosen rows of a GGUF tensor from the file's own blocks, for an embedding table.

Each code and subscale is a low and perhaps a high run of bits. Tables say where those lie and what they stand for.
"""

from typing import NamedTuple

import numpy as np

from cpu_kernels.intrinsics import addresses, filled, floats, int32s, int64s, record, uint8s, uint16s
from cpu_kernels.jit import Kernel, helper

_RUN = 16  # weights that share a subscale in every type
_LOW_WIDTHS = {3: 2, 5: 4, 6: 4}  # of the items that are cut in two, by their bits
_FIELD, _field_at = record("bit_numbers low_width high_width values")
_BLOCK_TYPE, _block_type_at = record("nbytes weights scale_byte minimum_byte halves codes subscales subminimums")
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class Field(NamedTuple):
    """One kind of item in a block."""

    bits: np.ndarray  # [items, bits]: their numbers in the block, lowest first
    values: np.ndarray  # [2^bits]: what each pattern stands for


def constant(value: float) -> Field:
    return Field(np.zeros((1, 0), int), np.array([value]))


@helper
def _bits(block: int, first: int, width: int) -> int:
    return uint8s(block)[first >> 3] >> (first & 7) & (1 << width) - 1


@helper
def _value(block: int, bit_numbers: int, low_width: int, high_width: int, values: int) -> float:
    pattern = _bits(block, int32s(bit_numbers)[0], low_width)
    if high_width:
        pattern |= _bits(block, int32s(bit_numbers)[1], high_width) << low_width
    return floats(values)[pattern]


@helper
def _item(block: int, field_address: int, index: int) -> float:
    field = _field_at(field_address)
    return _value(block, field.bit_numbers + 8 * index, field.low_width, field.high_width, field.values)


@helper
def _decode_block(block_type_address: int, block: int, out: int) -> bool:
    """Returns whether its scale and minimum are finite."""
    kind = _block_type_at(block_type_address)
    scale_bits = uint16s(block + kind.scale_byte)[0]
    minimum_bits = uint16s(block + kind.minimum_byte)[0]
    codes = _field_at(kind.codes)
    bit_numbers = codes.bit_numbers
    low_width = codes.low_width
    high_width = codes.high_width
    values = codes.values
    for run in range(kind.weights // _RUN):
        scale = floats(kind.halves)[scale_bits] * _item(block, kind.subscales, run)
        minimum = floats(kind.halves)[minimum_bits] * _item(block, kind.subminimums, run)
        for index in range(run * _RUN, (run + 1) * _RUN):
            floats(out)[index] = scale * _value(block, bit_numbers + 8 * index, low_width, high_width, values) - minimum
    return scale_bits & 0x7C00 != 0x7C00 and minimum_bits & 0x7C00 != 0x7C00


@Kernel
def _decode_rows(block_type: int, table: int, row_blocks: int, ids: int, count: int, out: int) -> int:
    kind = _block_type_at(block_type)
    finite = True
    for row in range(count):
        for block in range(row_blocks):
            source = table + (int64s(ids)[row] * row_blocks + block) * kind.nbytes
            finite &= _decode_block(block_type, source, out + 4 * (row * row_blocks + block) * kind.weights)
    return finite


class BlockRows:
    """uint8 `table` [rows, bytes], whose weights are scale * subscale * code - minimum * subminimum."""

    def __init__(
        self,
        table: np.ndarray,
        block_bytes: int,
        scale_byte: int,
        minimum_byte: int,
        codes: Field,
        subscales: Field,
        subminimums: Field,
    ) -> None:
        weights = len(codes.bits)
        self._table = np.ascontiguousarray(table)
        self._row_blocks = table.shape[1] // block_bytes
        self._width = self._row_blocks * weights
        self._kept: list[np.ndarray] = []  # all that the record points to
        fields = addresses(
            codes=self._field_record(codes, weights),
            subscales=self._field_record(subscales, weights // _RUN),
            subminimums=self._field_record(subminimums, weights // _RUN),
            halves=_HALVES,
        )
        sizes = {"nbytes": block_bytes, "weights": weights, "scale_byte": scale_byte, "minimum_byte": minimum_byte}
        self._block_type = filled(_BLOCK_TYPE, **sizes, **fields)

    def _field_record(self, field: Field, items: int) -> np.ndarray:
        width: int = field.bits.shape[1]
        low_width = _LOW_WIDTHS.get(width, width)
        padded = np.pad(field.bits, ((0, 0), (0, 1)))
        bit_numbers = np.ascontiguousarray(padded[:, [0, low_width]].repeat(items // len(padded), 0), np.int32)
        values = field.values.astype(np.float32)
        arrays = addresses(bit_numbers=bit_numbers, values=values)
        field_record = filled(_FIELD, **arrays, low_width=low_width, high_width=width - low_width)
        self._kept += [bit_numbers, values, field_record]
        return field_record

    def __call__(self, ids: np.ndarray) -> np.ndarray | None:
        """float32 [ids, weights of a row], or None if any is not finite."""
        ids = np.ascontiguousarray(ids, np.int64)
        if ids.view(np.uint64).max(initial=0) >= len(self._table):
            raise IndexError(f"the table has only {len(self._table)} rows")
        out = np.empty((len(ids), self._width), np.float32)
        table = self._table.ctypes.data
        block_type = self._block_type.ctypes.data
        finite = _decode_rows(block_type, table, self._row_blocks, ids.ctypes.data, len(ids), out.ctypes.data)
        return out if finite else None
