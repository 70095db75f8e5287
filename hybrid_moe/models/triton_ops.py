"""Decoder steps on the GPU: our Triton kernels, and cuBLAS for float weights."""

from torch import Tensor

from gpu_kernels import attention, norm
from hybrid_moe.models.ops import Batch, Ops
from hybrid_moe.models.spec import Spec
from hybrid_moe.moe.backend import Backend


class TritonOps(Ops):
    def __init__(self, backend: Backend, spec: Spec) -> None:
        super().__init__(backend, spec)
        self.span_tokens = attention.span_rows(spec.head_dim, self.device) * spec.kv_heads // spec.heads

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        return norm.add_norm(residual, delta, float(self.spec.residual_scale), weight, self.spec.epsilon, self.dtype)

    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, norms: list[Tensor], batch: Batch) -> Tensor:
        spec, (q_norm, k_norm) = self.spec, norms or (None, None)
        inputs = attention.Inputs(qkv, cache, rope, batch.positions, batch.sequences, batch.page_table)
        spans = None if batch.decoding else batch.spans
        return attention.attention(inputs, spans, q_norm, k_norm, spec.epsilon, spec.attention_scale, spec.window)
