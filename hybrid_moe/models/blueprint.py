"""Finds every weight that a Spec implies in the shard headers. No weight is read here."""

import logging
from dataclasses import dataclass

from cpu_kernels.layout import Format, Layout
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.matrix import Expert, Matrix, float_matrix, load_format
from hybrid_moe.checkpoint.shards import Entry
from hybrid_moe.config import Config
from hybrid_moe.errors import CheckpointError
from hybrid_moe.models.spec import Names, Spec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Projection:
    """Matrices of one format and one input, run as one."""

    matrices: tuple[Matrix, ...]
    biases: tuple[Entry, ...] = ()

    @property
    def layout(self) -> Layout:
        first = self.matrices[0].layout
        return Layout(first.format, sum(matrix.layout.outputs for matrix in self.matrices), first.inputs)


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Entry
    qkv: tuple[Projection, ...]  # one, unless their formats differ
    qk_norms: tuple[Entry, ...]
    output: Projection
    moe_norm: Entry
    router: Matrix | None  # a dense layer has none, and one expert
    experts: tuple[Expert, ...]


@dataclass(frozen=True)
class Blueprint:
    embedding: Entry
    layers: tuple[LayerWeights, ...]
    norm: Entry
    head: Projection


def _mlp(found: Inventory, prefix: str, names: tuple[str, str, str], hidden: int, inner: int) -> Expert:
    gate, up, down = (f"{prefix}.{name}" for name in names)
    return Expert(found.matrix(gate, inner, hidden), found.matrix(up, inner, hidden), found.matrix(down, hidden, inner))


def _experts(found: Inventory, spec: Spec, layer: str) -> tuple[Matrix, list[Expert]]:
    """Under the family's published names, or under those that transformers has for them in memory."""
    own, hidden, inner = spec.names, spec.hidden, spec.inner
    block = next((b for b in (f"{layer}.{own.block}", f"{layer}.mlp") if found.has_under(b)), f"{layer}.{own.block}")
    name = next((n for n in (own.router, "router", "gate") if found.has(f"{block}.{n}.weight")), own.router)
    router = found.matrix(f"{block}.{name}", spec.experts, hidden)
    for gate_up, down in (own.fused, Names().fused):
        if found.has(f"{block}.{gate_up}") or found.has(f"{block}.{down}"):
            both = found.take(f"{block}.{gate_up}", (spec.experts, 2 * inner, hidden))
            downs = found.take(f"{block}.{down}", (spec.experts, hidden, inner))
            parts = (
                (both.item(e).rows(0, inner), both.item(e).rows(inner, inner), downs.item(e))
                for e in range(spec.experts)
            )
            return router, [Expert(*map(float_matrix, entries)) for entries in parts]
    return router, [_mlp(found, f"{block}.experts.{e}", own.projections, hidden, inner) for e in range(spec.experts)]


def _layer(
    found: Inventory, spec: Spec, index: int, expert_format: Format | None, dense_format: Format | None
) -> LayerWeights:
    prefix, queries, keys = f"model.layers.{index}", spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

    def projection(name: str, outputs: int, inputs: int) -> Projection:
        module = f"{prefix}.self_attn.{name}_proj"
        biases = (found.take(f"{module}.bias", (outputs,)),) if spec.attention_bias else ()
        return Projection((found.matrix(module, outputs, inputs).quantized(dense_format),), biases)

    qkv = tuple(projection(name, size, spec.hidden) for name, size in (("q", queries), ("k", keys), ("v", keys)))
    if len({part.layout.format for part in qkv}) == 1:
        qkv = (Projection(sum((part.matrices for part in qkv), ()), sum((part.biases for part in qkv), ())),)
    if index in spec.dense_layers:
        mlp = _mlp(found, f"{prefix}.mlp", Names().projections, spec.hidden, spec.dense_inner)
        router, experts = None, [mlp.quantized(dense_format)]
    else:
        router, stored = _experts(found, spec, prefix)
        experts = [expert.quantized(expert_format) for expert in stored]
    if len({(e.gate.kept, e.up.kept, e.down.kept) for e in experts}) > 1 or experts[0].gate.kept != experts[0].up.kept:
        raise CheckpointError(
            f"The experts of layer {index} mix formats. Use a checkpoint in which a layer's gate and up weights have "
            "one format, and its down weights one."
        )
    return LayerWeights(
        attention_norm=found.take(f"{prefix}.input_layernorm.weight", (spec.hidden,)),
        qkv=qkv,
        qk_norms=tuple(
            found.take(f"{prefix}.self_attn.{x}_norm.weight", (spec.head_dim,)) for x in "qk" if spec.qk_norm
        ),
        output=projection("o", spec.hidden, queries),
        moe_norm=found.take(f"{prefix}.post_attention_layernorm.weight", (spec.hidden,)),
        router=router,
        experts=tuple(experts),
    )


def read_blueprint(found: Inventory, spec: Spec, config: Config) -> Blueprint:
    expert_format, dense_format = (
        load_format(element, config.quantize_group_size) for element in (config.quantize, config.quantize_dense)
    )
    # No later layer averages out the output layer's errors, so it keeps 8 bits.
    head_format = dense_format and load_format("int8", config.quantize_group_size)
    only_head = spec.tied and found.has("lm_head.weight") and not found.has_under("model.embed_tokens")
    embedding = found.take(
        "lm_head.weight" if only_head else "model.embed_tokens.weight", (spec.vocabulary, spec.hidden)
    )
    layers = tuple(_layer(found, spec, index, expert_format, dense_format) for index in range(spec.depth))
    tied = spec.tied and not found.has_under("lm_head")
    head = float_matrix(embedding) if tied else found.matrix("lm_head", spec.vocabulary, spec.hidden)
    norm = found.take("model.norm.weight", (spec.hidden,))
    found.close(spec.depth)
    if expert_format and (stored := {layer.experts[0].up.kept for layer in layers if layer.router} - {expert_format}):
        log.warning("quantize applies to floats only: experts that are stored as %s stay as they are", stored.pop())
    return Blueprint(embedding, layers, norm, Projection((head.quantized(head_format),)))
