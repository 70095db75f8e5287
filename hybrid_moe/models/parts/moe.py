"""A router and its experts, perhaps with a shared expert beside them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor

from cpu_kernels.layout import SWIGLU, Activation
from cpu_kernels.routing import Routing
from cpu_kernels.scratch import MAX_INPUTS
from hybrid_moe.backends.base import Backend, Finish, Linear, Route
from hybrid_moe.backends.batch import Batch
from hybrid_moe.checkpoint.inventory import Fusion, MlpNames
from hybrid_moe.checkpoint.matrix import Expert, Projection, uniform
from hybrid_moe.config import MAX_BATCH, MAX_EXPERTS
from hybrid_moe.errors import CheckpointError
from hybrid_moe.models.parts.base import PartWeights
from hybrid_moe.models.parts.context import LoadContext, StartExperts
from hybrid_moe.models.parts.mlp import DenseMlp, DenseMlpWeights, summed_over_ranks
from hybrid_moe.models.reader import MLP_NAMES, WeightReader
from hybrid_moe.models.spec import UnsupportedError, bad_config, check_finite, check_size
from hybrid_moe.parallel.world import World


class MoeNames(NamedTuple):
    """Where a family's published checkpoints keep a layer's MoE weights. All but the first are under `module`."""

    module: str = "mlp"  # empty if they are directly under the layer
    router: str = "gate"
    correction: str | None = None  # a bias on the router's scores, for the choice alone
    projections: MlpNames = MLP_NAMES  # of experts that are stored one by one
    fusion: Fusion = Fusion()  # of experts that are stored in two tensors
    shared: str = "shared_experts"
    shared_projections: MlpNames = MLP_NAMES
    shared_gate: str | None = None
    expert_scales: str | None = None  # a factor on each expert's output
    picks_by_token: str | None = None  # a table [vocabulary, top_k] that picks in the router's place


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """One layer's experts, as the config gives them."""

    experts: int
    intermediate: int
    routing: Routing
    names: MoeNames = MoeNames()  # noqa: RUF009 - a tuple
    router_bias: bool = False
    activation: Activation = SWIGLU
    shared_intermediate: int = 0  # 0 with no shared expert
    latent: int = 0  # if routed experts work in a narrower space: its size

    def __post_init__(self) -> None:
        routing = self.routing
        check_size("intermediate", self.intermediate, MAX_INPUTS)
        check_size("moe_latent_size", self.latent, MAX_INPUTS, least=0)
        check_size("groups", routing.groups, MAX_EXPERTS)
        check_size("top_groups", routing.top_groups, MAX_EXPERTS)
        check_finite("the routed experts' multiplier", routing.scale)
        group_size, left_over = divmod(self.experts, routing.groups)
        eligible = routing.top_groups * group_size
        too_small_to_rank = routing.top_groups != routing.groups and group_size < 2
        if left_over or too_small_to_rank or not routing.top_k <= eligible <= self.experts:
            raise bad_config(f"picks {routing.top_k} experts from groups that do not allow it")
        if routing.groups > 64:
            raise UnsupportedError("over 64 groups of experts")


class Router(Protocol):
    """Picks a layer's experts. Benchmarks put in one that forces its picks."""

    def route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The int32 ids and float32 weights [tokens, top_k]."""

    def predict(self, x: Tensor) -> Tensor:
        """The ids that it will probably pick, given an earlier layer's input."""


class LinearRouter:
    """The usual router. The residual stream changes slowly, so it is its own predictor."""

    def __init__(self, route: Route) -> None:
        self._route = route

    def route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._route(x)

    def predict(self, x: Tensor) -> Tensor:
        ids, _ = self._route(x)
        return ids


