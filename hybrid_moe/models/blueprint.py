"""Finds every weight that a Spec implies in the shard headers. No weight is read here."""

from dataclasses import dataclass

from cpu_kernels.layout import Format
from hybrid_moe.checkpoint.inventory import Fusion, Inventory
from hybrid_moe.checkpoint.matrix import Expert, Matrix, Projection, float_matrix, load_formats, projections, uniform
from hybrid_moe.checkpoint.shards import Entry
from hybrid_moe.config import Config
from hybrid_moe.models.spec import Names, Spec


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


def _experts(found: Inventory, spec: Spec, layer: str) -> tuple[Matrix, list[Expert]]:
    """Under the family's published names, or under those that transformers has for them in memory."""
    own, hidden, inner = spec.names, spec.hidden, spec.inner
    block = next((b for b in (f"{layer}.{own.block}", f"{layer}.mlp") if found.has_under(b)), f"{layer}.{own.block}")
    name = next((n for n in (own.router, "router", "gate") if found.has(f"{block}.{n}.weight")), own.router)
    router = found.matrix(f"{block}.{name}", spec.experts, hidden)
    for gate_up, down in (own.fused, Names().fused):
        if found.has(f"{block}.{gate_up}") or found.has(f"{block}.{down}"):
            return router, found.fused(block, Fusion(gate_up, down), spec.experts, hidden, inner)
    return router, [found.mlp(f"{block}.experts.{e}", own.projections, hidden, inner) for e in range(spec.experts)]


def _layer(
    found: Inventory, spec: Spec, index: int, expert_format: Format | None, dense_format: Format | None
) -> LayerWeights:
    prefix, queries, keys = f"model.layers.{index}", spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

    def matrix(name: str, outputs: int, inputs: int) -> Matrix:
        module = f"{prefix}.self_attn.{name}_proj"
        return found.matrix(module, outputs, inputs, spec.attention_bias).quantized(dense_format)

    qkv = projections(*(matrix(name, size, spec.hidden) for name, size in (("q", queries), ("k", keys), ("v", keys))))
    if index in spec.dense_layers:
        mlp = found.mlp(f"{prefix}.mlp", Names().projections, spec.hidden, spec.dense_inner)
        router, experts = None, [mlp.quantized(dense_format)]
    else:
        router, stored = _experts(found, spec, prefix)
        experts = [expert.quantized(expert_format) for expert in stored]
    return LayerWeights(
        attention_norm=found.take(f"{prefix}.input_layernorm.weight", (spec.hidden,)),
        qkv=qkv,
        qk_norms=tuple(
            found.take(f"{prefix}.self_attn.{x}_norm.weight", (spec.head_dim,)) for x in "qk" if spec.qk_norm
        ),
        output=Projection((matrix("o", spec.hidden, queries),)),
        moe_norm=found.take(f"{prefix}.post_attention_layernorm.weight", (spec.hidden,)),
        router=router,
        experts=uniform(experts, index),
    )


def read_blueprint(found: Inventory, spec: Spec, config: Config) -> Blueprint:
    expert_format, dense_format, head_format = load_formats(config)
    only_head = spec.tied and found.has("lm_head.weight") and not found.has_under("model.embed_tokens")
    embedding = found.take(
        "lm_head.weight" if only_head else "model.embed_tokens.weight", (spec.vocabulary, spec.hidden)
    )
    layers = tuple(_layer(found, spec, index, expert_format, dense_format) for index in range(spec.depth))
    tied = spec.tied and not found.has_under("lm_head")
    head = float_matrix(embedding) if tied else found.matrix("lm_head", spec.vocabulary, spec.hidden)
    norm = found.take("model.norm.weight", (spec.hidden,))
    found.close(spec.depth)
    return Blueprint(embedding, layers, norm, Projection((head.quantized(head_format),)))
