from typing import Any

from hybrid_moe.models.spec import Spec, UnsupportedError, common_fields


def spec(config: Any) -> Spec:
    if config.clip_qkv is not None:
        raise UnsupportedError("clip_qkv")
    return Spec(family="OLMoE", **common_fields(config), renormalize=config.norm_topk_prob, qk_norm="all")
