"""Moves pages of the KV cache and slots of recurrent state: within the device, and to RAM and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.memory import allocate
from hybrid_moe.kv_cache.allocator import MemoryKind
from hybrid_moe.offload import driver

_MAX_STAGING_BYTES = 16 << 20


def _copy(source: Tensor, target: Tensor) -> None:
    if source.is_cuda or target.is_cuda:
        target.copy_(source, non_blocking=True)  # in the order of the stream, as passes are
    else:  # torch's threads would spin against ours
        np.copyto(target.numpy(), source.numpy())


def _zero(target: Tensor) -> None:
    if target.is_cuda:
        target.zero_()
    else:
        target.numpy().fill(0)


class _Rows:
    """The layers' tensors of one kind, as bytes, and the copies of their rows in RAM."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.layers = [layer.flatten(1).view(torch.uint8) for layer in tensors]
        self._sizes = [layer.shape[1] for layer in self.layers]
        self._on_gpu = any(layer.is_cuda for layer in self.layers)
        self._on_host: dict[int, Tensor] = {}  # allocated at first use
        # Small rows cross the link together: a copy for each layer would take longer to start than to run.
        self._staging = None
        if self._on_gpu and sum(self._sizes) <= _MAX_STAGING_BYTES:
            self._staging = self.layers[0].new_empty(sum(self._sizes))

    def _host_row(self, index: int) -> Tensor:
        if index not in self._on_host:
            memory = allocate(sum(self._sizes))
            if self._on_gpu:
                driver.pin(self, [memory])  # if the system refuses, copies are slower
            self._on_host[index] = torch.from_numpy(memory)
        return self._on_host[index]

    def copy(self, source: int, target: int) -> None:
        sources = [layer[source] for layer in self.layers]
        targets = [layer[target] for layer in self.layers]
        if self._on_gpu:  # in one launch, since a turn waits for it
            torch._foreach_copy_(targets, sources)
            return
        for source_row, target_row in zip(sources, targets, strict=True):
            _copy(source_row, target_row)

    def swap_out(self, source: int, host_target: int) -> None:
        host_row = self._host_row(host_target)
        rows = [layer[source] for layer in self.layers]
        if self._staging is not None:
            _copy(torch.cat(rows, out=self._staging), host_row)
            return
        for row, part in zip(rows, host_row.split(self._sizes), strict=True):
            _copy(row, part)

    def swap_in(self, host_source: int, target: int) -> None:
        host_row = self._host_row(host_source)
        rows = [layer[target] for layer in self.layers]
        if self._staging is not None:
            _copy(host_row, self._staging)
            torch.split_with_sizes_copy(self._staging, self._sizes, out=rows)
            return
        for row, part in zip(rows, host_row.split(self._sizes), strict=True):
            _copy(part, row)


class DecoderMemory:
    """A `CacheMemory`. A page or a slot is one row in each of the layers' tensors."""

    def __init__(
        self, tensors: Mapping[MemoryKind, Sequence[Tensor]], announce: Callable[[str, Sequence[Any]], object]
    ) -> None:
        self._announce = announce
        self._rows = {kind: _Rows(layers) for kind, layers in tensors.items()}

    def copy(self, kind: MemoryKind, source: int, target: int) -> None:
        self._announce("copy", [kind, source, target])
        self._rows[kind].copy(source, target)

    def swap_out(self, kind: MemoryKind, source: int, host_target: int) -> None:
        self._announce("swap_out", [kind, source, host_target])
        if self._rows[kind].layers:
            self._rows[kind].swap_out(source, host_target)

    def swap_in(self, kind: MemoryKind, host_source: int, target: int) -> None:
        self._announce("swap_in", [kind, host_source, target])
        if self._rows[kind].layers:
            self._rows[kind].swap_in(host_source, target)

    def wipe(self, pages: list[int], kind: MemoryKind = "pages") -> None:
        """Page by page, which allocates nothing: this may follow a pass that ran out of memory."""
        self._announce("wipe", [pages, kind])
        for layer in self._rows[kind].layers:
            for page in pages:
                _zero(layer[page])

    def clear(self, kind: MemoryKind) -> None:
        """Wipe all."""
        self._announce("clear", [kind])
        for layer in self._rows[kind].layers:
            _zero(layer)
