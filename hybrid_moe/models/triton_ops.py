"""Decoder steps on the GPU: our Triton kernels, and cuBLAS for float weights."""

import torch
from torch import Tensor

from gpu_kernels import attention, matmul, norm
from hybrid_moe.models.blueprint import Projection
from hybrid_moe.models.ops import Batch, Linear, Ops, packed
from hybrid_moe.models.spec import Spec
from hybrid_moe.moe.backend import Backend


class TritonOps(Ops):
    def __init__(self, backend: Backend, spec: Spec) -> None:
        super().__init__(backend, spec)
        self.span_tokens = attention.span_rows(spec.head_dim, self.device) * spec.kv_heads // spec.heads

    def linear(self, projection: Projection, precise: bool = False) -> Linear:
        layout, dtype = projection.layout, torch.float32 if precise else self.dtype
        bias = self.bias(projection, dtype)
        if layout.format.quantized or self.device.type != "cuda":
            weights = torch.from_numpy(packed(projection)).to(self.device)

            def run(x: Tensor) -> Tensor:
                out = x.new_empty(len(x), layout.outputs, dtype=dtype)
                matmul.linear(layout, weights, bias, x, out)
                return out

            return run

        weight, first = torch.empty(layout.outputs, layout.inputs, dtype=self.dtype, device=self.device), 0
        for matrix in projection.matrices:
            for offset, piece in matrix.pieces(16 << 20):
                weight[first + offset :][: piece.layout.outputs] = piece.floats().to(self.device)
            first += matrix.layout.outputs
        if precise:
            return lambda x: torch.mm(x, weight.T, out_dtype=torch.float32)
        return lambda x: torch.nn.functional.linear(x, weight, bias)

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        return norm.add_norm(residual, delta, float(self.spec.residual_scale), weight, self.spec.epsilon, self.dtype)

    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, norms: list[Tensor], batch: Batch) -> Tensor:
        spec, (q_norm, k_norm) = self.spec, norms or (None, None)
        inputs = attention.Inputs(qkv, cache, rope, batch.positions, batch.sequences, batch.page_table)
        spans = None if batch.decoding else batch.spans
        return attention.attention(inputs, spans, q_norm, k_norm, spec.epsilon, spec.attention_scale, spec.window)
