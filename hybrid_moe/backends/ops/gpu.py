"""The groups of operations on our Triton kernels."""

from collections.abc import Sequence

from torch import Tensor

from gpu_kernels import elementwise, recurrent, scan, sparse
from gpu_kernels import streams as stream_kernels
from hybrid_moe.backends.batch import Batch
from hybrid_moe.backends.ops.elementwise import Elementwise
from hybrid_moe.backends.ops.scan import Convolution, ScanInputs, ScanLayer, ScanOps
from hybrid_moe.backends.ops.sparse import Keys, Pooling, Rotation, RowCache, SparseOps, value_offset
from hybrid_moe.backends.ops.streams import Carry, StreamOps


class GpuElementwise(Elementwise):
    """The other steps are rare enough for PyTorch's kernels."""

    def scale_rows(self, x: Tensor, factors: Tensor, index: Tensor | None = None) -> None:
        elementwise.scale_rows(x, factors, index)

    def silu(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        elementwise.copy(x[:, None], out[:, None], silu=True)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        elementwise.layer_norm(x, weight, bias, epsilon)

    def norm_parts(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return stream_kernels.norm_parts(x, weight, epsilon, self._dtype)


class GpuStreamOps(StreamOps):
    """`gate_by_match` runs once in a pass, and stays on PyTorch's kernels."""

    def read(self, streams: Tensor, logits: Tensor, offset: float) -> Tensor:
        return stream_kernels.read(streams, logits, offset)

    def write(self, streams: Tensor, terms: Sequence[Tensor], logits: Tensor, carry: Carry | None) -> None:
        stream_kernels.write(streams, terms, logits, *carry or ())


class GpuScanOps(ScanOps):
    """States are transposed."""

    def convolve(self, x: Tensor, convolution: Convolution, batch: Batch) -> Tensor:
        return recurrent.convolve(x, *convolution, batch.runs, batch.positions, batch.snapshots)

    def scan(self, inputs: ScanInputs, layer: ScanLayer, batch: Batch) -> Tensor:
        mixed, steps, strengths = inputs
        return scan.scan(mixed, steps, strengths, *layer, batch.runs, batch.positions, batch.snapshots)


def _paged(cache: RowCache, batch: Batch) -> sparse.Paged:
    return sparse.Paged(cache.rows, cache.ratio, cache.page_table(batch), batch.positions, batch.sequences)


def _source(keys: Keys, batch: Batch) -> sparse.Source:
    return sparse.Source(_paged(keys.cache, batch), keys.window, keys.selection, keys.block)


class GpuSparseOps(SparseOps):
    """A cache of int8 holds FP8."""

    def rotate(self, x: Tensor, rotation: Rotation, batch: Batch) -> None:
        sparse.rotate(x, batch.positions, *rotation)

    def store(self, x: Tensor, cache: RowCache, batch: Batch) -> None:
        sparse.store(x, _paged(cache, batch))

    def pool(self, cache: RowCache, pooling: Pooling, batch: Batch) -> Tensor:
        out = cache.rows.new_empty(len(batch.positions), pooling.width)
        sparse.pool(_paged(cache, batch), pooling.ratio, pooling.bias, pooling.overlap, out)
        return out

    def select(self, queries: Tensor, weights: Tensor | None, cache: RowCache, count: int, batch: Batch) -> Tensor:
        return sparse.select(queries, weights, _paged(cache, batch), count)

    def attend(
        self,
        queries: Tensor,
        keys: Keys,
        scale: float,
        batch: Batch,
        *,
        rope_queries: Tensor | None = None,
        recent: Keys | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        offset = value_offset(queries, rope_queries, keys.cache)
        recent_source = _source(recent, batch) if recent else None
        return sparse.attend(queries, rope_queries, _source(keys, batch), recent_source, offset, sinks, scale)
