"""A dense layer on packed weights."""

import numpy as np

from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import filled, floats, int32s, record
from cpu_kernels.jit import Kernel
from cpu_kernels.layout import PANEL, Layout, ceil_div
from cpu_kernels.matmul import (
    INPUT,
    RESULTS,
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

_LINEAR, _linear_at = record("input weights out rows task_panels unit_tasks")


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
