"""What parts are given as they load."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid_moe.backends.base import Backend, Finish
from hybrid_moe.backends.ops.sparse import RowCache
from hybrid_moe.checkpoint.loading import Loader
from hybrid_moe.checkpoint.matrix import Expert
from hybrid_moe.checkpoint.shards import Entry
from hybrid_moe.models.parts.rope import Rope
from hybrid_moe.offload.layer_experts import LayerExperts
from hybrid_moe.parallel.world import World

StartExperts = Callable[[Tensor, Tensor, Tensor], Finish]  # as `Backend.start`, for one layer
# From ids [tokens, 1 + PREVIOUS_IDS], each token's and then those before it or -1, to floats for each token.
TokenReader = Callable[[np.ndarray], np.ndarray]

_MOST_SPAN_TOKENS = 256


class RoutedExperts(NamedTuple):
    """The routed experts, by layer. A plan places them, so their memory is made before the parts are."""

    layer_experts: Mapping[int, LayerExperts]  # the whole ones that this rank holds
    starts: Mapping[int, StartExperts]  # which may involve other ranks
    loaders: list[Loader]


class Capacity(NamedTuple):
    """What a plan made room for."""

    positions: int  # of one sequence
    chunk: int  # tokens in one pass
    pages: int  # of the KV cache
    states: int  # slots of recurrent state
    window_pages: int = 0
    window_stride: int = 1  # see `Plan`
    window_scratch: int = 0


@dataclass
class LastSelection:
    """That of the last indexer to run, for layers that share it."""

    selection: Tensor | None = None


class LoadContext:
    """The backend, and the memory that a part asks for. It keeps every cache, so that the engine can copy pages."""

    def __init__(self, backend: Backend, capacity: Capacity, routed: RoutedExperts, world: World | None = None) -> None:
        """`world` is given with tensor parallel."""
        self.backend = backend
        self.capacity = capacity
        self.routed = routed
        self.world = world
        self.pages: list[Tensor] = []  # each is indexed by page of the KV cache
        self.windows: list[Tensor] = []  # each is indexed by window page
        self.states: list[Tensor] = []  # each is indexed by slot of recurrent state
        self.span_tokens = _MOST_SPAN_TOKENS  # the longest query block that every attention layer takes
        self.token_readers: list[tuple[slice, TokenReader]] = []  # with their columns of `Batch.token_inputs`
        self.last_selection = LastSelection()
        self._position_tables: dict[Hashable, Tensor] = {}
        self._unused_window_caches: dict[Hashable, list[Tensor]] = {}
        self._lock = threading.Lock()

    def vector(self, entry: Entry) -> Tensor:
        """A small weight, in float32 on the device."""
        return entry.tensor().to(self.backend.device, torch.float32)

    def dense_expert(self, expert: Expert) -> LayerExperts:
        """Load an MLP as a layer of one expert, on the device of the dense weights."""
        on_gpu = () if self.backend.pool.caller_works else (0,)
        with self._lock:  # the first of a layout compiles its kernels
            layer = self.backend.store.fixed([expert], on_gpu)
        layer.load(0, expert)
        return layer

    def position_table(self, key: Hashable, make: Callable[[int], Tensor]) -> Tensor:
        """A table with a row for each position. Layers that give the same `key` share one."""
        with self._lock:
            if key not in self._position_tables:
                self._position_tables[key] = make(self.capacity.positions).to(self.backend.device)
            return self._position_tables[key]

    def rope_tables(self) -> dict[Rope, Tensor]:
        """All that layers have asked for."""
        return {key: table for key, table in self._position_tables.items() if isinstance(key, Rope)}

    def rope_table(self, rope: Rope) -> Tensor:
        return self.position_table(rope, rope.table)

    def kv_cache(self, heads: int, kv_heads: int, head_dim: int, windowed: bool) -> Tensor:
        self._limit_spans(self.backend.span_tokens(heads, kv_heads, head_dim))
        allocate = functools.partial(self.backend.kv_cache, kv_heads=kv_heads, head_dim=head_dim)
        return self._window_cache(("heads", kv_heads, head_dim), allocate) if windowed else self._paged_cache(allocate)

    def latent_cache(self, heads: int, width: int) -> Tensor:
        self._limit_spans(self.backend.latent_span_tokens(heads, width))
        return self._paged_cache(functools.partial(self.backend.latent_cache, width=width))

    def row_cache(self, width: int, ratio: int = 1, precise: bool = False, windowed: bool = False) -> RowCache:
        allocate = functools.partial(self.backend.sparse.empty_rows, ratio=ratio, width=width, precise=precise)
        rows = self._window_cache(("rows", width, precise), allocate) if windowed else self._paged_cache(allocate)
        return RowCache(rows, ratio, windowed)

    def add_token_reader(self, columns: slice, reader: TokenReader) -> None:
        self.token_readers.append((columns, reader))

    def _limit_spans(self, span_tokens: int) -> None:
        with self._lock:
            self.span_tokens = min(self.span_tokens, span_tokens)

    def _paged_cache(self, allocate: Callable[[int], Tensor]) -> Tensor:
        cache = allocate(self.capacity.pages)
        self.pages.append(cache)
        return cache

    def _window_cache(self, kind: Hashable, allocate: Callable[[int], Tensor]) -> Tensor:
        """Up to `window_stride` caches of a kind start at neighbouring pages of one tensor.

        A block table's entries for the pool are multiples of that stride, which gives each cache pages of its own.
        Those for scratch pages are neighbours, so the caches share them.
        """
        stride = self.capacity.window_stride
        pool_end = self.capacity.window_pages * stride
        with self._lock:
            if not self._unused_window_caches.get(kind):
                whole = allocate(pool_end + self.capacity.window_scratch + stride - 1)
                self.windows.append(whole[:pool_end].view(self.capacity.window_pages, -1))
                self._unused_window_caches[kind] = [whole[first:] for first in range(stride)]
            return self._unused_window_caches[kind].pop()

    def recurrent_states(self, heads: int, key_dim: int, value_dim: int) -> Tensor:
        states = self.backend.recurrent_states(self.capacity.states, heads, key_dim, value_dim)
        self.states.append(states)
        return states

    def convolution_tails(self, length: int, channels: int) -> Tensor:
        """Each sequence's last inputs to a short convolution."""
        tails = torch.zeros(self.capacity.states, length, channels, dtype=torch.float32, device=self.backend.device)
        self.states.append(tails)
        return tails
