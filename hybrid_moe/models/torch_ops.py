"""Decoder steps in plain PyTorch: the slow reference."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from cpu_kernels.attention import PAGE
from hybrid_moe.models.ops import Batch, Ops


class TorchOps(Ops):
    span_tokens = 256

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        if delta is not None:
            residual += self.spec.residual_scale * delta.float()
        return rms_norm(residual, weight.shape, weight, self.spec.epsilon).to(self.dtype)

    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, norms: list[Tensor], batch: Batch) -> Tensor:
        spec = self.spec
        q, k, v = qkv.float().unflatten(1, (-1, spec.head_dim)).split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        if norms:
            q, k = (rms_norm(x, weight.shape, weight, spec.epsilon) for x, weight in zip((q, k), norms, strict=True))
        turns = torch.complex(*rope[batch.positions, None].chunk(2, -1))
        q, k = (torch.complex(*x.chunk(2, -1)) * turns for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], -1) for x in (q, k))
        pages = batch.page_table[batch.sequences, batch.positions // PAGE]
        cache[pages, :, :, batch.positions % PAGE] = torch.stack([k, v], 2).to(cache.dtype)

        out = torch.empty_like(q, dtype=self.dtype)
        for first, count in batch.spans.tolist():
            positions = batch.positions[first : first + count, None]
            pages = batch.page_table[batch.sequences[first], : int(positions[-1]) // PAGE + 1]
            keys, values = cache[pages].permute(2, 1, 0, 3, 4).flatten(2, 3).float()
            age = positions - torch.arange(keys.shape[1], device=self.device)
            queries, visible = q[first : first + count].transpose(0, 1), (age >= 0) & (age < spec.window)
            found = scaled_dot_product_attention(
                queries, keys, values, visible, scale=spec.attention_scale, enable_gqa=True
            )
            out[first : first + count] = found.transpose(0, 1)
        return out.flatten(1)
