"""Loads a transformers model whose experts, linear layers and embeddings are ours. It never sees their weights."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging

from hybrid_moe.backends.base import Backend
from hybrid_moe.checkpoint.embedding import Embedding
from hybrid_moe.checkpoint.loading import Loader, load_all
from hybrid_moe.checkpoint.matrix import Projection
from hybrid_moe.errors import CheckpointError, one_line, quoted
from hybrid_moe.models.hf.rewiring import rewire
from hybrid_moe.models.hf.skeleton import drop_towers, is_llama4
from hybrid_moe.models.hf.weights import HfWeights
from hybrid_moe.offload.layer_experts import LayerExperts
from hybrid_moe.placement.budget import Plan

_NO_EXPERT = -1


class _Linear(nn.Module):
    """A linear layer on our kernels. A `precise` one returns float32."""

    def __init__(self, backend: Backend, projection: Projection, precise: bool) -> None:
        super().__init__()
        self._backend = backend
        self._projection = projection
        self._precise = precise
        self.out_features = projection.layout.outputs
        self.in_features = projection.layout.inputs

    def load(self) -> None:
        self._run = self._backend.linear(self._projection, self._precise)

    def forward(self, x: Tensor) -> Tensor:
        out = self._run(x.reshape(-1, self.in_features).to(self._backend.dtype).contiguous())
        return (out if self._precise else out.to(x.dtype)).view(*x.shape[:-1], -1)


class _Embedding(nn.Module):
    def __init__(self, backend: Backend, embedding: Embedding) -> None:
        super().__init__()
        self._backend = backend
        self._embedding = embedding

    def load(self) -> None:
        self._table = self._embedding.load()

    def forward(self, ids: Tensor) -> Tensor:
        rows = torch.from_numpy(self._table.rows(ids.cpu().numpy())).view(getattr(torch, self._table.dtype))
        return rows.to(self._backend.device, self._backend.dtype)


class _Experts(nn.Module):
    """Has the signature of transformers' experts interface."""

    def __init__(self, backend: Backend, layer: int, experts: LayerExperts, top_k: int, chunk: int) -> None:
        super().__init__()
        self._backend = backend
        self._layer = layer
        self._experts = experts
        self._top_k = top_k
        self._chunk = chunk

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        backend = self._backend
        x = hidden_states.reshape(-1, self._experts.layout.hidden).to(backend.dtype).contiguous()
        ids = top_k_index.int().reshape(len(x), self._top_k).contiguous()
        weights = top_k_weights.float().reshape(len(x), self._top_k).contiguous()
        if backend.observe:
            backend.observe(self._layer, ids)
        if len(ids) == 1:
            backend.last_picks[self._layer] = ids
        backend.pool.wake()
        chunks = zip(x.split(self._chunk), ids.split(self._chunk), weights.split(self._chunk), strict=True)
        out = torch.cat([backend.run(self._experts, *chunk) for chunk in chunks])
        return out.to(hidden_states.dtype).view(hidden_states.shape)

    def one_each(self, x: Tensor, ids: Tensor) -> Tensor:
        """For each row of x, the unweighted output of the one expert that `ids` gives it."""
        padded_ids = nn.functional.pad(ids[:, None], (0, self._top_k - 1), value=_NO_EXPERT)
        return self(x, padded_ids, torch.ones_like(padded_ids))


class _NormedExperts(nn.Module):
    """Experts whose outputs are each normalized before they are weighted and summed."""

    def __init__(self, original: Any, experts: _Experts) -> None:
        super().__init__()
        self.post_expert_norm = original.post_expert_norm
        self._apply_norm = type(original)._apply_post_expert_norm
        self._experts = experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, top_k = top_k_index.shape
        ids = top_k_index.flatten()
        outputs = self._experts.one_each(hidden_states.repeat_interleave(top_k, 0), ids)
        normed = self._apply_norm(self, outputs, ids).view(tokens, top_k, -1)
        return (normed * top_k_weights[:, :, None]).sum(1).to(hidden_states.dtype)


