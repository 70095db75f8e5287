"""A multi-token prediction (MTP) head: one more block, which drafts the token after next."""

import abc
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from hybrid_moe.backends.base import Backend, Linear
from hybrid_moe.backends.batch import Batch
from hybrid_moe.backends.layers import CacheFormat
from hybrid_moe.checkpoint.matrix import Projection
from hybrid_moe.models.parts.base import PartWeights, WindowCache
from hybrid_moe.models.parts.block import Block, BlockWeights
from hybrid_moe.models.parts.context import LoadContext
from hybrid_moe.models.parts.norm import Norm
from hybrid_moe.models.parts.residual import ResidualStream
from hybrid_moe.models.reader import WeightReader

_HEAD_LAG = 32  # tokens by which the head may fall behind the model, and which its window pages must hold too


class Head(Protocol):
    """A loaded MTP head of any kind."""

    @property
    def block(self) -> Block: ...

    def __call__(self, embeddings: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor: ...

    def head_input(self, hidden_states: Tensor) -> Tensor:
        """From the head's own hidden states to the input of the output layer."""


class HeadWeights(PartWeights[Head], abc.ABC):
    """An MTP head of any kind, whose caches are those of its `block`."""

    def __init__(self, block: BlockWeights) -> None:
        self.block = block
        self.window = block.window + _HEAD_LAG if block.window else 0

    def kv_bytes(self, cache: CacheFormat) -> int:
        return self.block.kv_bytes(cache)

    def window_caches(self, cache: CacheFormat) -> list[WindowCache]:
        return self.block.window_caches(cache)


class MtpNames(NamedTuple):
    """The modules of a head. It shares the model's embedding and output layer."""

    block: str
    embedding_norm: str
    hidden_norm: str
    merge: str
    output_norm: str


@dataclass(frozen=True)
class MtpHead:
    """A loaded head. Its block has a KV cache of its own, on the same pages as the model's."""

    backend: Backend
    embedding_norm: Norm
    hidden_norm: Norm
    merge: Linear
    block: Block
    output_norm: Norm

    def __call__(self, embeddings: Tensor, hidden_states: Tensor, batch: Batch) -> Tensor:
        """The hidden states that draft token i + 2, from the embedding of token i + 1 and the hidden state of token i.

        Hidden states are those after the final norm, so the result can be fed back for a further draft.
        """
        embedded = ResidualStream(self.backend, embeddings).normalized(self.embedding_norm)
        hidden = ResidualStream(self.backend, hidden_states.float()).normalized(self.hidden_norm)
        stream = ResidualStream(self.backend, self.merge(self.backend.concat([embedded, hidden])))
        self.block(stream, batch)
        return stream.normalized(self.output_norm)

    def head_input(self, hidden_states: Tensor) -> Tensor:
        return hidden_states


class MtpWeights(HeadWeights):
    """`block`, and what stands around it."""

    def __init__(self, reader: WeightReader, names: MtpNames, block: BlockWeights) -> None:
        super().__init__(block)
        self._embedding_norm = reader.norm(names.embedding_norm)
        self._hidden_norm = reader.norm(names.hidden_norm)
        merge = reader.inventory.matrix(names.merge, reader.hidden, 2 * reader.hidden)
        self._merge = Projection((merge.quantized(reader.formats.head),))  # in 4 bits, few drafts would be accepted
        self._output_norm = reader.norm(names.output_norm)
        self.nbytes = block.nbytes + self._merge.nbytes
        self.scratch = block.scratch + 4 * reader.hidden

    def load(self, context: LoadContext) -> MtpHead:
        return MtpHead(
            backend=context.backend,
            embedding_norm=self._embedding_norm.load(context),
            hidden_norm=self._hidden_norm.load(context),
            merge=context.backend.linear(self._merge, precise=True),
            block=self.block.load(context),
            output_norm=self._output_norm.load(context),
        )
