"""Finds every weight of our decoder in the shard headers, and counts the memory that it needs."""

from collections import Counter
from dataclasses import replace

from cpu_kernels.layout import ceil_div
from hybrid_moe.backends.hardware import Hardware
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.matrix import Projection
from hybrid_moe.models.family import Family
from hybrid_moe.models.parts.base import PartWeights, WindowCache
from hybrid_moe.models.reader import WeightFormats, WeightReader
from hybrid_moe.models.spec import DecoderSpec
from hybrid_moe.models.weights import ModelWeights
from hybrid_moe.placement.budget import MemoryNeeds
from hybrid_moe.placement.ranks import RankInfo

_HIDDEN_COPIES = 5  # of a token's activations, outside any one part
_CHUNK_TO_POOL = 4  # about so many scratch pages go with each page of the window pool


def _window_scratch(caches: Counter[WindowCache], stride: int) -> int:
    """Bytes a token, if up to `stride` equal caches share scratch pages. The pool takes `stride` times as many."""
    return sum(ceil_div(count, stride) * cache.token_bytes for cache, count in caches.items())


def _window_stride(caches: Counter[WindowCache]) -> int:
    """The one that takes the least memory. A large one saves scratch, and leaves gaps among the rarer caches."""
    strides = range(1, max(caches.values(), default=1) + 1)
    return min(strides, key=lambda stride: (stride + _CHUNK_TO_POOL) * _window_scratch(caches, stride))


class DecoderWeights(ModelWeights):
    """A model that our own decoder runs. With tensor parallel, the dense weights are the slices of `rank_info`.

    With `mtp` it includes the checkpoint's MTP head, if there is one, whose experts are those of layer `spec.depth`.
    """

    spec: DecoderSpec

    def __init__(
        self,
        family: Family,
        inventory: Inventory,
        formats: WeightFormats,
        rank_info: RankInfo | None = None,
        mtp: bool = False,
    ) -> None:
        spec = family.spec
        self.family = family
        self.spec = spec
        reader = WeightReader(inventory, spec, formats, rank_info or RankInfo(), family.zero_centred_norms)

        # A checkpoint with tied weights may store them under either name.
        table_name, head_name = family.embedding_names(inventory)
        if spec.tied and inventory.has(f"{head_name}.weight") and not inventory.has_under(table_name):
            table_name = head_name
        self.embedding = inventory.embedding(table_name, spec.vocabulary, spec.hidden)
        self.blocks = [family.block(reader, f"{inventory.nest}layers.{index}", index) for index in range(spec.depth)]
        if spec.tied and not inventory.has_under(head_name):
            head = self.embedding.matrix
        else:
            head = inventory.matrix(head_name, spec.vocabulary, spec.hidden)
        self.head = Projection((head.quantized(formats.head),))
        self.output = family.output(reader, inventory.nest)
        self.mtp = family.mtp(reader) if mtp else None
        inventory.close(spec.depth, family.has_extra_layers)

        blocks = [*self.blocks, self.mtp.block] if self.mtp else self.blocks
        moe_layers = [block.moe for block in blocks if block.moe]
        self.window = max(part.window for part in self._parts)
        self.token_input_width = reader.token_input_width
        self.experts = {moe.index: moe.experts for moe in moe_layers}
        self.router = moe_layers[0].router
        self.dense = reader.dense
        self.stored = self.embedding.dtype
        self._rope_bytes = sum(4 * rope.width for rope in reader.ropes)  # for each position

    @property
    def _parts(self) -> list[PartWeights[object]]:
        return [*self.blocks, self.output, self.mtp] if self.mtp else [*self.blocks, self.output]

    def needs(self, hardware: Hardware) -> MemoryNeeds:
        parts = self._parts
        cache = hardware.cache_format(self.stored)
        residual_and_scores = 4 * (self.spec.streams * self.spec.hidden + self.token_input_width + self.spec.experts)
        activations = _HIDDEN_COPIES * self.spec.hidden + max(part.scratch for part in parts)
        needs = self._needs(
            dense=sum(part.nbytes for part in parts) + self.head.layout.nbytes,
            embedding=self.embedding.nbytes,
            kv_per_token=sum(part.kv_bytes(cache) for part in parts) + self._rope_bytes,
            scratch_per_token=residual_and_scores + activations * hardware.activations(self.stored).itemsize,
            state=sum(part.state_bytes for part in parts),
        )
        window_caches = Counter(each for part in parts for each in part.window_caches(cache))
        stride = _window_stride(window_caches)
        window_scratch = _window_scratch(window_caches, stride)
        return replace(
            needs,
            scratch_per_token=needs.scratch_per_token + window_scratch,
            window=self.window,
            window_per_token=stride * window_scratch,
            window_stride=stride,
        )
