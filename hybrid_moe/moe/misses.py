"""Notes each pass's picks for the expert cache, and has the GPU fetch its share of a step's misses."""

import torch
from torch import Tensor

from gpu_kernels import cache as kernels
from gpu_kernels import handoff
from hybrid_moe.moe.cache import NOTED_TOKENS, ExpertCache
from hybrid_moe.moe.link import runs
from hybrid_moe.moe.split import Split


class Misses:
    def __init__(self, cache: ExpertCache) -> None:
        self._cache, device = cache, cache.slots.device
        self._ledgers = kernels.Ledger(*cache.ledger), kernels.Ledger(*cache.mirror)
        self._jobs = torch.zeros(2 * len(cache.quotas), dtype=torch.int32, device=device)
        self._runs = {
            layer: torch.tensor(runs(layer, cache.link.addresses[layer]), device=device)
            for layer in cache.rows
            if layer in cache.link.addresses
        }

    def _fetches(self, layer: Split) -> bool:
        """A graph keeps the answer, so capture again after the quotas change."""
        return layer in self._runs and bool(self._cache.quotas[-1])

    def note(self, layer: Split, ids: Tensor) -> None:
        """For a long prompt, in place of `take`."""
        last = ids[-NOTED_TOKENS:].flatten()
        handoff.copy(last, self._cache.noted[self._cache.rows[layer], : len(last)])

    def take(self, layer: Split, ids: Tensor) -> None:
        """Before anything reads the layer's table."""
        row, jobs = self._cache.rows[layer], self._jobs if self._fetches(layer) else None
        kernels.take(ids, self._cache.noted[row], *self._ledgers, jobs, row * layer.count, layer.count)

    def fetch(self, layer: Split) -> None:
        """Before anything reads the slots."""
        if self._fetches(layer):
            kernels.fetch(self._jobs, self._runs[layer], layer.slots.view(torch.int32))
