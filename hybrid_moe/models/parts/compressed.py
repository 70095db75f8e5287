"""DeepSeek-V4's attention: one head that is both key and value, over a short window and a compressed past.

Compressed Sparse Attention (CSA) pools few tokens into a row, and an indexer selects among the rows. Heavily Compressed
Attention (HCA) pools many, and attends to all rows. With tensor parallel, each rank runs the whole of it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cpu_kernels.scratch import MAX_INPUTS
from hybrid_moe.backends.base import Backend, Linear
from hybrid_moe.backends.batch import Batch
from hybrid_moe.backends.layers import CacheFormat
from hybrid_moe.backends.ops.sparse import Keys, Pooling, Rotation, RowCache
from hybrid_moe.checkpoint.matrix import Projection, projections
from hybrid_moe.models.parts.attention import MAX_HEADS
from hybrid_moe.models.parts.base import Mixer, PartWeights, WindowCache
from hybrid_moe.models.parts.context import LoadContext
from hybrid_moe.models.parts.indexer import Indexer, IndexerSpec, check_ratio
from hybrid_moe.models.parts.linear import load_by_head, load_side_by_side
from hybrid_moe.models.parts.norm import Norm
from hybrid_moe.models.parts.rope import Rope
from hybrid_moe.models.reader import WeightReader
from hybrid_moe.models.spec import MAX_POSITIONS, bad_config, check_size


@dataclass(frozen=True, kw_only=True)
class CompressedSpec:
    """One layer's attention, as the config gives it."""

    heads: int
    head_dim: int
    query_rank: int
    output_groups: int  # of heads, each with a low-rank projection of its own
    output_rank: int
    window: int
    rope: Rope  # on the end of each head, in neighbouring pairs
    ratio: int | None = None  # tokens in a compressed row. Some layers have only the window
    indexer: IndexerSpec | None = None

    def __post_init__(self) -> None:
        check_size("heads", self.heads, MAX_HEADS)
        check_size("head_dim", self.head_dim, 512)
        check_size("q_lora_rank", self.query_rank, MAX_INPUTS)
        check_size("o_groups", self.output_groups, MAX_HEADS)
        check_size("o_lora_rank", self.output_rank, MAX_INPUTS // self.output_groups)
        check_size("sliding_window", self.window, MAX_POSITIONS)
        check_ratio("compression ratio", 1 if self.ratio is None else self.ratio)
        if self.heads * self.head_dim % self.output_groups:
            raise bad_config(f"has {self.heads} heads, whose values do not make {self.output_groups} equal groups")


def _rotate_ends(backend: Backend, x: Tensor, rotation: Rotation, batch: Batch) -> None:
    backend.sparse.rotate(x[:, :, -rotation.table.shape[1] :], rotation, batch)


@dataclass(frozen=True)
class _Compressor:
    backend: Backend
    values_and_gates: Linear
    members: RowCache
    pooling: Pooling
    norm: Norm
    rotation: Rotation
    rows: RowCache

    def __call__(self, x: Tensor, batch: Batch) -> RowCache:
        """Add a row for each group that these tokens complete."""
        sparse = self.backend.sparse
        batch.move_window_pages(self.members.rows)
        sparse.store(self.values_and_gates(x), self.members, batch)
        pooled = sparse.pool(self.members, self.pooling, batch)
        self.backend.norm(pooled[:, None], *self.norm)
        _rotate_ends(self.backend, pooled[:, None], self.rotation, batch)
        sparse.store(pooled, self.rows, batch)
        return self.rows


class _CompressorWeights(PartWeights[_Compressor]):
    def __init__(self, reader: WeightReader, module: str, spec: CompressedSpec, width: int, precise: bool) -> None:
        assert spec.ratio is not None
        self._ratio = spec.ratio
        self._rope = spec.rope
        self._width = width
        self._precise = precise
        self._overlap = spec.indexer is not None
        copies = 2 if self._overlap else 1
        names = f"{module}.wkv", f"{module}.wgate"
        matrices = [reader.sensitive_matrix(name, copies * width, reader.hidden) for name in names]
        self._values_and_gates = projections(*matrices)
        self._position_bias = reader.inventory.take(f"{module}.ape", (spec.ratio, copies * width))
        self._norm = reader.norm(f"{module}.norm", width)
        self._member_width = 2 * copies * width
        self.window = copies * spec.ratio
        self.nbytes = sum(part.nbytes for part in self._values_and_gates)
        self.scratch = self._member_width + width

    def kv_bytes(self, cache: CacheFormat) -> int:
        return cache.row_bytes(self._width, self._ratio, self._precise)

    def window_caches(self, cache: CacheFormat) -> list[WindowCache]:
        return [WindowCache(cache.row_bytes(self._member_width, precise=True), (self._member_width,), precise=True)]

    def load(self, context: LoadContext) -> _Compressor:
        return _Compressor(
            backend=context.backend,
            values_and_gates=load_side_by_side(context.backend, self._values_and_gates),
            members=context.row_cache(self._member_width, precise=True, windowed=True),
            pooling=Pooling(self._ratio, self._width, context.vector(self._position_bias), self._overlap),
            norm=self._norm.load(context),
            rotation=Rotation(context.rope_table(self._rope), interleaved=True, ratio=self._ratio),
            rows=context.row_cache(self._width, self._ratio, self._precise),
        )


class _IndexerWeights(PartWeights[Indexer]):
    def __init__(self, reader: WeightReader, module: str, attention: CompressedSpec, spec: IndexerSpec) -> None:
        self._spec = spec
        self.compressor = _CompressorWeights(reader, f"{module}.compressor", attention, spec.dim, precise=True)
        queries = reader.sensitive_matrix(f"{module}.wq_b", spec.heads * spec.dim, attention.query_rank)
        self._queries = Projection((queries,))
        self._weights = Projection((reader.inventory.matrix(f"{module}.weights_proj", spec.heads, reader.hidden),))
        self.nbytes = self._queries.nbytes + self._weights.nbytes
        self.scratch = spec.heads * spec.dim + 2 * spec.count

    def load(self, context: LoadContext) -> Indexer:
        spec = self._spec
        backend = context.backend
        compress = self.compressor.load(context)
        project_queries = backend.linear(self._queries)
        weigh_heads = backend.linear(self._weights)
        rotation = Rotation(context.rope_table(spec.rope), interleaved=True)

        def select(x: Tensor, compressed_query: Tensor, batch: Batch) -> Tensor:
            queries = project_queries(compressed_query).view(len(x), spec.heads, spec.dim)
            _rotate_ends(backend, queries, rotation, batch)
            return backend.sparse.select(queries, weigh_heads(x), compress(x, batch), spec.count, batch)

        return select


@dataclass(frozen=True)
class CompressedAttention:
    """A loaded layer, with its caches."""

    backend: Backend
    spec: CompressedSpec
    compress_query: Linear
    query_norm: Norm
    query: Linear
    head_norm: Norm  # with no weight
    key: Linear
    key_norm: Norm
    rotation: Rotation
    recent: Keys
    compressor: _Compressor | None
    indexer: Indexer | None
    sinks: Tensor
    reduce_groups: Linear
    output: Linear

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        spec = self.spec
        backend = self.backend
        compressed_query = self.compress_query(x)
        backend.norm(compressed_query[:, None], *self.query_norm)
        queries = self.query(compressed_query).view(len(x), spec.heads, spec.head_dim)
        backend.norm(queries, *self.head_norm)
        _rotate_ends(backend, queries, self.rotation, batch)

        key = self.key(x)
        backend.norm(key[:, None], *self.key_norm)
        _rotate_ends(backend, key[:, None], self.rotation, batch)
        batch.move_window_pages(self.recent.cache.rows)
        backend.sparse.store(key, self.recent.cache, batch)

        scale = spec.head_dim**-0.5
        if self.compressor:
            selection = self.indexer(x, compressed_query, batch) if self.indexer else None
            past = Keys(self.compressor(x, batch), selection=selection)
            out = backend.sparse.attend(queries, past, scale, batch, recent=self.recent, sinks=self.sinks)
        else:
            out = backend.sparse.attend(queries, self.recent, scale, batch, sinks=self.sinks)
        _rotate_ends(backend, out, self.rotation._replace(inverse=True), batch)  # the values were rotated as keys
        return self.output(self.reduce_groups(out.view(len(x), spec.output_groups, -1)).flatten(1))


class CompressedWeights(PartWeights[Mixer]):
    """Those under `module`, by DeepSeek's own names."""

    def __init__(self, reader: WeightReader, module: str, spec: CompressedSpec) -> None:
        self._spec = spec
        reader.ropes.add(spec.rope)
        query_width = spec.heads * spec.head_dim
        reduced_width = spec.output_groups * spec.output_rank
        self._compress_query = Projection((reader.matrix(f"{module}.wq_a", spec.query_rank, reader.hidden),))
        self._query_norm = reader.norm(f"{module}.q_norm", spec.query_rank)
        self._query = Projection((reader.matrix(f"{module}.wq_b", query_width, spec.query_rank),))
        self._key = Projection((reader.matrix(f"{module}.wkv", spec.head_dim, reader.hidden),))
        key_norm = f"{module}.norm" if reader.inventory.has_under(f"{module}.norm") else f"{module}.kv_norm"
        self._key_norm = reader.norm(key_norm, spec.head_dim)
        self._sinks = reader.inventory.take(f"{module}.attn_sink", (spec.heads,))
        group_width = query_width // spec.output_groups
        self._reduce_groups = reader.inventory.matrix(f"{module}.wo_a", reduced_width, group_width)
        self._output = Projection((reader.matrix(f"{module}.wo_b", reader.hidden, reduced_width),))

        self._compressor = None
        self._indexer = None
        self._extras: list[PartWeights[object]] = []
        if spec.ratio:
            self._compressor = _CompressorWeights(reader, f"{module}.compressor", spec, spec.head_dim, precise=False)
            self._extras.append(self._compressor)
        if spec.indexer:
            self._indexer = _IndexerWeights(reader, f"{module}.indexer", spec, spec.indexer)
            self._extras += [self._indexer, self._indexer.compressor]
        parts = self._compress_query, self._query, self._key, self._output
        self.nbytes = sum(part.nbytes for part in parts) + sum(part.nbytes for part in self._extras)
        self.nbytes += 2 * reduced_width * group_width
        self.scratch = 2 * query_width + reduced_width + sum(part.scratch for part in self._extras)
        self.window = max([spec.window, *(part.window for part in self._extras)])

    def kv_bytes(self, cache: CacheFormat) -> int:
        return sum(part.kv_bytes(cache) for part in self._extras)

    def window_caches(self, cache: CacheFormat) -> list[WindowCache]:
        """`recent` is in use while the compressors run. Theirs are precise, so it shares no scratch with them."""
        recent = WindowCache(cache.row_bytes(self._spec.head_dim), (self._spec.head_dim,))
        return [recent, *(each for part in self._extras for each in part.window_caches(cache))]

    def load(self, context: LoadContext) -> CompressedAttention:
        spec = self._spec
        backend = context.backend
        key_norm = self._key_norm.load(context)
        by_group = load_by_head(backend, self._reduce_groups, spec.output_groups)
        return CompressedAttention(
            backend=backend,
            spec=spec,
            compress_query=backend.linear(self._compress_query),
            query_norm=self._query_norm.load(context),
            query=backend.linear(self._query),
            head_norm=Norm(torch.ones_like(key_norm.weight), key_norm.epsilon),
            key=backend.linear(self._key),
            key_norm=key_norm,
            rotation=Rotation(context.rope_table(spec.rope), interleaved=True),
            recent=Keys(context.row_cache(spec.head_dim, windowed=True), spec.window),
            compressor=self._compressor.load(context) if self._compressor else None,
            indexer=self._indexer.load(context) if self._indexer else None,
            sinks=context.vector(self._sinks),
            reduce_groups=backend.linear_by_head(by_group),
            output=backend.linear(self._output),
        )
