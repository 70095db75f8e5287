"""What mixes tokens in a layer. A mixer is described from the shard headers first, and loaded later."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from hybrid_moe.checkpoint.matrix import Projection
from hybrid_moe.models.ops import Batch, Ops
from hybrid_moe.moe.backend import Backend, Linear


class Loaded(NamedTuple):
    run: Callable[[Tensor, Tensor, Batch], Tensor]  # takes normalized rows, and the RoPE table
    pages: Sequence[Tensor] = ()  # by page of the KV cache
    states: Sequence[Tensor] = ()  # by slot of recurrent state


class Mixer(abc.ABC):
    nbytes: int  # of its weights
    scratch: int  # values that it holds at once, for each token
    state_bytes = 0  # for each sequence

    def cache_bytes(self, backend: str, width: int) -> int:
        """For each token, where a value takes `width` bytes."""
        return 0

    @abc.abstractmethod
    def load(self, ops: Ops, backend: Backend, pages: int, slots: int) -> Loaded: ...


def weight_bytes(*parts: Projection) -> int:
    return sum(part.nbytes for part in parts)


def joined(ops: Ops, backend: Backend, parts: Sequence[Projection]) -> Linear:
    linears = [backend.linear(part) for part in parts]
    return lambda x: ops.side_by_side([linear(x) for linear in linears])
