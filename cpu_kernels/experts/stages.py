"""The stages of a layer that do its arithmetic: gate and up, down, and the weighted sum of each token's picks."""

from typing import Any

from cpu_kernels import vectors as v
from cpu_kernels.emit import CACHE_LINE
from cpu_kernels.experts.adapters import DOWN, GATE, UP, add_updates
from cpu_kernels.experts.records import (
    COMBINE_COLUMNS,
    UNIT_BYTES,
    job_at,
    layer_at,
    locate,
    slice_at,
    unit_at,
    unit_range_at,
)
from cpu_kernels.gemm.call import TILE_BYTES, TILE_ROWS, matrix_at, tile_address
from cpu_kernels.gemm.output import BFLOAT16, STREAMED_BFLOAT16, set_float_output, set_output
from cpu_kernels.intrinsics import call3, call4, floats, int32s, int64s, prefetch
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.layout import BLOCK, PANEL
from cpu_kernels.matmul import gather, gather_ordered, input_at, multiply, write_sums
from cpu_kernels.scratch import FLOAT_ROW, GATES, OPERAND, SECOND_OPERAND, SUMS, SUMS_ROW, header_at


@helper
def _has_second_operand(job: Any) -> bool:
    layer = layer_at(job.layer)
    return job.gate_input != job.up_input or (layer.orders != 0 and layer.sides == 2)


@helper
def _gather_inputs(job: Any, unit: Any, gate_panel: int, scratch: int) -> None:
    layer = layer_at(job.layer)
    gate = matrix_at(layer.gate)
    tokens = job.row_tokens + 4 * unit.first_row
    use_gemm = unit.up_gemm != 0
    for projection in range(2 if _has_second_operand(job) else 1):
        rows = input_at(job.gate_input if projection == GATE else job.up_input)
        operand = scratch + (OPERAND if projection == GATE else SECOND_OPERAND)
        if layer.orders:
            order = layer.orders + unit.place * layer.tail_stride + 4 * projection * gate.inputs
            panel = gate_panel + projection * gate.panel_bytes
            gather_ordered(rows, order, panel, tokens, unit.rows, use_gemm, operand, scratch)
        else:
            gather(rows, tokens, unit.rows, use_gemm, operand)


@helper
def _output_to_tiles(job: Any, unit: Any, block: int, activation: int, scratch: int) -> None:
    """Write one block of the bfloat16 tiles that down reads."""
    blocks = matrix_at(layer_at(job.layer).down).blocks
    kind = STREAMED_BFLOAT16 if job.streams else BFLOAT16
    set_output(scratch, kind, unit.intermediate + block * TILE_BYTES, CACHE_LINE, blocks * TILE_BYTES, activation)


@helper
def _store_intermediate(job: Any, unit: Any, block: int, scratch: int) -> None:
    """From activated floats in scratch.SUMS."""
    layer = layer_at(job.layer)
    down = matrix_at(layer.down)
    for row in range(unit.rows):
        values = scratch + SUMS + row * SUMS_ROW
        if layer.lora_rank:
            kept = job.activated + SUMS_ROW * ((unit.first_row + row) * down.blocks + block)
            v.copy_line(kept, values)
            v.copy_line(kept + CACHE_LINE, values + CACHE_LINE)
        if not unit.down_gemm:
            call3(down.encode, values, unit.intermediate + (row * down.blocks + block) * down.block_bytes, 1)
    if unit.down_gemm:
        _output_to_tiles(job, unit, block, 0, scratch)
        write_sums(layer.up, unit.rows, scratch)


@helper
def _gates_as_up(layer: Any, rows: int, scratch: int) -> None:
    """In place of up's matmul, for an expert with one input matrix, whose product is in scratch.GATES."""
    for offset in range(0, rows * SUMS_ROW, CACHE_LINE):
        v.copy_line(scratch + SUMS + offset, scratch + GATES + offset)
    write_sums(layer.up, rows, scratch)


@helper
def _next_weights(job: Any, index: int, team_slice: Any, task_bytes: int) -> int:
    """Where this slice starts in the unit after this one, or 0."""
    if index + 1 >= job.unit_count:
        return 0
    place = unit_at(job.units + (index + 1) * UNIT_BYTES).place
    return team_slice.origin + place * team_slice.stride + team_slice.first_task * task_bytes