class _Llama4Block(nn.Module):
    """Its router scales an expert's input, so each of a token's picks is a pass of its own."""

    def __init__(self, original: Any, experts: _Experts) -> None:
        super().__init__()
        self.router = original.router
        self.shared_expert = original.shared_expert
        self.experts = experts

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        out = self.shared_expert(x)
        for ids in logits.topk(self.router.top_k).indices.T:
            out = out + self.experts.one_each(x * scores.gather(1, ids[:, None]), ids)
        return out, logits


def _replace_module(model: nn.Module, name: str, ours: nn.Module) -> None:
    original = model.get_submodule(name)
    for key in ("weight", "bias"):  # `_init_weights` looks for them. They stay on the meta device, and unregistered
        vars(ours)[key] = getattr(original, key, None)
    if isinstance(ours, _Experts) and is_llama4(original):
        parent = name.rpartition(".")[0]
        model.set_submodule(parent, _Llama4Block(model.get_submodule(parent), ours))
    elif isinstance(ours, _Experts) and getattr(original, "has_post_expert_norm", False):
        model.set_submodule(name, _NormedExperts(original, ours))
    else:
        model.set_submodule(name, ours)


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    was_enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers_logging.enable_progress_bar()


def _from_pretrained(weights: HfWeights, backend: Backend, our_modules: dict[str, nn.Module]) -> Any:
    """Loads a subclass that swaps in our modules while all weights are still on the meta device."""
    base = type(weights.skeleton.model)
    decoder = weights.skeleton.decoder
    config = copy.deepcopy(weights.skeleton.model.config)
    if weights.head in weights.linears or weights.skeleton.input_embeddings in weights.embeddings:
        config.tie_word_embeddings = False
        getattr(config, "text_config", config).tie_word_embeddings = False

    def construct(self: Any, *arguments: Any, **keywords: Any) -> None:
        base.__init__(self, *arguments, **keywords)
        rewire(self)
        if "." in decoder:
            drop_towers(self, decoder)
        for name, module in our_modules.items():
            _replace_module(self, name, module)

    subclass: Any = type(base.__name__, (base,), {"__init__": construct, "__module__": base.__module__})
    state = {name: read() for name, read in weights.rest.items()}
    try:
        with _no_progress_bar():
            model, report = subclass.from_pretrained(
                None, config=config, state_dict=state, dtype=backend.dtype, output_loading_info=True
            )
    except Exception as error:  # transformers raises many types
        raise CheckpointError(f"transformers cannot load this checkpoint: {one_line(error)}.") from None
    if report["missing_keys"]:
        missing = quoted(min(report["missing_keys"]))
        raise CheckpointError(f"The checkpoint lacks {missing}, which its config implies. Use its own config.json.")
    if report["unexpected_keys"]:
        unexpected = quoted(min(report["unexpected_keys"]))
        raise CheckpointError(f"The checkpoint has {unexpected}, which it cannot use. Use its own config.json.")
    for module in our_modules.values():
        del vars(module)["weight"]
        del vars(module)["bias"]
    our_modules.clear()  # the subclass holds it, and may outlive the model
    return model.to(backend.device).eval().requires_grad_(False)


def load_hf_model(weights: HfWeights, plan: Plan, backend: Backend) -> tuple[Any, dict[int, LayerExperts]]:
    """The transformers model, ready to run, and our experts in it by layer."""
    top_k = weights.spec.top_k
    layer_experts = backend.store.place(weights.experts, plan, top_k)
    our_modules: dict[str, nn.Module] = {}
    loaders: list[Loader] = []
    for name, projection in weights.linears.items():
        linear = _Linear(backend, projection, precise=name == weights.head)
        our_modules[name] = linear
        loaders.append((projection.layout.nbytes, linear.load))
    for name, embedding in weights.embeddings.items():
        table = _Embedding(backend, embedding)
        our_modules[name] = table
        loaders.append((embedding.nbytes, table.load))
    for index, block in weights.skeleton.blocks.items():
        our_modules[block.module] = _Experts(backend, index, layer_experts[index], top_k, plan.chunk)
        loaders += layer_experts[index].loaders(weights.experts[index])
    model = _from_pretrained(weights, backend, our_modules)
    load_all(loaders, backend.pool.threads + 1)
    return model, layer_experts
