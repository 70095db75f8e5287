"""Tells an idle worker which weights it will probably multiply next. A wrong prediction changes no result."""

from typing import Any

from cpu_kernels.experts.records import (
    FORECAST,
    UNIT_BYTES,
    job_at,
    layer_at,
    locate,
    place_of,
    slice_at,
    unit_range_at,
)
from cpu_kernels.gemm.call import matrix_at
from cpu_kernels.intrinsics import int32s, int64s
from cpu_kernels.jit import Kernel, helper
from cpu_kernels.scheduler import HINT_RANGES, NEXT_STAGE_RANGES, first_task, prefetch_when_idle
from cpu_kernels.scratch import FREE

_MOST_BYTES = 768 << 10  # that a worker prefetches for one matmul: well within an L2 cache
_RANGES = 2  # for one matmul, since a share often ends in another expert than it starts in


@helper
def _prefetch_share(
    layer: Any, of_down: bool, places: int, place_stride: int, units: int, rank: int, first_range: int, scratch: int
) -> int:
    """Set two ranges to the start of a worker's share of a matmul, and return the bytes of the whole share.

    Each unit's place is an int64, and they are `place_stride` bytes apart from `places` on.
    """
    if of_down:
        slices = layer.down_slices
        task_bytes = layer.down_task_panels * matrix_at(layer.down).panel_bytes
        tasks = units * layer.down_tasks
    else:
        slices = layer.up_slices
        task_bytes = layer.pair_bytes
        tasks = units * matrix_at(layer.up).panels
    first = first_task(scratch, rank, tasks)
    end = first_task(scratch, rank + 1, tasks)
    task = first
    room = _MOST_BYTES
    for index in range(first_range, first_range + _RANGES):
        prefetch_when_idle(scratch, index, 0, 0)
        if task < end:
            unit, number, slice_address = locate(slices, units, task)
            team_slice = slice_at(slice_address)
            count = min(end - task, team_slice.end_task - number)
            weights = team_slice.origin + int64s(places + unit * place_stride)[0] * team_slice.stride
            nbytes = min(room, count * task_bytes)
            prefetch_when_idle(scratch, index, weights + number * task_bytes, nbytes)
            task += count
            room -= nbytes
    return (end - first) * task_bytes


@Kernel
def predict_down(arguments: int, rank: int, scratch: int) -> int:
    """After gate and up: this worker's share of down. A UNIT starts with its place."""
    job = job_at(unit_range_at(arguments).job)
    _prefetch_share(layer_at(job.layer), True, job.units, UNIT_BYTES, job.unit_count, rank, NEXT_STAGE_RANGES, scratch)
    return 0


@Kernel
def predict_layer(arguments: int, rank: int, scratch: int) -> int:
    """This worker's share of one token in a layer, if that layer's forecast comes true."""
    layer = layer_at(arguments)
    places = scratch + FREE
    units = 0
    for pick in range(FORECAST):
        place = place_of(layer, int32s(layer.forecast)[pick])
        if place >= 0:
            int64s(places)[units] = place
            units += 1
    up_bytes = _prefetch_share(layer, False, places, 8, units, rank, HINT_RANGES, scratch)
    down_fits = up_bytes + up_bytes // layer.sides < _MOST_BYTES
    _prefetch_share(layer, True, places, 8, units if down_fits else 0, rank, HINT_RANGES + _RANGES, scratch)
    return 0
