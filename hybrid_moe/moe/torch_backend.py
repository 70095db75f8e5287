"""The slow reference: plain PyTorch plays the GPU's part, on either device, beside the real CPU engine."""

from collections.abc import Callable

import torch
from torch import Tensor

from cpu_kernels.pool import Job
from hybrid_moe.checkpoint.matrix import Matrix, Projection
from hybrid_moe.moe import reference
from hybrid_moe.moe.backend import Backend, Linear, Router
from hybrid_moe.moe.cache import NOTED_TOKENS
from hybrid_moe.moe.split import Split


class TorchBackend(Backend):
    def linear(self, projection: Projection, precise: bool = False) -> Linear:
        layout, dtype = projection.layout, torch.float32 if precise else self.dtype
        packed = torch.from_numpy(projection.packed()).to(self.device)
        return lambda x: torch.nn.functional.linear(x.to(dtype), *reference.unpack_matrix(layout, packed, dtype))

    def router(self, matrix: Matrix, top_k: int, renormalize: bool) -> Router:
        weight = matrix.floats().to(self.device, torch.float32)
        return lambda x: reference.route(x.float() @ weight.T, top_k, renormalize)

    def start(self, layer: Split, x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        reply = torch.empty(x.shape, dtype=torch.float32, device="cpu")
        slots = torch.where(ids >= 0, layer.table[ids], -1)
        arrays = (tensor.cpu().numpy() for tensor in (x.float(), ids.where(slots < 0, -1), weights, reply))
        self.pool.submit(Job(layer.cpu.stages(*arrays)))
        for cache in self.caches:
            if layer in cache.rows:
                last = ids[-NOTED_TOKENS:].flatten()
                cache.noted[cache.rows[layer], : len(last)] = last
        out = reference.routed_experts(
            x,
            slots,
            weights,
            lambda slot: reference.unpack_expert(layer.layout, layer.slots[slot], x.dtype),
            layer.layout.activation,
        )

        def finish() -> Tensor:
            self.pool.sync()
            return (out + reply.to(self.device)).to(x.dtype)

        return finish
