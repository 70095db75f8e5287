"""The sizes of well-known models, as the contents of a config.json, for benchmarks on random weights."""

from typing import Any


def _shape(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim num_local_experts"
    names += " num_experts_per_tok intermediate_size vocab_size"
    return {
        "model_type": model_type,
        "max_position_embeddings": 40960,
        **dict(zip(names.split(), sizes, strict=True)),
        **others,
    }


def _qwen3(inner: int) -> dict[str, Any]:
    return {"moe_intermediate_size": inner, "norm_topk_prob": True}


SHAPES = {
    "qwen3-30b-a3b": _shape("qwen3_moe", 48, 2048, 32, 4, 128, 128, 8, 6144, 151936, **_qwen3(768)),
    "qwen3-235b-a22b": _shape("qwen3_moe", 94, 4096, 64, 4, 128, 128, 8, 12288, 151936, **_qwen3(1536)),
    "mixtral-8x7b": _shape("mixtral", 32, 4096, 32, 8, 128, 8, 2, 14336, 32000),
    "granite-1b-a400m": _shape("granitemoe", 24, 1024, 16, 8, 64, 32, 8, 512, 49155, tie_word_embeddings=True),
}  # fmt: skip


def quantization_config(bits: int, group: int) -> dict[str, Any]:
    """Integers for every layer but the routers and the output layer, as published checkpoints have them."""
    weights = {"num_bits": bits, "strategy": "group" if group else "channel", "group_size": group or None}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", r"re:.*\.(gate|router\.layer)$"],
    }


def synthetic_config(shape: str, weights: str, group: int | str = 128, depth: int | None = None) -> dict[str, Any]:
    config = SHAPES[shape] | ({"num_hidden_layers": depth} if depth else {})
    if weights != "bf16":
        width = group if isinstance(group, int) else {"channel": 0, "auto": 128}[group]
        config["quantization_config"] = quantization_config(int(weights[3]), width)
    return config
