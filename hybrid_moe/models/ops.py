"""The steps of a decoder layer other than its experts. Each backend has its own, over the same tensors."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cpu_kernels.attention import PAGE
from hybrid_moe.models.spec import Spec
from hybrid_moe.moe.backend import Backend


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


class Ops(abc.ABC):
    span_tokens = 64

    def __init__(self, backend: Backend, spec: Spec) -> None:
        self.pool, self.device, self.dtype, self.spec = backend.pool, backend.device, backend.dtype, spec

    def cache(self, pages: int) -> Tensor:
        """One layer's empty KV cache."""
        shape = pages, self.spec.kv_heads, 2, PAGE, self.spec.head_dim
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def side_by_side(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, 1)

    @abc.abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        """Add the scaled delta to the float32 residual in place, and return its RMS norm."""

    @abc.abstractmethod
    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, norms: list[Tensor], batch: Batch) -> Tensor:
        """Normalize and rotate, add to the cache, and attend. `norms` has the query and key weights, or is empty."""
