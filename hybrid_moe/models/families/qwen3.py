from typing import Any

from hybrid_moe.config import MAX_LAYERS
from hybrid_moe.models.spec import NO_WINDOW, Spec, common_fields


def spec(config: Any) -> Spec:
    layers = range(min(config.num_hidden_layers, MAX_LAYERS))
    dense = (i for i in layers if i in config.mlp_only_layers or (i + 1) % config.decoder_sparse_step)
    return Spec(
        family="Qwen3-MoE",
        **common_fields(config) | {"inner": config.moe_intermediate_size},
        renormalize=config.norm_topk_prob,
        window=config.sliding_window or NO_WINDOW,
        qk_norm=True,
        attention_bias=config.attention_bias,
        dense_layers=frozenset(dense),
        dense_inner=config.intermediate_size,
    )
