"""One file a family, each with a function from its transformers config to a Spec."""

from hybrid_moe.models.families import granite, mixtral, qwen3

FAMILIES = {"granitemoe": granite.spec, "mixtral": mixtral.spec, "qwen3_moe": qwen3.spec}  # by model_type
