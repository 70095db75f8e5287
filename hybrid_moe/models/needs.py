"""The memory that a model will take, from its headers alone."""

from cpu_kernels.attention import PAGE, page_bytes
from hybrid_moe.models.blueprint import Blueprint
from hybrid_moe.models.spec import Spec
from hybrid_moe.moe.hardware import Hardware
from hybrid_moe.placement.budget import Layer, Needs
from hybrid_moe.placement.streaming import ring_shape


def expert_sizes(spec: Spec, blueprint: Blueprint) -> dict[int, Layer]:
    return {i: Layer(spec.experts, w.experts[0].layout.nbytes) for i, w in enumerate(blueprint.layers) if w.router}


def estimate_needs(spec: Spec, blueprint: Blueprint, hardware: Hardware) -> Needs:
    width = hardware.activations(blueprint.embedding.dtype).itemsize
    routed, dense = expert_sizes(spec, blueprint), blueprint.head.layout.nbytes
    for layer in blueprint.layers:
        dense += sum(projection.layout.nbytes for projection in (*layer.qkv, layer.output))
        dense += 4 * spec.experts * spec.hidden if layer.router else layer.experts[0].layout.nbytes

    kv = (
        page_bytes(spec.kv_heads, spec.head_dim) // PAGE
        if hardware.backend == "cpu"
        else 2 * spec.kv_heads * spec.head_dim * width
    )
    inner = max(spec.top_k * spec.inner, spec.dense_inner if spec.dense_layers else 0)
    attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
    largest = max(layer.expert_bytes for layer in routed.values())
    groups, size = ring_shape(largest, spec.experts)
    return Needs(
        layers=routed,
        depth=spec.depth,
        dense=dense,
        embedding=blueprint.embedding.nbytes,
        kv_per_token=spec.depth * kv + 4 * spec.head_dim,
        scratch_per_token=4 * (spec.hidden + spec.experts)
        + width * ((4 + spec.top_k) * spec.hidden + inner + attention),
        ring=groups * size * largest,
        context_limit=spec.context_limit,
    )
