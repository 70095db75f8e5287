"""The interfaces between parts."""

import abc
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from hybrid_moe.backends.batch import Batch
from hybrid_moe.backends.layers import CacheFormat
from hybrid_moe.models.parts.context import LoadContext

Loaded = TypeVar("Loaded", covariant=True)

Mixer = Callable[[Tensor, Batch], Tensor]  # mixes tokens: from normalized rows to what is added to the residual
Mlp = Callable[[Tensor, Batch], list[Tensor]]  # works on each token alone: to one or two terms that are added


class WindowCache(NamedTuple):
    """A cache of window pages. Equal ones can share scratch pages."""

    token_bytes: int
    shape: tuple[int, ...]
    precise: bool = False


class PartWeights(abc.ABC, Generic[Loaded]):
    """A part as the shard headers describe it."""

    nbytes: int  # of the weights that it loads, which routed experts are not among
    scratch: int  # values that it holds at once, for each token
    state_bytes: int = 0  # for each sequence
    window: int = 0  # the tokens that its window pages must hold

    def kv_bytes(self, cache: CacheFormat) -> int:
        """For each token."""
        return 0

    def window_caches(self, cache: CacheFormat) -> list[WindowCache]:
        """Those that it will ask its `LoadContext` for."""
        return []

    @abc.abstractmethod
    def load(self, context: LoadContext) -> Loaded:
        """Read the weights. Several parts load at once, on threads."""
