"""Looks up rows of a quantized table. The usual types have a kernel, since the gguf package slows a prompt."""

from collections.abc import Callable

import numpy as np

from cpu_kernels.block_rows import BlockRows, Field, constant
from hybrid_moe.checkpoint.block_types import BLOCK_TYPES, BlockType
from hybrid_moe.checkpoint.gguf.tensor import dequantize


def _patterns(bits: np.ndarray, signed: bool) -> np.ndarray:
    """For each stored pattern, the code that it has in the packed layout."""
    count = 1 << bits.shape[1]
    return np.arange(count) ^ (count // 2 if signed else 0)


def _block_rows(blocks: np.ndarray, kind: BlockType) -> BlockRows:
    form = kind.format
    byte_codes = np.array(form.table) if form.table else _patterns(kind.codes, kind.signed_codes)
    codes = Field(kind.codes, (byte_codes - form.code_offset) * form.code_unit)
    subscales = constant(1)
    subminimums = constant(0)
    if form.subscales and kind.subscales is not None:
        patterns = _patterns(kind.subscales, kind.signed_subscales)
        subscales = Field(kind.subscales, patterns * form.subscales.unit + form.subscales.addend)
    if kind.subminimums is not None:
        subminimums = Field(kind.subminimums, _patterns(kind.subminimums, signed=False))
    elif form.minimums:  # Q4_1 and Q5_1 add theirs
        subminimums = constant(-1)
    minimum_byte = kind.minimum_byte if form.minimums else kind.scale_byte
    return BlockRows(blocks, kind.nbytes, kind.scale_byte, minimum_byte, codes, subscales, subminimums)


def row_decoder(blocks: np.ndarray, type_name: str) -> Callable[[np.ndarray], np.ndarray | None]:
    """From ids to their float32 rows of uint8 `blocks` [rows, bytes], or to None if any value is not finite."""
    kind = BLOCK_TYPES[type_name]
    if kind.format.scale == "float16" and not kind.format.grid:
        return _block_rows(blocks, kind)

    def decode(ids: np.ndarray) -> np.ndarray | None:
        values = dequantize(blocks[ids], type_name)
        return values if np.isfinite(values).all() else None

    return decode
