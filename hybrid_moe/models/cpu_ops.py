"""Decoder steps on our CPU kernels. All work goes through `Pool.launch`, so a decode step can be recorded."""

import torch
from torch import Tensor

from cpu_kernels import attention, rows
from cpu_kernels.memory import allocate
from hybrid_moe.models.ops import Batch, Ops
from hybrid_moe.models.spec import Spec
from hybrid_moe.moe.backend import Backend


class CpuOps(Ops):
    def __init__(self, backend: Backend, spec: Spec) -> None:
        super().__init__(backend, spec)
        self.span_tokens = max(1, 96 * spec.kv_heads // spec.heads)

    def cache(self, pages: int) -> Tensor:
        nbytes = attention.page_bytes(self.spec.kv_heads, self.spec.head_dim)
        return torch.from_numpy(allocate(pages * nbytes)).view(pages, nbytes)

    def side_by_side(self, parts: list[Tensor]) -> Tensor:
        out = parts[0].new_empty(len(parts[0]), sum(part.shape[1] for part in parts))
        targets = out.split([part.shape[1] for part in parts], 1)
        self.pool.launch([rows.copy(part.numpy(), to.numpy()) for part, to in zip(parts, targets, strict=True)])
        return out

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        out, spec, change = torch.empty_like(residual), self.spec, None if delta is None else delta.numpy()
        self.pool.launch(
            [rows.add_norm(residual.numpy(), change, spec.residual_scale, weight.numpy(), spec.epsilon, out.numpy())]
        )
        return out

    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, norms: list[Tensor], batch: Batch) -> Tensor:
        spec = self.spec
        out = qkv.new_empty(len(qkv), spec.heads * spec.head_dim)
        tensors = {"qkv": qkv, "out": out, "cache": cache, "rope": rope} | batch._asdict()
        tensors |= dict(zip(("q_norm", "k_norm"), norms, strict=False))
        arrays = {name: tensor.numpy() for name, tensor in tensors.items() if name != "decoding"}
        scale, window = spec.attention_scale, spec.window
        self.pool.launch(
            attention.attention(self.pool, spec.heads, spec.kv_heads, scale, window, spec.epsilon, **arrays)
        )
        return out
