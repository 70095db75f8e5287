"""The backend for an NVIDIA GPU."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence

import torch
import triton
from torch import Tensor

from cpu_kernels.attention import PAGE
from cpu_kernels.pool import Pool
from cpu_kernels.routing import Routing
from gpu_kernels import attention, elementwise, handoff, latent, lora, matmul, norm, plain_matvec, recurrent
from gpu_kernels.routing import route
from hybrid_moe.backends import triton_cache
from hybrid_moe.backends.base import Backend, BackendOptions, Finish, Linear, Route
from hybrid_moe.backends.batch import Batch
from hybrid_moe.backends.capture import capturing
from hybrid_moe.backends.layers import AttentionLayer, GatedDeltaLayer, LatentLayer
from hybrid_moe.backends.libraries import LibraryChooser
from hybrid_moe.backends.ops.gpu import GpuElementwise, GpuScanOps, GpuSparseOps, GpuStreamOps
from hybrid_moe.checkpoint.matrix import Matrix, Projection
from hybrid_moe.offload.hybrid import HybridExperts, run_on_gpu
from hybrid_moe.offload.layer_experts import LayerExperts, Predictor
from hybrid_moe.offload.ring import SharedStreaming

log = logging.getLogger(__name__)

_UPLOAD_BYTES = 16 << 20  # of a dense matrix at a time, so that the RAM never holds a second copy of a large one
_LATENT_SPAN_TOKENS = 64
_ANY_TOKENS = 1 << 30


@functools.cache
def _announce_compiling() -> None:
    log.info("Compiling GPU kernels; later starts reuse them")


def has_compiled() -> bool:
    """Whether this process has needed a kernel that was not in Triton's cache."""
    return _announce_compiling.cache_info().currsize > 0


def _on_compile(*, cache_hit: bool, **_: object) -> None:
    if not cache_hit:
        _announce_compiling()


triton.knobs.compilation.listener = triton.knobs.compilation.listener or _on_compile
triton_cache.install()
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns without it, and later ones would use no FMA


def _kernel_inputs(x: Tensor, layer: AttentionLayer | LatentLayer, batch: Batch) -> attention.Inputs:
    return attention.Inputs(x, layer.cache, layer.rope, batch.positions, batch.sequences, batch.page_table)


