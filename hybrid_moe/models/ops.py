"""The steps of a decoder layer other than its experts. Each backend has its own, over the same tensors."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.attention import PAGE
from cpu_kernels.memory import allocate
from hybrid_moe.models.blueprint import Projection
from hybrid_moe.models.spec import Spec
from hybrid_moe.moe.backend import Backend

Linear = Callable[[Tensor], Tensor]


class Piece(NamedTuple):
    """One sequence's part of a pass."""

    ids: Sequence[int]
    start: int  # the first one's position
    pages: list[int]
    scored: int  # how many of its last tokens need logits


class Batch(NamedTuple):
    """Where the tokens of a pass belong in the paged KV cache. All int32."""

    positions: Tensor  # [tokens]
    sequences: Tensor  # [tokens]: rows of the page table
    page_table: Tensor  # [sequences, pages]
    spans: Tensor  # [count, 2]: first token and length of runs of neighbouring positions, of `span_tokens` at most
    decoding: bool  # each token is of a different sequence


def packed(projection: Projection) -> np.ndarray:
    memory, first = allocate(projection.layout.nbytes), 0
    for matrix in projection.matrices:
        matrix.pack(projection.layout, memory, first)
        first += matrix.layout.outputs
    return memory


class Ops(abc.ABC):
    span_tokens = 64

    def __init__(self, backend: Backend, spec: Spec) -> None:
        self.pool, self.device, self.dtype, self.spec = backend.pool, backend.device, backend.dtype, spec

    def bias(self, projection: Projection, dtype: torch.dtype) -> Tensor | None:
        biases = [entry.tensor().to(self.device, dtype) for entry in projection.biases]
        return torch.cat(biases) if biases else None

    def cache(self, pages: int) -> Tensor:
        """One layer's empty KV cache."""
        shape = pages, self.spec.kv_heads, 2, PAGE, self.spec.head_dim
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    @abc.abstractmethod
    def linear(self, projection: Projection, precise: bool = False) -> Linear:
        """Load a dense layer. A precise one returns float32."""

    def side_by_side(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, 1)

    @abc.abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        """Add the scaled delta to the float32 residual in place, and return its RMS norm."""

    @abc.abstractmethod
    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, norms: list[Tensor], batch: Batch) -> Tensor:
        """Normalize and rotate, add to the cache, and attend. `norms` has the query and key weights, or is empty."""