class HashRouter(LinearRouter):
    """The token's id decides the picks, and the router gives only their weights."""

    def __init__(self, backend: Backend, route: Route, logits: Linear, columns: slice, scale: float) -> None:
        super().__init__(route)
        self._elementwise = backend.elementwise
        self._logits = logits
        self._columns = columns
        self._scale = scale

    def route(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._elementwise.weigh_picks(self._logits(x), batch.token_columns(self._columns), self._scale)


def _in_latent_space(start_experts: StartExperts, down: Linear, up: Linear) -> StartExperts:
    def start(x: Tensor, ids: Tensor, weights: Tensor) -> Finish:
        finish = start_experts(down(x), ids, weights)
        return lambda: up(finish().to(x.dtype))

    return start


@dataclass(eq=False)
class SparseMoe:
    """A loaded MoE layer."""

    backend: Backend
    index: int
    router: Router
    start_experts: StartExperts
    shared: DenseMlp | None
    world: World | None
    observed: bool = True  # an MTP head's picks are no part of a profile
    expert_scales: Tensor | None = None
    predictable: bool = True  # whether the router takes what the experts do, which is all that a predictor is shown

    def start(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Finish:
        """Route, and set the experts going. Dense work that is queued before the finish overlaps the CPU's."""
        ids, weights = self.router.route(x if router_input is None else router_input, batch)
        if self.expert_scales is not None:
            self.backend.elementwise.scale_rows(weights.view(-1, 1), self.expert_scales, ids.view(-1))
        if self.backend.observe and self.observed:
            self.backend.observe(self.index, ids)
        if batch.padding is not None:
            ids = ids | batch.padding
        if len(ids) <= MAX_BATCH:
            self.backend.last_picks[self.index] = ids
        return self.start_experts(x, ids, weights)

    def __call__(self, x: Tensor, batch: Batch) -> list[Tensor]:
        finish = self.start(x, batch)
        shared = [self.shared.partial_sum(x)] if self.shared else []
        return summed_over_ranks([finish(), *shared], self.world)


def _read_experts(reader: WeightReader, module: str, spec: MoeSpec) -> list[Expert]:
    inventory = reader.inventory
    sizes = spec.latent or reader.hidden, spec.intermediate
    for fusion in (spec.names.fusion, Fusion()):
        stored_fused = inventory.has(f"{module}.{fusion.gate_up}") or inventory.has(f"{module}.{fusion.down}")
        if stored_fused or fusion.interleaved:  # interleaved experts have no other form
            return inventory.fused(module, fusion, spec.experts, *sizes)
    return [inventory.mlp(f"{module}.experts.{e}", spec.names.projections, *sizes) for e in range(spec.experts)]


class SparseMoeWeights(PartWeights[SparseMoe]):
    """Those of layer `index`, under the family's published names or under those that transformers has in memory."""

    def __init__(self, reader: WeightReader, layer: str, index: int, spec: MoeSpec) -> None:
        inventory = reader.inventory
        names = spec.names
        self.index = index
        self._routing = spec.routing
        self._in_model = index < reader.spec.depth
        modules = f"{layer}.{names.module}".rstrip("."), f"{layer}.mlp"
        module = next(filter(inventory.has_under, modules), modules[0])
        routers = [f"{module}.{name}" for name in (names.router, "router", "gate")]
        router = next((name for name in routers if inventory.has(f"{name}.weight")), routers[0])

        stored = _read_experts(reader, module, spec)
        kept = [replace(expert, activation=spec.activation).quantized(reader.formats.experts) for expert in stored]
        self.experts = uniform(kept, index)
        self.router = inventory.matrix(router, spec.experts, reader.hidden, spec.router_bias)
        self._correction = inventory.take(f"{module}.{names.correction}", (spec.experts,)) if names.correction else None
        self._expert_scales = None
        if names.expert_scales:
            self._expert_scales = inventory.take(f"{module}.{names.expert_scales}", (spec.experts,))
        self.nbytes = 4 * spec.experts * reader.hidden
        self.scratch = spec.routing.top_k * (spec.intermediate + reader.hidden)

        self._latent = []
        if spec.latent:
            down = reader.matrix(f"{module}.fc1_latent_proj", spec.latent, reader.hidden)
            up = reader.matrix(f"{module}.fc2_latent_proj", reader.hidden, spec.latent)
            self._latent = [Projection((down,)), Projection((up,))]
            self.nbytes += sum(part.nbytes for part in self._latent)
        self._picks = None
        if names.picks_by_token:
            shape = reader.spec.vocabulary, spec.routing.top_k
            table = inventory.take(f"{module}.{names.picks_by_token}", shape, ["int32", "int64"])
            self._picks = table, reader.token_columns(spec.routing.top_k)

        self._shared = None
        if spec.shared_intermediate:
            gate = f"{module}.{names.shared_gate}" if names.shared_gate else None
            shared = f"{module}.{names.shared}"
            self._shared = DenseMlpWeights(
                reader, shared, index, spec.shared_intermediate, spec.activation, gate, names.shared_projections
            )
            self.nbytes += self._shared.nbytes
            self.scratch += self._shared.scratch

    def _load_router(self, context: LoadContext) -> Router:
        backend = context.backend
        correction = context.vector(self._correction) if self._correction else None
        route = backend.router(self.router, self._routing, correction)
        if self._picks is None:
            return LinearRouter(route)
        entry, columns = self._picks
        table = entry.tensor().numpy()
        if table.min() < 0 or table.max() >= len(self.experts):
            raise CheckpointError(f"Layer {self.index} picks experts that it lacks. Download the checkpoint again.")
        context.add_token_reader(columns, lambda recent_ids: table[recent_ids[:, 0]])
        logits = backend.linear(Projection((self.router,)), precise=True)
        return HashRouter(backend, route, logits, columns, self._routing.scale)

    def load(self, context: LoadContext) -> SparseMoe:
        start_experts = context.routed.starts[self.index]
        if self._latent:
            start_experts = _in_latent_space(start_experts, *map(context.backend.linear, self._latent))
        return SparseMoe(
            backend=context.backend,
            index=self.index,
            router=self._load_router(context),
            start_experts=start_experts,
            shared=self._shared.load(context) if self._shared else None,
            world=context.world,
            predictable=not self._latent,
            observed=self._in_model,
            expert_scales=context.vector(self._expert_scales) if self._expert_scales else None,
        )


def mlp_or_moe(
    reader: WeightReader, layer: str, index: int, moe: MoeSpec, dense_intermediate: int
) -> DenseMlpWeights | SparseMoeWeights:
    """For a family in which some layers are dense."""
    if index in reader.spec.dense_layers:
        return DenseMlpWeights(reader, f"{layer}.mlp", index, dense_intermediate, moe.activation)
    return SparseMoeWeights(reader, layer, index, moe)
