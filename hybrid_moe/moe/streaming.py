"""Long prompts: the busiest experts in RAM pass through a ring of GPU slots, while the CPU computes the others."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.pool import Job
from gpu_kernels import handoff, matmul, routing
from hybrid_moe.moe.handoff import Handoff
from hybrid_moe.moe.pinning import pin
from hybrid_moe.moe.split import Split
from hybrid_moe.placement.streaming import Costs, choose_streamed, head_start, ring_shape

log = logging.getLogger(__name__)

_SAMPLE_ROWS, _SAMPLE_BYTES = (1, 4, 16, 32, 128), 96 << 20


class _Group:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.filled, self.used = torch.cuda.Event(), torch.cuda.Event()

    def slots(self, layer: Split, count: int) -> Tensor:
        return self.memory[: count * layer.layout.nbytes].view(count, -1)


_Batch = tuple[Split, np.ndarray]  # experts that fill one group


class Streamer:
    def __init__(self, link: Handoff, layers: Sequence[Split]) -> None:
        self._link, self._copies = link, torch.cuda.Stream(link.device)
        largest, experts = max(layer.layout.nbytes for layer in layers), max(layer.count for layer in layers)
        groups, self._size = ring_shape(largest, experts)
        self._ring = [_Group(self._size * largest, link.device) for _ in range(groups)]
        self._free = collections.deque(self._ring)
        self._shared = True  # whether the CPU had a share of the last layer
        self._awaited: Split | None = None  # the layer whose first experts are already on their way
        self._filling: collections.deque[tuple[_Batch, _Group]] = collections.deque()
        # Row 0 marks all that the GPU computes. Each later row gives the slots of one group.
        shape = 2 + -(-experts // self._size), -(-experts // 4) * 4
        self._host_tables = torch.empty(shape, dtype=torch.int32, pin_memory=link.device.type == "cuda")
        self._tables = torch.empty_like(self._host_tables, device=link.device)
        self._sources = {layer: [(torch.from_numpy(m), runs) for m, runs in layer.cpu.slices] for layer in layers}
        pinned = list(itertools.takewhile(lambda layer: pin(self, [m for m, _ in layer.cpu.slices]), layers))
        self._staged = [*layers[len(pinned) :]]
        self.costs = self.staged_costs = self._calibrate(pinned or layers)
        if self._staged:
            log.warning(
                "The system page-locked the experts of only %d of %d layers. In long prompts the others pass through "
                "the driver's pinned staging buffer, which is slower",
                len(pinned),
                len(layers),
            )
            self.staged_costs = dataclasses.replace(self.costs, link=self._calibrate(self._staged).link)

    def _fill(self, group: _Group, layer: Split, experts: np.ndarray) -> None:
        """Start copying experts into a group, after its last reader."""
        slots = group.slots(layer, len(experts))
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

    def _calibrate(self, layers: Sequence[Split]) -> Costs:
        """Time both sides at once, each sample on another layer, so that its weights come from RAM."""
        turns, pool, cpu, link = itertools.cycle(layers), self._link.pool, [], []
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        noise = np.random.default_rng(0).standard_normal((_SAMPLE_ROWS[-1], layers[0].layout.hidden), np.float32)
        for rows in _SAMPLE_ROWS * 3:
            layer, other = next(turns), next(turns)
            experts = np.array(layer.on_cpu[: max(1, _SAMPLE_BYTES // layer.layout.nbytes)], np.int32)
            ids, weights = np.tile(experts, (rows, 1)), np.ones((rows, len(experts)), np.float32)
            job = Job(layer.cpu.stages(noise[:rows], ids, weights, noise[:rows].copy()))
            sent = np.array(other.on_cpu[: self._size])
            pool.wake()
            start.record(self._copies)
            for group in self._ring:
                self._fill(group, other, sent)
                if group is self._ring[0]:
                    pool.submit(job)
            end.record(self._copies)
            pool.sync()
            end.synchronize()
            link.append(start.elapsed_time(end) / 1e3 / (len(self._ring) * len(sent) * other.layout.nbytes))
            (stats,) = layer.cpu.stats
            cpu.append((stats["ended"] - stats["started"]) / 1e9 / (len(experts) * layer.layout.nbytes))
        return Costs(float(np.median(link)), _SAMPLE_ROWS, tuple(np.median(np.reshape(cpu, (3, -1)), 0).tolist()))

    def _batches(self, layer: Split, experts: np.ndarray) -> list[_Batch]:
        return [(layer, experts[first : first + self._size]) for first in range(0, len(experts), self._size)]

    def _top_up(self, waiting: collections.deque[_Batch]) -> None:
        while waiting and self._free:
            self._fill(self._free[0], *waiting[0])
            self._filling.append((waiting.popleft(), self._free.popleft()))

    def _empty(self) -> None:
        """Forget the copies of a pass that was cut short."""
        self._filling.clear()
        self._free = collections.deque(self._ring)
        for group in self._ring:
            group.used.record()

    def run(self, layer: Split, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        layout, picks = layer.layout, routing.sort(ids, layer.count)
        inner, results = (x.new_empty(ids.numel(), width) for width in (layout.inner, layout.hidden))
        if self._awaited is not layer:
            self._empty()
        self._awaited = None
        batches = [batch for batch, _ in self._filling]
        early = [expert for _, experts in batches for expert in experts]
        # The CPU idles until Python has started it, so all that can be queued before the counts are known, is.
        if posted := self._shared:
            self._link.send(layer, x, ids, weights, layer.table, by_flags=False)
        self._link.pool.wake()
        counts = picks.counts.cpu().numpy() * (layer.host_table < 0)
        left = counts.copy()
        left[early] = 0
        costs, mail_bytes = self.staged_costs if layer in self._staged else self.costs, 8 * x.numel()
        chosen = choose_streamed(costs, left, len(early), layout.nbytes, mail_bytes)
        left[chosen] = 0
        shared = self._shared = bool(left.any())
        if shared:
            if not posted:
                self._link.send(layer, x, ids, weights, layer.table, by_flags=False)
            self._link.start(layer, left == 0, len(x))

        waiting = collections.deque(self._batches(layer, chosen))
        batches += waiting
        if (later := self._link.successors.get(layer)) and later not in self._staged:
            count = head_start(costs, int(np.count_nonzero(counts * (left == 0))), shared, layout.nbytes, mail_bytes)
            waiting += self._batches(later, np.array(later.on_cpu[:count], np.int64))[: len(self._ring)]
        self._top_up(waiting)
        tables = self._host_tables.numpy()[:, : layer.count]
        tables[0], tables[1:] = layer.host_table, -1
        for row, (_, experts) in enumerate(batches, 1):
            tables[0, experts], tables[row, experts] = 0, range(len(experts))
        handoff.copy(self._host_tables, self._tables)
        on_gpu, *group_tables = self._tables[: 1 + len(batches), : layer.count]
        if layer.on_gpu:
            matmul.experts(layout, matmul.Slots(layer.slots, layer.table, len(layer.on_gpu)), x, picks, inner, results)
        for (_, experts), table in zip(batches, group_tables, strict=True):
            group = self._filling[0][1]
            group.filled.wait()
            if rows := int(counts[experts].sum()):
                held = matmul.Slots(group.slots(layer, len(experts)), table, len(experts), rows)
                matmul.experts(layout, held, x, picks, inner, results)
            group.used.record()
            self._free.append(self._filling.popleft()[1])
            self._top_up(waiting)
        self._awaited = later
        if shared:
            self._link.receive(layer, results, ids, weights, on_gpu, out, by_flags=False)
        else:
            handoff.collect(results, ids, weights, on_gpu, out)
