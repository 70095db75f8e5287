"""One file a family, each with a function from its transformers config to a Spec."""

from hybrid_moe.models.families import (
    deepseek,
    glm4,
    gpt_oss,
    granite,
    minimax,
    mixtral,
    olmoe,
    qwen2,
    qwen3,
    qwen3_next,
)

FAMILIES = {  # by model_type
    "deepseek_v2": deepseek.v2,
    "deepseek_v3": deepseek.v3,
    "glm4_moe": glm4.spec,
    "gpt_oss": gpt_oss.spec,
    "granitemoe": granite.spec,
    "minimax_m2": minimax.spec,
    "mixtral": mixtral.spec,
    "olmoe": olmoe.spec,
    "qwen2_moe": qwen2.spec,
    "qwen3_moe": qwen3.spec,
    "qwen3_next": qwen3_next.spec,
    "qwen3_5_moe_text": qwen3_next.qwen3_5,
}
