"""With no GPU: everything on our CPU kernels. All work goes through `Pool.launch`, so it can be recorded."""

import torch
from torch import Tensor

from cpu_kernels import rows
from cpu_kernels.linear import linear
from cpu_kernels.memory import allocate
from hybrid_moe.checkpoint.matrix import Matrix, Projection
from hybrid_moe.moe.backend import Backend, Linear, Router
from hybrid_moe.moe.split import Split


class CpuBackend(Backend):
    def linear(self, projection: Projection, precise: bool = False) -> Linear:
        pool, layout, weights = self.pool, projection.layout, projection.packed()
        bias = projection.bias(self.device, torch.float32)

        def run(x: Tensor) -> Tensor:
            out = x.new_empty(len(x), layout.outputs)
            pool.launch(linear(pool, layout, weights, None if bias is None else bias.numpy(), x.numpy(), out.numpy()))
            return out

        return run

    def router(self, matrix: Matrix, top_k: int, renormalize: bool) -> Router:
        layout, pool = matrix.layout, self.pool
        matrix.pack(layout, packed := allocate(layout.nbytes))

        def route(x: Tensor) -> tuple[Tensor, Tensor]:
            logits = x.new_empty(len(x), layout.outputs).numpy()
            ids, weights = x.new_empty(len(x), top_k, dtype=torch.int32), x.new_empty(len(x), top_k)
            choice = rows.route(logits, renormalize, ids.numpy(), weights.numpy())
            pool.launch([*linear(pool, layout, packed, None, x.numpy(), logits), choice])
            return ids, weights

        return route

    def run(self, layer: Split, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self.pool.launch(layer.cpu.stages(x.numpy(), ids.numpy(), weights.numpy(), out.numpy()))
        return out
