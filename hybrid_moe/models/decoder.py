"""The decoder of all families: attention and an MoE layer, each after an RMS norm, on a paged KV cache."""

import functools

import numpy as np
import torch
from torch import Tensor

from cpu_kernels.attention import PAGE
from cpu_kernels.layout import ceil_div
from cpu_kernels.packing import to_float32
from hybrid_moe.checkpoint.loading import Loader, load_all
from hybrid_moe.checkpoint.shards import Entry
from hybrid_moe.models.architecture import Architecture
from hybrid_moe.models.blueprint import Blueprint, LayerWeights
from hybrid_moe.models.ops import Batch, Ops
from hybrid_moe.moe.backend import Backend, Router
from hybrid_moe.moe.split import Split
from hybrid_moe.placement.budget import Plan


def _vector(entry: Entry, device: torch.device) -> Tensor:
    return entry.tensor().to(device, torch.float32)


class Layer:
    def __init__(self, ops: Ops, backend: Backend, experts: Split, plan: Plan) -> None:
        self.ops, self.backend, self._chunk = ops, backend, plan.chunk
        self.cache = ops.cache(ceil_div(plan.cache, PAGE))
        self.experts = experts

    def loaders(self, weights: LayerWeights) -> list[Loader]:
        dense = sum(projection.layout.nbytes for projection in (*weights.qkv, weights.output))
        return [(dense, functools.partial(self._load, weights)), *self.experts.loaders(weights.experts)]

    def _load(self, weights: LayerWeights) -> None:
        ops, spec = self.ops, self.ops.spec
        self.attention_norm, self.moe_norm = (
            _vector(e, ops.device) for e in (weights.attention_norm, weights.moe_norm)
        )
        self.qk_norms = [_vector(entry, ops.device) for entry in weights.qk_norms]
        self.qkv, self.output = (
            [self.backend.linear(projection) for projection in weights.qkv],
            self.backend.linear(weights.output),
        )
        if weights.router:
            route = self.backend.router(weights.router, spec.top_k, spec.renormalize)
            self.route: Router = route
            self.experts.foresee = lambda x: route(x)[0]
        else:
            ids = torch.zeros(self._chunk, 1, dtype=torch.int32, device=ops.device)
            shares = torch.ones_like(ids, dtype=torch.float32)
            self.route = lambda x: (ids[: len(x)], shares[: len(x)])

    def __call__(self, residual: Tensor, delta: Tensor | None, rope: Tensor, batch: Batch) -> Tensor:
        """Adds to the residual all but what it returns, which the next norm adds."""
        ops = self.ops
        x = ops.add_norm(residual, delta, self.attention_norm)
        qkv = self.qkv[0](x) if len(self.qkv) == 1 else ops.side_by_side([linear(x) for linear in self.qkv])
        delta = self.output(ops.attention(qkv, self.cache, rope, self.qk_norms, batch))
        x = ops.add_norm(residual, delta, self.moe_norm)
        return self.backend.run(self.experts, x, *self.route(x))


class Decoder:
    def __init__(
        self, architecture: Architecture, blueprint: Blueprint, plan: Plan, ops: Ops, backend: Backend
    ) -> None:
        self.spec, self.ops, self.backend = architecture.spec, ops, backend
        self.rope = architecture.rope(plan.context).to(ops.device)
        self.norm = _vector(blueprint.norm, ops.device) * self.spec.logits_scale
        dense = () if backend.pool.caller_works else (0,)  # a dense layer's one expert lives with the dense weights
        splits = backend.place({i: blueprint.layers[i].experts for i in plan.on_gpu}, plan, self.spec.top_k)
        self.layers = [
            Layer(ops, backend, splits.get(index) or backend.fixed(weights.experts, dense), plan)
            for index, weights in enumerate(blueprint.layers)
        ]
        self.routed = {index: self.layers[index] for index in plan.on_gpu}
        ends = [
            (blueprint.head.layout.nbytes, functools.partial(self._load_head, blueprint)),
            (blueprint.embedding.nbytes, functools.partial(self._load_embedding, blueprint.embedding)),
        ]
        pairs = zip(self.layers, blueprint.layers, strict=True)
        load_all(
            [*ends, *(call for layer, weights in pairs for call in layer.loaders(weights))], backend.pool.threads + 1
        )

    def _load_head(self, blueprint: Blueprint) -> None:
        self.head = self.backend.linear(blueprint.head, precise=True)

    def _load_embedding(self, entry: Entry) -> None:
        self._embedding, self._embedding_type = entry.read(), entry.dtype  # stays in RAM: a token reads one row

    def embed_on_host(self, ids: np.ndarray) -> np.ndarray:
        return to_float32(self._embedding[ids], self._embedding_type) * np.float32(self.spec.embedding_scale)

    def embed(self, ids: np.ndarray) -> Tensor:
        if self.ops.device.type == "cpu":
            return torch.from_numpy(self.embed_on_host(ids))
        rows = torch.from_numpy(self._embedding[ids]).to(self.ops.device)
        return rows.view(getattr(torch, self._embedding_type)).float() * self.spec.embedding_scale

    def __call__(self, residual: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Run embedded tokens, which are overwritten. The float32 logits of these `rows` of them, or of all."""
        delta = None
        for layer in self.layers:
            delta = layer(residual, delta, self.rope, batch)
        assert delta is not None
        if rows is not None:
            residual, delta = residual[rows], delta[rows]
        if not len(residual):
            return residual.new_empty(0, self.spec.vocabulary)
        return self.head(self.ops.add_norm(residual, delta, self.norm))
