"""A decoder layer: its interface, and the form that most families have."""

from dataclasses import dataclass
from typing import Protocol

from hybrid_moe.backends.batch import Batch
from hybrid_moe.backends.layers import CacheFormat
from hybrid_moe.models.parts.base import Mixer, Mlp, PartWeights, WindowCache
from hybrid_moe.models.parts.context import LoadContext
from hybrid_moe.models.parts.moe import SparseMoe, SparseMoeWeights
from hybrid_moe.models.parts.norm import Norm
from hybrid_moe.models.parts.residual import ResidualStream
from hybrid_moe.models.reader import WeightReader


class Block(Protocol):
    """A loaded layer, which reads the residual stream and adds to it."""

    @property
    def moe(self) -> SparseMoe | None: ...

    def __call__(self, stream: ResidualStream, batch: Batch) -> None: ...


class BlockWeights(PartWeights[Block]):
    """A layer that is made of these parts, which run one after another."""

    def __init__(self, *parts: PartWeights[object]) -> None:
        self._parts = parts
        self.moe = next((part for part in parts if isinstance(part, SparseMoeWeights)), None)
        self.nbytes = sum(part.nbytes for part in parts)
        self.state_bytes = sum(part.state_bytes for part in parts)
        self.window = max(part.window for part in parts)
        largest, *others = sorted((part.scratch for part in parts), reverse=True)
        self.scratch = largest + sum(others) // 2  # the allocator reuses the smaller peaks only in part

    def kv_bytes(self, cache: CacheFormat) -> int:
        return sum(part.kv_bytes(cache) for part in self._parts)

    def window_caches(self, cache: CacheFormat) -> list[WindowCache]:
        return [each for part in self._parts for each in part.window_caches(cache)]


@dataclass(frozen=True)
class PreNormBlock:
    """A mixer and then an MLP, each after an RMS norm."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp

    @property
    def moe(self) -> SparseMoe | None:
        return self.mlp if isinstance(self.mlp, SparseMoe) else None

    def __call__(self, stream: ResidualStream, batch: Batch) -> None:
        stream.add(self.mixer(stream.normalized(self.mixer_norm), batch))
        stream.add(*self.mlp(stream.normalized(self.mlp_norm), batch))


class PreNormBlockWeights(BlockWeights):
    """These two parts, and the two norms under `layer`."""

    def __init__(self, reader: WeightReader, layer: str, mixer: PartWeights[Mixer], mlp: PartWeights[Mlp]) -> None:
        super().__init__(mixer, mlp)
        self._mixer_norm = reader.norm(f"{layer}.input_layernorm")
        self._mixer = mixer
        self._mlp_norm = reader.norm(f"{layer}.post_attention_layernorm")
        self._mlp = mlp

    def load(self, context: LoadContext) -> PreNormBlock:
        return PreNormBlock(
            mixer_norm=self._mixer_norm.load(context),
            mixer=self._mixer.load(context),
            mlp_norm=self._mlp_norm.load(context),
            mlp=self._mlp.load(context),
        )
