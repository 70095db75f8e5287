from typing import Any

from hybrid_moe.models.families.qwen2 import shared_fields
from hybrid_moe.models.families.qwen3 import sparse_fields
from hybrid_moe.models.spec import Recurrent, Spec, common_fields, layers_where


def spec(config: Any, family: str = "Qwen3-Next", grouped: bool = True) -> Spec:
    return Spec(
        family=family,
        **common_fields(config) | sparse_fields(config) | shared_fields(config),
        qk_norm="head",
        gated_attention=True,
        zero_centred_norms=True,
        recurrent=Recurrent(
            layers=layers_where(config, lambda index: config.layer_types[index] == "linear_attention"),
            key_heads=config.linear_num_key_heads,
            heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            grouped=grouped,
        ),
    )


def qwen3_5(config: Any) -> Spec:
    return spec(config, "Qwen3.5-MoE", grouped=False)