class _Uploader:
    """Small copies between passes. The GPU idles meanwhile, and a graph starts several times sooner than a kernel."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by the target's address

    def __call__(self, source: Tensor, target: Tensor) -> None:
        graph = self._graphs.get(target.data_ptr())
        if graph:
            graph.replay()
            return
        handoff.copy(source, target)
        if self._device.type == "cuda":
            with capturing() as graph:
                handoff.copy(source, target)
            self._graphs[target.data_ptr()] = graph


class TritonBackend(Backend):
    """Our Triton kernels, with the experts in RAM on the CPU workers meanwhile. It also runs in the interpreter."""

    def __init__(
        self, pool: Pool, device: torch.device, dtype: torch.dtype, options: BackendOptions | None = None
    ) -> None:
        if device.type == "cuda":
            triton_cache.compute_key_meanwhile()
        options = options or BackendOptions()
        library = LibraryChooser(options.library, device, dtype)
        super().__init__(pool, device, dtype, options, _Uploader(device), library)
        self.hybrid: HybridExperts | None = None  # once `prepare` has been given a layer with experts in RAM

    @property
    def _cache_dtype(self) -> torch.dtype:
        return torch.int8 if self.options.fp8_cache else self.dtype  # the kernels decode FP8 from bytes

    def _choose_ops(self) -> None:
        self.elementwise = GpuElementwise(self.dtype)
        self.sparse = GpuSparseOps(self.device, self.dtype, self._cache_dtype)
        self.streams = GpuStreamOps()
        self.scan = GpuScanOps()

    # Dense layers

    def _linear(self, projection: Projection, precise: bool) -> Linear:
        if projection.layout.format.quantized or self.device.type != "cuda":
            return self._packed_linear(projection, precise)
        return self._float_linear(projection, precise)

    def _packed_linear(self, projection: Projection, precise: bool) -> Linear:
        layout = projection.layout
        out_dtype = torch.float32 if precise else self.dtype
        packed = torch.from_numpy(projection.packed()).to(self.device)

        def multiply(x: Tensor) -> Tensor:
            out = x.new_empty(len(x), layout.outputs, dtype=out_dtype)
            matmul.linear(layout, packed, x, out)
            return out

        return multiply

    def _float_linear(self, projection: Projection, precise: bool) -> Linear:
        """On cuBLAS, but for one token."""
        layout = projection.layout
        out_dtype = torch.float32 if precise else self.dtype
        weight = torch.empty(layout.outputs, layout.inputs, dtype=self.dtype, device=self.device)
        targets = weight.split([matrix.layout.outputs for matrix in projection.matrices])
        for matrix, target in zip(projection.matrices, targets, strict=True):
            for first, piece in matrix.pieces(_UPLOAD_BYTES):
                target[first : first + piece.layout.outputs] = piece.floats().to(self.device)
        bias = projection.bias()
        if bias is not None:
            bias = bias.to(self.device, out_dtype)

        def multiply(x: Tensor) -> Tensor:
            if len(x) == 1:
                return plain_matvec.launch(weight, bias, x, x.new_empty(1, len(weight), dtype=out_dtype))
            if not precise:
                return torch.nn.functional.linear(x, weight, bias)
            out = torch.mm(x, weight.T, out_dtype=torch.float32)
            return out if bias is None else out.add_(bias)

        return multiply

    def linear_by_head(self, weights: Tensor) -> Linear:
        """On cuBLAS, but for one token."""
        on_device = weights.to(self.device, self.dtype).contiguous()
        for_many = super().linear_by_head(on_device)
        if self.device.type != "cuda":
            return for_many

        def multiply(x: Tensor) -> Tensor:
            if len(x) > 1:
                return for_many(x)
            return plain_matvec.launch(on_device.flatten(0, 1), None, x[0], x.new_empty(1, *on_device.shape[:2]))

        return multiply

    def _add_updates(self, x: Tensor, updates: Tensor, rank: int, out: Tensor) -> None:
        lora.add(x, updates, rank, self.adapters.on_device, out)

    def router(self, matrix: Matrix, routing: Routing, correction: Tensor | None = None) -> Route:
        stored = matrix.floats()
        weight = stored.to(self.device, self.dtype if stored.itemsize == 2 else torch.float32)
        bias = matrix.bias.tensor().to(self.device, torch.float32) if matrix.bias else None
        return lambda x: route(x, weight, routing, bias, correction)

    # Row by row

    def add_norm(
        self, residual: Tensor, deltas: Sequence[Tensor], scale: float, weight: Tensor, epsilon: float
    ) -> Tensor:
        return norm.add_norm(residual, deltas, float(scale), weight, epsilon, self.dtype)

    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        norm.norm(x, weight, epsilon)

    def gate(self, x: Tensor, gates: Tensor, silu: bool) -> Tensor:
        out = x if x.dtype == self.dtype else torch.empty_like(x, dtype=self.dtype)
        return norm.gate(x, gates, out, silu)

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        for source, target in pairs:
            elementwise.copy(source, target)

    # Attention and recurrent layers

    def kv_cache(self, pages: int, kv_heads: int, head_dim: int) -> Tensor:
        return self._paged(pages, kv_heads, head_dim, self._cache_dtype)

    def latent_cache(self, pages: int, width: int) -> Tensor:
        return torch.zeros(pages, PAGE, width, dtype=self._cache_dtype, device=self.device)

    def recurrent_states(self, slots: int, heads: int, key_dim: int, value_dim: int) -> Tensor:
        return super().recurrent_states(slots, heads, value_dim, key_dim)  # the kernel keeps them transposed

    def span_tokens(self, heads: int, kv_heads: int, head_dim: int) -> int:
        return attention.span_rows(head_dim, self.device) * kv_heads // heads

    def latent_span_tokens(self, heads: int, width: int) -> int:
        return _LATENT_SPAN_TOKENS

    def attention(self, qkv: Tensor, layer: AttentionLayer, batch: Batch) -> Tensor:
        inputs = _kernel_inputs(qkv, layer, batch)
        spans = None if batch.decoding else batch.spans
        norms = [weight for weight in (layer.query_norm, layer.key_norm) if weight is not None]
        return attention.attention(
            inputs, spans, norms, layer.sinks, layer.epsilon, layer.scale, layer.window, batch.last_visible
        )

    def latent_attention(
        self, absorbed: Tensor, rope_queries: Tensor, latents: Tensor, layer: LatentLayer, batch: Batch
    ) -> Tensor:
        inputs = _kernel_inputs(latents, layer, batch)
        spans = None if batch.decoding else batch.spans
        return latent.attend(inputs, absorbed, rope_queries, spans, _LATENT_SPAN_TOKENS, layer.scale)

    def gated_delta(self, x: Tensor, layer: GatedDeltaLayer, batch: Batch) -> Tensor:
        return recurrent.recur(x, *layer, batch.runs, batch.positions, batch.snapshots)

    # Experts

    @property
    def graph_tokens(self) -> int:
        return self.hybrid.graph_tokens if self.hybrid else _ANY_TOKENS

    def prepare(
        self,
        layers: Sequence[LayerExperts],
        top_k: int,
        capacity: int,
        predictors: Mapping[LayerExperts, Predictor] | None = None,
    ) -> None:
        for layer in layers:
            if layer.library:
                layer.library.finish()
        offloaded = [layer for layer in layers if layer.on_cpu]
        if offloaded:
            self.store.link.register(offloaded)
            streaming = self.options.streaming or SharedStreaming()
            self.hybrid = HybridExperts(
                self.store, offloaded, top_k, capacity, predictors or {}, streaming, self.options.miss_share
            )

    def calibrate(self, miss_share: float | str | None = None) -> None:
        if self.hybrid:
            self.hybrid.calibrate(miss_share)

    def _begin_pass(self, tokens: int, decoding: bool) -> None:
        if self.hybrid:
            self.hybrid.settle()
        super()._begin_pass(tokens, decoding)

    def start(self, layer: LayerExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Finish:
        if self.hybrid and layer.on_cpu:
            return self.hybrid.start(layer, x, ids, weights)
        return run_on_gpu(layer, x, ids, weights)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        if self.hybrid:
            self.hybrid.handoff.check()  # before the sync, which workers that never answered would not end
        self.pool.sync()
