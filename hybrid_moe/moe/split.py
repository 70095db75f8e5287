"""One layer's experts in memory: each on the GPU or in RAM, never both."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from cpu_kernels.experts import Experts
from cpu_kernels.memory import allocate
from cpu_kernels.pool import Pool
from hybrid_moe.checkpoint.loading import Loader
from hybrid_moe.checkpoint.matrix import Expert


class Split:
    def __init__(self, pool: Pool, device: torch.device, experts: Sequence[Expert], on_gpu: Sequence[int]) -> None:
        self.layout, self.count, self.on_gpu = experts[0].layout, len(experts), tuple(on_gpu)
        self.on_cpu = sorted(set(range(self.count)) - set(on_gpu))
        self.cpu = Experts(pool, self.layout, self.count, self.on_cpu)
        self.slots = torch.empty(len(on_gpu), self.layout.nbytes, dtype=torch.uint8, device=device)
        self.host_table = np.full(self.count, -1, np.int32)  # each expert's slot
        self.host_table[list(on_gpu)] = range(len(on_gpu))
        self.table = torch.tensor(self.host_table, device=device)
        self.foresee: Callable[[torch.Tensor], torch.Tensor] | None = None  # likely ids, from an earlier layer's input

    def loaders(self, experts: Sequence[Expert]) -> list[Loader]:
        """Calls that fill the memory, in any order or at once."""
        return [(self.layout.nbytes, functools.partial(self._load, *numbered)) for numbered in enumerate(experts)]

    def _load(self, index: int, expert: Expert) -> None:
        slot = self.host_table[index]
        if slot < 0 and len(self.cpu.slices) == 1:
            expert.pack(self.cpu.slices[0][0][self.cpu.homes[index]])
            return
        expert.pack(packed := allocate(self.layout.nbytes))
        if slot < 0:
            self.cpu.store(index, packed)
        else:
            self.slots[slot].copy_(torch.from_numpy(packed))
