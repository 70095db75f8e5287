from typing import Any

from hybrid_moe.checkpoint.inventory import Fusion
from hybrid_moe.models.spec import Names, Spec, common_fields


def spec(config: Any) -> Spec:
    return Spec(
        family="GraniteMoE",
        **common_fields(config) | {"attention_scale": config.attention_multiplier},
        names=Names("block_sparse_moe", "router.layer", fusion=Fusion("input_linear.weight", "output_linear.weight")),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logits_scale=1 / config.logits_scaling,
    )
