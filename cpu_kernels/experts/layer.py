"""The memory of one layer's CPU experts, and the stages that run them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cpu_kernels.activation import describe_activation
from cpu_kernels.emit import CACHE_LINE
from cpu_kernels.experts import adapters, plan, prefetch, stages
from cpu_kernels.experts.records import FORECAST, JOB, LAYER, SLICE, STATS, TASK_COUNTS, UNIT, UNIT_RANGE
from cpu_kernels.gemm.call import TILE_ROWS
from cpu_kernels.intrinsics import addresses, filled
from cpu_kernels.layout import BLOCK, PANEL, ExpertLayout, ceil_div
from cpu_kernels.matmul import INPUT, TASK_BYTES, describe, dot_row_bytes, encode_row, gemm_row_bytes
from cpu_kernels.memory import allocate, prefer_node
from cpu_kernels.pool import Pool, Stage


class ByteRun(NamedTuple):
    """Some bytes of a packed expert, and where they lie in its row of a slice."""

    in_expert: slice
    in_slice: slice


class TeamSlice(NamedTuple):
    """One team's part of every expert."""

    memory: np.ndarray  # uint8 [experts held, bytes]
    runs: list[ByteRun]


class CpuExperts:
    """RAM for the experts `held`, of a layer that has `count`. `store` fills it."""

    def __init__(self, pool: Pool, layout: ExpertLayout, count: int, held: Sequence[int]) -> None:
        self.pool = pool
        self.layout = layout
        self.homes = np.full(count, -1, np.int32)  # each expert's row in the memory of `slices`
        self.homes[list(held)] = range(len(held))
        self.stats = filled(STATS)
        self.picks = np.zeros(count, np.int64)  # rows that each expert has served
        self.forecast = np.full(FORECAST, -1, np.int32)  # the ids that one token will probably pick: only a hint
        self.choices = np.zeros(0, np.int32)  # each token's adapter or -1, if the layout has any
        self._gate = describe(layout.gate, pool.isa)
        self._up = describe(layout.up, pool.isa)
        self._down = describe(layout.down, pool.isa, spiky=True)
        self._activation = describe_activation(layout.activation)
        self._down_task_panels = max(1, TASK_BYTES // layout.down.panel_bytes)
        self._down_tasks = ceil_div(layout.down.panels, self._down_task_panels)
        self._up_slices = np.zeros(len(pool.teams), SLICE)
        self._down_slices = np.zeros(len(pool.teams), SLICE)
        first_ranks = [team.first_rank for team in pool.teams]
        self.slices = [
            self._allocate_slice(team, range(*ranks), len(held))
            for team, ranks in enumerate(pairwise([*first_ranks, pool.most_threads]))
        ]

    def _allocate_slice(self, team: int, ranks: range, held: int) -> TeamSlice:
        """A team takes the panels of its workers' shares. The last one also takes all that follows down's panels."""
        layout = self.layout
        threads = self.pool.most_threads

        def share(tasks: int) -> range:
            return range(round(tasks * ranks.start / threads), round(tasks * ranks.stop / threads))

        def down_bytes_before(task: int) -> int:
            return min(task * self._down_task_panels, layout.down.panels) * layout.down.panel_bytes

        up_tasks = share(layout.up.panels)
        down_tasks = share(self._down_tasks)
        up = slice(up_tasks.start * layout.pair_bytes, up_tasks.stop * layout.pair_bytes)
        down_end = layout.nbytes if ranks.stop == threads else layout.down_offset + down_bytes_before(down_tasks.stop)
        down = slice(layout.down_offset + down_bytes_before(down_tasks.start), down_end)
        up_bytes = up.stop - up.start
        nbytes = up_bytes + down.stop - down.start

        memory = allocate(held * nbytes).reshape(held, nbytes)
        node = self.pool.teams[team].node
        if node is not None:
            prefer_node(memory, node)
        up_origin = memory.ctypes.data - up.start
        down_origin = memory.ctypes.data + up_bytes - down_bytes_before(down_tasks.start)
        self._up_slices[team] = (up_tasks.start, up_tasks.stop, up_origin, nbytes)
        self._down_slices[team] = (down_tasks.start, down_tasks.stop, down_origin, nbytes)
        if nbytes == layout.nbytes:
            return TeamSlice(memory, [ByteRun(slice(0, nbytes), slice(0, nbytes))])
        return TeamSlice(memory, [ByteRun(up, slice(0, up_bytes)), ByteRun(down, slice(up_bytes, nbytes))])

    def _layer_arrays(self) -> dict[str, np.ndarray]:
        return {
            "gate": self._gate,
            "up": self._up,
            "down": self._down,
            "activation": self._activation,
            "stats": self.stats,
            "homes": self.homes,
            "forecast": self.forecast,
            "picks": self.picks,
            "up_slices": self._up_slices,
            "down_slices": self._down_slices,
            "adapters": self.choices,
        }

    def _layer_record(self) -> np.ndarray:
        layout = self.layout
        last_slice = self.slices[-1].memory
        origin = last_slice.ctypes.data + last_slice.shape[1] - layout.nbytes  # it ends as a whole expert does
        return filled(
            LAYER,
            **addresses(**self._layer_arrays()),
            sides=layout.sides,
            pair_bytes=layout.pair_bytes,
            experts=len(self.homes),
            down_task_panels=self._down_task_panels,
            down_tasks=self._down_tasks,
            orders=origin + layout.order_offset if layout.up_format.ordered else 0,
            updates=origin + layout.updates_offset,
            tail_stride=last_slice.shape[1],
            lora_rank=layout.rank,
            update_bytes=layout.update_bytes,
        )

    def hint(self) -> int:
        """For `scheduler.HINT`: idle workers prefetch the experts that `forecast` names."""
        kernel = prefetch.predict_layer
        return self.pool.hint(Stage(kernel, self._layer_record(), 0, keep=self._layer_arrays(), predict=kernel))

    def store(self, expert: int, packed: np.ndarray) -> None:
        for memory, runs in self.slices:
            for run in runs:
                memory[self.homes[expert], run.in_slice] = packed[run.in_expert]

    def _buffer_sizes(self, tokens: int, top_k: int) -> dict[str, int]:
        """Bytes for each of a job's arrays that lie in the pool's workspace."""
        down = self.layout.down
        rows = tokens * top_k
        adapted_rows = rows if self.layout.rank else 0
        units = min(rows, len(self.homes) + rows // 16)
        intermediate_row = max(CACHE_LINE * down.blocks, dot_row_bytes(self._down))
        sizes = {
            "up_for_dot": tokens * dot_row_bytes(self._up),
            "up_for_gemm": tokens * gemm_row_bytes(self._up),
            "units": units * UNIT.itemsize,
            "expert_rows": 4 * len(self.homes),
            "expert_order": 4 * len(self.homes),
            "row_tokens": 4 * rows,
            "pick_rows": 4 * rows,
            "intermediate": (rows + TILE_ROWS * units) * intermediate_row,
            "results": 2 * rows * down.panels * PANEL,
            "row_updates": 8 * adapted_rows,
            "shrunk": 2 * 4 * rows * self.layout.rank,
            "activated": 4 * adapted_rows * down.blocks * BLOCK,
        }
        if self._gate is not self._up:
            sizes["gate_for_dot"] = tokens * dot_row_bytes(self._gate)
            sizes["gate_for_gemm"] = tokens * gemm_row_bytes(self._gate)
        return sizes

    def stages(
        self,
        x: np.ndarray,
        ids: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
        tokens: np.ndarray | None = None,
    ) -> list[Stage]:
        """out[t] = the sum over k of weights[t, k] * expert ids[t, k] of x[t]. Experts that are not here add nothing.

        x, out        [capacity, hidden]  float32, contiguous
        ids, weights  [capacity, top_k]   int32 and float32, contiguous
        tokens        [1]                 int64: rows in use, read when the job runs. By default all
        """
        capacity, top_k = ids.shape
        has_adapters = self.layout.rank > 0
        if has_adapters and len(self.choices) < capacity:
            raise ValueError(f"{capacity} tokens need as many choices of adapter")
        buffers, memory = self.pool.workspace.carve(**self._buffer_sizes(capacity, top_k))
        up_input = filled(INPUT, **addresses(matrix=self._up, source=x))
        if self._gate is self._up:
            gate_input = up_input
            buffers["gate_for_dot"] = buffers["up_for_dot"]
            buffers["gate_for_gemm"] = buffers["up_for_gemm"]
        else:
            gate_input = filled(INPUT, **addresses(matrix=self._gate, source=x))
        tasks = filled(TASK_COUNTS)
        predicted_units = filled(UNIT_RANGE)
        other_units = filled(UNIT_RANGE)
        arrays = {
            "layer": self._layer_record(),
            "task_counts": tasks,
            "gate_input": gate_input,
            "up_input": up_input,
            "predicted_units": predicted_units,
            "other_units": other_units,
            "tokens": np.array([capacity], np.int64) if tokens is None else tokens,
            "ids": ids,
            "weights": weights,
            "out": out,
        }
        job = filled(JOB, **addresses(**arrays), **buffers, top_k=top_k)
        predicted_units["job"] = job.ctypes.data
        other_units["job"] = job.ctypes.data

        steps = [Stage(plan.plan, job, 1, keep=(self, x, arrays, memory)), Stage(encode_row, up_input, tasks["encode"])]
        if gate_input is not up_input:
            steps.append(Stage(encode_row, gate_input, tasks["encode"]))
        if has_adapters:
            steps.append(Stage(adapters.shrink_inputs, job, tasks["lora_shrink"]))
        steps.append(Stage(stages.gate_and_up, predicted_units, tasks["predicted_up"]))
        steps.append(Stage(stages.gate_and_up, other_units, tasks["other_up"], predict=prefetch.predict_down))
        if has_adapters:
            steps.append(Stage(adapters.shrink_intermediate, job, tasks["lora_shrink"]))
        steps.append(Stage(stages.project_down, job, tasks["down"]))
        steps.append(Stage(stages.combine, job, tasks["combine"]))
        steps.append(Stage(plan.record_time, job, 1))
        return steps
