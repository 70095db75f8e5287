"""Cuts matrices along their inputs, and experts along their intermediate size, for tensor parallel."""

import math
from dataclasses import replace

import numpy as np

from cpu_kernels import packing
from cpu_kernels.layout import BLOCK, ceil_div
from hybrid_moe.checkpoint.block_matrix import BlockMatrix
from hybrid_moe.checkpoint.matrix import Expert, Matrix
from hybrid_moe.checkpoint.shards import Entry, derived
from hybrid_moe.errors import ConfigError


def _value_columns(matrix: Matrix, first: int, count: int) -> Entry:
    stored = matrix.stored.format
    first_byte = first * stored.bits // 8
    end_byte = ceil_div((first + count) * stored.bits, 8)

    def read() -> np.ndarray:
        rows = matrix.values.read()
        if matrix.order:
            rows = packing.reorder(rows, matrix.order.read(), stored.bits)
        return rows[:, first_byte:end_byte]

    if stored.quantized:
        return derived(read, "uint8", (matrix.stored.outputs, end_byte - first_byte))
    return derived(read, stored.element, (matrix.stored.outputs, count))


def _group_columns(entry: Entry | None, groups: np.ndarray) -> Entry | None:
    """Of scales or zero points."""
    if entry is None:
        return None
    return derived(
        lambda: entry.read().reshape(*entry.shape, -1)[:, groups], entry.dtype, (entry.shape[0], len(groups))
    )


def _lora_columns(matrix: Matrix, first: int, count: int) -> Entry | None:
    lora_a = matrix.lora_a
    if lora_a is None:
        return None

    def read() -> np.ndarray:
        inputs = matrix.order.tensor().numpy() if matrix.order else np.arange(matrix.stored.inputs)
        return lora_a.read().view(np.int16).reshape(lora_a.shape)[:, :, inputs[first : first + count]]

    return derived(read, lora_a.dtype, (*lora_a.shape[:2], count))


def _weight_columns(matrix: Matrix, first: int, count: int) -> Matrix:
    if isinstance(matrix, BlockMatrix):
        return matrix.columns(first, count)
    stored = matrix.stored.format
    group = 0
    groups = np.zeros(1, int)
    if stored.group:
        group = math.gcd(stored.group, first)  # a group that is cut becomes several
        groups = np.arange(first, first + count, group) // stored.group
    sliced = replace(stored, group=group, ordered=False)
    return replace(
        matrix,
        stored=replace(matrix.stored, format=sliced, inputs=count),
        values=_value_columns(matrix, first, count),
        scales=_group_columns(matrix.scales, groups),
        zeros=_group_columns(matrix.zeros, groups),
        kept=sliced if matrix.kept == stored else matrix.kept,
        order=None,
    )


def columns(matrix: Matrix, first: int, count: int) -> Matrix:
    """In its order, if it has one. A quantized matrix is cut at a multiple of 32. The first part has the bias."""
    outputs = matrix.stored.outputs
    bias = matrix.bias
    if bias and first > 0:
        bias = derived(lambda: np.zeros(outputs, np.float32), "float32", (outputs,))
    return replace(_weight_columns(matrix, first, count), bias=bias, lora_a=_lora_columns(matrix, first, count))


def _cut_step(down: Matrix, ranks: int) -> int:
    """The coarsest step that gives every rank a part: whole groups, else whole blocks, else single floats."""
    steps = [max(BLOCK, down.kept.group), BLOCK]
    if not down.stored.format.quantized:
        steps.append(1)
    for step in steps:
        if ceil_div(down.stored.inputs, step) >= ranks:
            return step
    raise ConfigError(
        f"tensor_parallel: {ranks} cannot cut an intermediate size of {down.stored.inputs} into blocks of 32. "
        "Use fewer."
    )


def slice_expert(expert: Expert, rank: int, ranks: int) -> Expert:
    """This rank's rows of gate and up, and its columns of down."""
    intermediate = expert.down.stored.inputs
    step = _cut_step(expert.down, ranks)
    steps = ceil_div(intermediate, step)
    first = steps * rank // ranks * step
    end = min(intermediate, steps * (rank + 1) // ranks * step)
    count = end - first

    def rows(matrix: Matrix) -> Matrix:
        order = expert.down.order
        return matrix.selected(order.rows(first, count)) if order else matrix.rows(first, count)

    gate = rows(expert.gate) if expert.gate else None
    return replace(expert, gate=gate, up=rows(expert.up), down=columns(expert.down, first, count))