@Kernel
def gate_and_up(arguments: int, task: int, scratch: int) -> int:
    """A panel of each gives one block of down's input, which is activated at once."""
    units = unit_range_at(arguments)
    job = job_at(units.job)
    layer = layer_at(job.layer)
    index, block, slice_address = locate(layer.up_slices, units.count, task)
    team_slice = slice_at(slice_address)
    unit = unit_at(job.units + (units.first + index) * UNIT_BYTES)
    gate_bytes = matrix_at(layer.gate).panel_bytes
    gate_panel = team_slice.origin + unit.place * team_slice.stride + block * layer.pair_bytes
    if header_at(scratch).gathered_unit != index:
        header_at(scratch).gathered_unit = index
        _gather_inputs(job, unit, gate_panel, scratch)

    after_gate = 0  # the panels that follow in the same format
    later_weights = gate_panel + gate_bytes
    if job.gate_input == job.up_input:
        after_gate = layer.sides * (team_slice.end_task - block) - 1
        later_weights = _next_weights(job, units.first + index, team_slice, layer.pair_bytes)
    header_at(scratch).later_weights = later_weights
    use_gemm = unit.up_gemm != 0
    set_float_output(scratch, scratch + GATES, SUMS_ROW, 0)
    multiply(layer.gate, gate_panel, after_gate, scratch + OPERAND, unit.rows, use_gemm, scratch)

    if job.gate_input != job.up_input:
        header_at(scratch).later_weights = gate_panel + layer.pair_bytes
    is_fused = unit.down_gemm and not layer.lora_rank
    if is_fused:
        _output_to_tiles(job, unit, block, layer.activation, scratch)
    else:
        set_float_output(scratch, scratch + SUMS, SUMS_ROW, 0 if layer.lora_rank else layer.activation)
    operand = scratch + (SECOND_OPERAND if _has_second_operand(job) else OPERAND)
    if layer.sides == 2:
        multiply(layer.up, gate_panel + gate_bytes, max(after_gate - 1, 0), operand, unit.rows, use_gemm, scratch)
    else:
        _gates_as_up(layer, unit.rows, scratch)

    if layer.lora_rank:
        add_updates(job, unit, GATE, block, scratch + GATES)
        add_updates(job, unit, UP, block, scratch + SUMS)
        set_float_output(scratch, scratch + SUMS, SUMS_ROW, layer.activation)
        write_sums(layer.up, unit.rows, scratch)
    if not is_fused:
        _store_intermediate(job, unit, block, scratch)
    return 0


@helper
def _encode_intermediate(down: Any, unit: Any, scratch: int) -> None:
    """From bfloat16 tiles to down's own encoding, whose scale needs a whole row."""
    blocks = down.blocks
    for row in range(unit.rows):
        source = tile_address(unit.intermediate, blocks, row, 0)
        later_lines = unit.intermediate + (row + TILE_ROWS) * blocks * CACHE_LINE  # a 16th of the next tiles
        for block in range(blocks):
            prefetch(later_lines + block * CACHE_LINE)
            values = scratch + FLOAT_ROW + 4 * BLOCK * block
            v.store(values, v.load_bf16(source + block * TILE_BYTES))
            v.store(values + CACHE_LINE, v.load_bf16(source + block * TILE_BYTES + BLOCK))
        target = tile_address(scratch + OPERAND, down.lines, row, 0)
        call4(down.encode_lines, scratch + FLOAT_ROW, target, blocks, TILE_BYTES)


@helper
def _down_operand(down: Any, unit: Any, index: int, scratch: int) -> int:
    if unit.down_gemm and down.takes_bfloat16:
        return unit.intermediate
    if header_at(scratch).gathered_unit != index:
        header_at(scratch).gathered_unit = index
        if unit.down_gemm:
            _encode_intermediate(down, unit, scratch)
        else:
            for row in range(unit.rows):
                int64s(scratch + OPERAND)[row] = unit.intermediate + row * down.blocks * down.block_bytes
    return scratch + OPERAND


