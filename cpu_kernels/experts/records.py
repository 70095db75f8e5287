"""The records that the stages of a layer share. A pick is one of a token's `top_k` choices; sorted, it is a row."""

from typing import Any

from cpu_kernels.intrinsics import int32s, record
from cpu_kernels.jit import helper

FORECAST = 64  # the most picks that are predicted, all of the first token
COMBINE_COLUMNS = 512  # in a task of the last stage

# Totals over all runs, and the last run's span on the monotonic clock.
STATS, stats_at = record("nanoseconds experts_read started ended")

# What does not change from job to job. Names of arrays and records stand for their addresses.
LAYER, layer_at = record(
    "gate up down "  # MATRIX records
    "sides "  # 1 with no gate, and otherwise 2
    "pair_bytes "  # of a panel of up, with that of gate
    "activation stats "
    "experts "  # how many the layer has, here or elsewhere
    "homes "  # int32 [experts]: each one's place in the memory of a slice, or -1
    "forecast "  # int32 [FORECAST]
    "picks "  # int64 [experts]: counters
    "up_slices down_slices "  # SLICE [teams]
    "down_task_panels down_tasks "  # the panels of one task of down, and the tasks of one unit
    "orders updates "  # the act-orders (or 0) and the LoRA updates of the expert in place 0
    "tail_stride "  # bytes from those to the next place's
    "lora_rank update_bytes "
    "adapters"  # int32 [tokens]: each token's, or -1
)

# One team's part of one matmul.
SLICE, slice_at = record(
    "first_task end_task "  # among the tasks of one unit
    "origin "  # where panel 0 of the expert in place 0 would be
    "stride"  # bytes to the next place
)

UNIT, unit_at = record(
    "place first_row rows "
    "up_gemm down_gemm "  # whether gate and up, and down, take the kernel for many rows
    "intermediate"  # the address of down's input: bfloat16 tiles for `gemm`, or rows encoded for `dot`
)

# The units of one stage of gate and up.
UNIT_RANGE, unit_range_at = record("job first count")

# How many tasks each stage has. The plan fills it in.
TASK_COUNTS, task_counts_at = record("encode lora_shrink predicted_up other_up down combine")

JOB, job_at = record(
    "layer task_counts "
    "gate_input up_input "  # INPUT records; one and the same if the formats are
    "predicted_units other_units "  # UNIT_RANGE records
    "tokens top_k ids weights out "  # see `CpuExperts.stages`
    "gate_for_dot gate_for_gemm up_for_dot up_for_gemm "  # room for the encoded inputs
    "unit_count units "
    "expert_rows "  # int32 [experts]: first the count of each one's rows, and then its next free row
    "expert_order "  # int32 [experts]: those that have rows, in the order that they run
    "row_tokens "  # int32 [rows]
    "pick_rows "  # int32 [tokens, top_k], or -1 for an expert that is not here
    "intermediate "
    "results "  # bfloat16 [rows, padded hidden]
    "streams "  # whether those two are written past the caches
    "row_updates "  # int64 [rows]: the address of the LoRA updates of the row's expert and adapter, or 0
    "shrunk "  # float32 [rows, 2, lora_rank]
    "activated"  # float32 [rows, padded intermediate]: the input of down's update
)

UNIT_BYTES = UNIT.itemsize
_SLICE_BYTES = SLICE.itemsize


@helper
def place_of(layer: Any, expert: int) -> int:
    """-1 for an expert that is not here, or for no expert at all."""
    return int32s(layer.homes)[expert] if 0 <= expert < layer.experts else -1


@helper
def locate(slices: int, units: int, task: int) -> tuple[int, int, int]:
    """A task's unit, its number within that unit, and the address of its SLICE."""
    while task >= units * slice_at(slices).end_task:
        slices += _SLICE_BYTES
    team_slice = slice_at(slices)
    unit, offset = divmod(task - units * team_slice.first_task, team_slice.end_task - team_slice.first_task)
    return unit, team_slice.first_task + offset, slices
