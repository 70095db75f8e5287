"""A dense layer on packed weights, and a layer with a matrix for each head."""

import numpy as np

from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import call3, filled, floats, int32s, int64s, record
from cpu_kernels.jit import Kernel
from cpu_kernels.layout import BLOCK, PANEL, Layout, ceil_div
from cpu_kernels.matmul import (
    GATHERED,
    INPUT,
    RESULTS,
    ROW_TABLE,
    SECOND_RESULTS,
    TASK_BYTES,
    describe,
    encode_row,
    gather,
    input_at,
    matrix_at,
    multiply,
)
from cpu_kernels.pool import Pool, Stage
from cpu_kernels.rows import parts_at, views

_LINEAR, _linear_at = record("input weights out rows task_panels unit_tasks")
_BY_HEAD, _by_head_at = record("matrix weights views rows heads")
_HEAD_ROWS = 48


@Kernel
def _linear(arguments: int, task: int, scratch: int) -> int:
    job = _linear_at(arguments)
    rows = input_at(job.input)
    matrix, tiled = matrix_at(rows.matrix), rows.tiled != 0
    unit, first_panel = task // job.unit_tasks, task % job.unit_tasks * job.task_panels
    first = unit * matrix.unit_rows
    count = min(matrix.unit_rows, job.rows - first)
    for row in range(count):
        int32s(scratch + SECOND_RESULTS)[row] = first + row
    operand = gather(rows, scratch + SECOND_RESULTS, count, tiled, unit, scratch)
    for panel in range(first_panel, min(first_panel + job.task_panels, matrix.panels)):
        multiply(matrix, job.weights + panel * matrix.panel_bytes, operand, count, tiled, scratch + RESULTS)
        width = min(PANEL, matrix.outputs - panel * PANEL)
        for row in range(count):
            source = scratch + RESULTS + 4 * PANEL * row
            target = job.out + 4 * ((first + row) * matrix.outputs + panel * PANEL)
            if width == PANEL:
                v.copy_line(target, source)
                v.copy_line(target + 64, source + 64)
            else:
                for i in range(width):
                    floats(target)[i] = floats(source)[i]
    return 0


def linear(pool: Pool, layout: Layout, weights: np.ndarray, x: np.ndarray, out: np.ndarray) -> list[Stage]:
    """out = x @ weights.T + bias.

    weights  [layout.nbytes]  uint8, packed
    x        [rows, inputs]   float32, contiguous, as is out [rows, outputs]
    """
    matrix, rows = describe(layout, pool.isa), len(x)
    tiled = rows >= matrix["tiled_rows"][0]
    row_bytes = int(64 * matrix["lines"][0] if tiled else layout.blocks * matrix["block_bytes"][0])
    buffers, memory = pool.workspace.carve(**{"tiled" if tiled else "encoded": rows * row_bytes})
    order = (weights.ctypes.data + layout.order_offset) * layout.format.ordered
    source = filled(INPUT, matrix=matrix.ctypes.data, source=x.ctypes.data, order=order, **buffers)
    task_panels = max(1, TASK_BYTES // layout.panel_bytes)
    unit_tasks = ceil_div(layout.panels, task_panels)
    arguments = filled(
        _LINEAR,
        input=source.ctypes.data,
        weights=weights.ctypes.data,
        out=out.ctypes.data,
        rows=rows,
        task_panels=task_panels,
        unit_tasks=unit_tasks,
    )
    tasks = ceil_div(rows, int(matrix["unit_rows"][0])) * unit_tasks
    return [Stage(encode_row, source, rows, (x, memory)), Stage(_linear, arguments, tasks, (weights, out))]


@Kernel
def _by_head(arguments: int, task: int, scratch: int) -> int:
    job = _by_head_at(arguments)
    matrix, head, first = matrix_at(job.matrix), task % job.heads, task // job.heads * _HEAD_ROWS
    count, line, width = min(_HEAD_ROWS, job.rows - first), scratch + GATHERED, matrix.blocks * BLOCK
    for row in range(count):
        source = floats(parts_at(job.views, first + row, head)[0])
        for i in range(width):
            floats(line)[i] = source[i] if i < matrix.inputs else 0
        int64s(scratch + ROW_TABLE)[row] = line + 4 * width * (row + 1)
        call3(matrix.encode, line, line + 4 * width * (row + 1), matrix.blocks)
    for panel in range(matrix.panels):
        weights = job.weights + (head * matrix.panels + panel) * matrix.panel_bytes
        multiply(matrix, weights, scratch + ROW_TABLE, count, False, scratch + RESULTS)
        for row in range(count):
            target = floats(parts_at(job.views, first + row, head)[1] + 4 * PANEL * panel)
            for i in range(min(PANEL, matrix.outputs - panel * PANEL)):
                target[i] = floats(scratch + RESULTS)[row * PANEL + i]
    return 0


def by_head(pool: Pool, layout: Layout, weights: np.ndarray, x: np.ndarray, out: np.ndarray) -> Stage:
    """out[:, h] = x[:, h] @ weights[h].T, for packed weights [heads, layout.nbytes] and views [rows, heads, ...]."""
    arrays = {"matrix": describe(layout, pool.isa), "weights": weights, "views": views(x, out)}
    job = filled(_BY_HEAD, **{name: a.ctypes.data for name, a in arrays.items()}, rows=len(x), heads=len(weights))
    return Stage(_by_head, job, ceil_div(len(x), _HEAD_ROWS) * len(weights), (arrays, x, out))