@Kernel
def project_down(arguments: int, task: int, scratch: int) -> int:
    job = job_at(arguments)
    layer = layer_at(job.layer)
    down = matrix_at(layer.down)
    index, number, slice_address = locate(layer.down_slices, job.unit_count, task)
    team_slice = slice_at(slice_address)
    unit = unit_at(job.units + index * UNIT_BYTES)
    operand = _down_operand(down, unit, index, scratch)
    weights = team_slice.origin + unit.place * team_slice.stride
    header_at(scratch).later_weights = _next_weights(job, index, team_slice, layer.down_task_panels * down.panel_bytes)
    end_panel = min(team_slice.end_task * layer.down_task_panels, down.panels)  # of the slice
    kind = STREAMED_BFLOAT16 if job.streams else BFLOAT16
    row_stride = 2 * PANEL * down.panels
    first_panel = number * layer.down_task_panels
    for panel in range(first_panel, min(first_panel + layer.down_task_panels, end_panel)):
        results = job.results + unit.first_row * row_stride + 2 * PANEL * panel
        if layer.lora_rank:
            set_float_output(scratch, scratch + SUMS, SUMS_ROW, 0)
        else:
            set_output(scratch, kind, results, row_stride, TILE_ROWS * row_stride, 0)
        address = weights + panel * down.panel_bytes
        multiply(layer.down, address, end_panel - 1 - panel, operand, unit.rows, unit.down_gemm != 0, scratch)
        if layer.lora_rank:
            add_updates(job, unit, DOWN, panel, scratch + SUMS)
            set_output(scratch, kind, results, row_stride, TILE_ROWS * row_stride, 0)
            write_sums(layer.down, unit.rows, scratch)
    return 0


@helper
def _result_address(job: Any, token: int, choice: int, column: int) -> int:
    """0 for a pick whose expert is not here."""
    row = int32s(job.pick_rows)[token * job.top_k + choice]
    row_length = PANEL * matrix_at(layer_at(job.layer).down).panels
    return job.results + 2 * (row * row_length + column) if row >= 0 else 0


@Kernel
def combine(arguments: int, task: int, scratch: int) -> int:
    """Some columns of one token's output."""
    job = job_at(arguments)
    hidden = matrix_at(layer_at(job.layer).down).outputs
    token_tasks = (hidden + COMBINE_COLUMNS - 1) // COMBINE_COLUMNS
    token = task // token_tasks
    first_column = task % token_tasks * COMBINE_COLUMNS
    width = min(COMBINE_COLUMNS, hidden - first_column)

    # The results are scattered, so ask for all before using any. In a long input, the task before this one has.
    next_token = min((task + 1) // token_tasks, int64s(job.tokens)[0] - 1)
    next_column = (task + 1) % token_tasks * COMBINE_COLUMNS
    results = int64s(scratch + OPERAND)
    next_results = int64s(scratch + SECOND_OPERAND)
    for choice in range(job.top_k):
        results[choice] = _result_address(job, token, choice, first_column)
        next_results[choice] = _result_address(job, next_token, choice, next_column) if job.streams else 0
        if results[choice] and not job.streams:
            for offset in range(0, 2 * width, CACHE_LINE):
                prefetch(results[choice] + offset)

    target = job.out + 4 * (token * hidden + first_column)
    for column in range(0, width, PANEL):
        low = v.splat(0.0)
        high = v.splat(0.0)
        for choice in range(job.top_k):
            if next_results[choice]:
                prefetch(next_results[choice] + 2 * column)
            if results[choice]:
                weight = v.splat(floats(job.weights)[token * job.top_k + choice])
                low = low + weight * v.load_bf16(results[choice] + 2 * column)
                high = high + weight * v.load_bf16(results[choice] + 2 * (column + v.LANES))
        if column + PANEL <= width:
            v.store(target + 4 * column, low)
            v.store(target + 4 * column + CACHE_LINE, high)
        else:
            v.store(scratch + SUMS, low)
            v.store(scratch + SUMS + CACHE_LINE, high)
            for i in range(width - column):
                floats(target)[column + i] = floats(scratch + SUMS)[i]
    return 0
