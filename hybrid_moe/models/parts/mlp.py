"""An MLP that every token passes: a dense layer's, or a shared expert."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cpu_kernels.layout import SWIGLU, Activation
from cpu_kernels.routing import Routing
from cpu_kernels.scratch import MAX_INPUTS
from hybrid_moe.backends.base import Backend, Route
from hybrid_moe.backends.batch import Batch
from hybrid_moe.checkpoint.inventory import MlpNames
from hybrid_moe.checkpoint.matrix import uniform
from hybrid_moe.models.parts.base import PartWeights
from hybrid_moe.models.parts.context import LoadContext
from hybrid_moe.models.reader import MLP_NAMES, WeightReader
from hybrid_moe.models.spec import check_size
from hybrid_moe.offload.layer_experts import LayerExperts
from hybrid_moe.parallel.world import World

_SIGMOID_GATE = Routing(1, renormalize=False, sigmoid=True)


def summed_over_ranks(terms: list[Tensor], world: World | None) -> list[Tensor]:
    """With tensor parallel, a rank's terms are partial sums, and one message serves them all."""
    if world is None:
        return terms
    return [world.sum(sum(terms[1:], terms[0].float()))]


def _constant_route(tokens: int, device: torch.device) -> Route:
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=device)
    weights = torch.ones_like(ids, dtype=torch.float32)
    return lambda x: (ids[: len(x)], weights[: len(x)])


@dataclass(frozen=True)
class DenseMlp:
    """It runs as a layer of one expert, which lives with the dense weights."""

    backend: Backend
    expert: LayerExperts
    route: Route
    world: World | None

    def partial_sum(self, x: Tensor) -> Tensor:
        """This rank's."""
        return self.backend.run(self.expert, x, *self.route(x))

    def __call__(self, x: Tensor, batch: Batch) -> list[Tensor]:
        return summed_over_ranks([self.partial_sum(x)], self.world)


class DenseMlpWeights(PartWeights[DenseMlp]):
    """Those under `module` of layer `index`. `gate` names a matrix of one row, whose sigmoid scales the output."""

    def __init__(
        self,
        reader: WeightReader,
        module: str,
        index: int,
        intermediate: int,
        activation: Activation = SWIGLU,
        gate: str | None = None,
        names: MlpNames = MLP_NAMES,
    ) -> None:
        check_size("the size of an MLP", intermediate, MAX_INPUTS)
        (self._expert,) = uniform([replace(reader.mlp(module, intermediate, names), activation=activation)], index)
        self._gate = reader.inventory.matrix(gate, 1, reader.hidden) if gate else None
        self.nbytes = self._expert.layout.nbytes
        self.scratch = intermediate + 2 * reader.hidden

    def load(self, context: LoadContext) -> DenseMlp:
        backend = context.backend
        if self._gate:
            route = backend.router(self._gate, _SIGMOID_GATE)
        else:
            route = _constant_route(context.capacity.chunk, backend.device)
        return DenseMlp(backend, context.dense_expert(self._expert), route, context.world)
