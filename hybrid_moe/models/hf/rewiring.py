"""Gives the experts interface of transformers to families whose experts are outside it: DBRX and JetMoE."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hybrid_moe.checkpoint.inventory import Fusion, Inventory
from hybrid_moe.checkpoint.matrix import Expert


class StandIn(nn.Module, abc.ABC):
    """Has the attributes by which such experts are recognized. It never runs: ours take its place."""

    is_concatenated = True
    is_transposed = False
    has_gate = True

    def __init__(self, count: int, hidden: int, intermediate: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.sizes = count, hidden, intermediate
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * intermediate, hidden, device="meta"))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, intermediate, device="meta"))
        self.act_fn = activation

    def _apply_gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        return self.act_fn(gate) * up

    @abc.abstractmethod
    def take(self, inventory: Inventory, module: str) -> list[Expert]:
        """The experts as the family stores them. `module` is this one's name."""


class _DbrxExperts(StandIn):
    def take(self, inventory: Inventory, module: str) -> list[Expert]:
        return inventory.end_to_end(module, ("mlp.w1", "mlp.v1", "mlp.w2"), *self.sizes)


class _JetMoeExperts(StandIn):
    def take(self, inventory: Inventory, module: str) -> list[Expert]:
        fusion = Fusion("input_linear.weight", "output_linear.weight")
        return inventory.fused(module.removesuffix(".experts"), fusion, *self.sizes)


class _JetMoeBlock(nn.Module):
    """Its MLP. The experts of its attention stay with the dense weights."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.router = original.router
        self.bias = original.bias
        sizes = original.router.num_experts, original.input_size, original.hidden_size
        self.experts = _JetMoeExperts(*sizes, original.activation)

    def forward(self, hidden_states: Tensor) -> Tensor:
        logits, ids = self.router.layer(hidden_states).float().topk(self.router.top_k)
        return self.experts(hidden_states, ids, logits.softmax(-1)) + self.bias


def rewire(model: nn.Module) -> None:
    """In a model whose weights are on the meta device."""
    modules: list[tuple[str, Any]] = list(model.named_modules())
    for name, module in modules:
        if type(module).__name__ == "JetMoeMoE":
            model.set_submodule(name, _JetMoeBlock(module))
        elif type(module).__name__ == "DbrxExperts":
            sizes = module.num_experts, module.hidden_size, module.ffn_hidden_size
            model.set_submodule(name, _DbrxExperts(*sizes, module.mlp.activation_fn))
