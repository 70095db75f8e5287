from typing import Any

from hybrid_moe.models.families.deepseek import expert_fields
from hybrid_moe.models.spec import Spec, common_fields


def spec(config: Any) -> Spec:
    fields: dict[str, Any] = common_fields(config) | expert_fields(config) | {"output_bias": False}
    return Spec(family="GLM-4.5", **fields, qk_norm="head" if config.use_qk_norm else "")
