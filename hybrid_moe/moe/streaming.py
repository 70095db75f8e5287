"""Long prompts: the busiest experts in RAM pass through a ring of GPU slots, while the CPU computes the others."""

import itertools
import logging
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.pool import Job
from gpu_kernels import handoff, matmul, routing
from hybrid_moe.moe.handoff import Handoff
from hybrid_moe.moe.pinning import pin
from hybrid_moe.moe.split import Split
from hybrid_moe.placement.streaming import Costs, choose_streamed, ring_shape

log = logging.getLogger(__name__)

_SAMPLE_ROWS, _SAMPLE_BYTES = (1, 8, 32, 128), 128 << 20


class _Group:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.filled, self.used = torch.cuda.Event(), torch.cuda.Event()


class Streamer:
    def __init__(self, link: Handoff, layers: Sequence[Split]) -> None:
        self._link, self._copies = link, torch.cuda.Stream(link.device)
        largest, experts = max(layer.layout.nbytes for layer in layers), max(layer.count for layer in layers)
        groups, self._size = ring_shape(largest, experts)
        self._ring = [_Group(self._size * largest, link.device) for _ in range(groups)]
        # Row 0 marks all that the GPU computes. Each later row gives the slots of one group.
        shape = 1 + -(-experts // self._size), -(-experts // 4) * 4
        self._host_tables = torch.empty(shape, dtype=torch.int32, pin_memory=True)
        self._tables = torch.empty_like(self._host_tables, device=link.device)
        self._sources = {layer: [(torch.from_numpy(m), runs) for m, runs in layer.cpu.slices] for layer in layers}
        if not pin(self, [memory for layer in layers for memory, _ in layer.cpu.slices]):
            log.warning(
                "The system refused to page-lock all experts: long prompts pass through a staging buffer, slower"
            )
        self.costs = self._calibrate(layers)

    def _fill(self, group: _Group, layer: Split, experts: np.ndarray) -> Tensor:
        """Start copying experts into a group, after its last reader."""
        slots = group.memory[: len(experts) * layer.layout.nbytes].view(len(experts), -1)
        sources, homes = self._sources[layer], layer.cpu.homes[experts]
        # Whole experts that are neighbours in RAM go as one copy.
        breaks = np.flatnonzero((np.diff(homes) != 1) | (len(sources) > 1)) + 1
        with torch.cuda.stream(self._copies):
            self._copies.wait_event(group.used)
            for first, end in itertools.pairwise([0, *breaks.tolist(), len(experts)]):
                home = int(homes[first])
                for memory, runs in sources:
                    for whole, part in runs:
                        slots[first:end, whole].copy_(memory[home : home + end - first, part], non_blocking=True)
            group.filled.record()
        return slots

    def _calibrate(self, layers: Sequence[Split]) -> Costs:
        """Time both sides at once, each sample on another layer, so that its weights come from RAM."""
        turns, pool, cpu, link = itertools.cycle(layers), self._link.pool, [], []
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for rows in _SAMPLE_ROWS:
            layer, other = next(turns), next(turns)
            experts = np.array(layer.on_cpu[: max(1, _SAMPLE_BYTES // layer.layout.nbytes)], np.int32)
            x = np.ones((rows, layer.layout.hidden), np.float32)
            ids, weights = np.tile(experts, (rows, 1)), np.ones((rows, len(experts)), np.float32)
            job, seconds = Job(layer.cpu.stages(x, ids, weights, x.copy())), []
            sent = np.array(other.on_cpu[: self._size])
            for _ in range(3):
                pool.wake()
                start.record(self._copies)
                for group in self._ring:
                    self._fill(group, other, sent)
                end.record(self._copies)
                begun = time.perf_counter()
                pool.run(job)
                seconds.append(time.perf_counter() - begun)
                end.synchronize()
                link.append(start.elapsed_time(end) / 1e3 / (len(self._ring) * len(sent) * other.layout.nbytes))
            cpu.append(min(seconds) / (len(experts) * layer.layout.nbytes))
        return Costs(float(np.median(link)), _SAMPLE_ROWS, tuple(cpu))

    def run(self, layer: Split, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        layout, picks = layer.layout, routing.sort(ids, layer.count)
        inner, results = (x.new_empty(ids.numel(), width) for width in (layout.inner, layout.hidden))
        self._link.pool.wake()
        counts = picks.counts.cpu().numpy() * (layer.host_table < 0)
        streamed = choose_streamed(self.costs, counts, layout.nbytes, 8 * x.numel())
        batches = [streamed[first : first + self._size] for first in range(0, len(streamed), self._size)]
        slots = self._fill(self._ring[0], layer, batches[0]) if batches else None

        tables = self._host_tables.numpy()[:, : layer.count]
        tables[0], tables[1:] = layer.host_table, -1
        tables[0, streamed] = 0
        for row, batch in enumerate(batches, 1):
            tables[row, batch] = range(len(batch))
        handoff.fetch(self._host_tables, self._tables)
        on_gpu, *group_tables = self._tables[: 1 + len(batches), : layer.count]
        shared = len(streamed) < np.count_nonzero(counts)
        if shared:
            self._link.send(layer, x, ids, weights, on_gpu, by_flags=False)
            self._link.start(layer)

        if layer.on_gpu:
            matmul.experts(layout, matmul.Slots(layer.slots, layer.table, len(layer.on_gpu)), x, picks, inner, results)
        for index, (batch, table) in enumerate(zip(batches, group_tables, strict=True)):
            group = self._ring[index % len(self._ring)]
            slots = self._fill(group, layer, batch) if index else slots
            assert slots is not None
            group.filled.wait()
            held = matmul.Slots(slots, table, len(batch), int(counts[batch].sum()))
            matmul.experts(layout, held, x, picks, inner, results)
            group.used.record()
        if shared:
            self._link.receive(layer, results, ids, weights, on_gpu, out, by_flags=False)
        else:
            handoff.collect(results, ids, weights, on_gpu, out)
