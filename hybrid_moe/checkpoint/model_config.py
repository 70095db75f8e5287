"""Reads config.json through transformers, which knows each family's defaults and older spellings."""

import copy
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING, AutoConfig

from hybrid_moe.config import MAX_EXPERTS, MAX_LAYERS
from hybrid_moe.errors import CheckpointError, ConfigError, quoted

# Decoders that on text alone are another family's, under another name.
_TWINS = {"kimi_k2": "deepseek_v3", "qwen3_vl_moe_text": "qwen3_moe"}
_TWIN_SETTINGS = {"qwen3_vl_moe_text": {"norm_topk_prob": True}}  # what such a decoder does whatever its config says
_DECODER_KEYS = "thinker_config", "text_config", "llm_config", "language_config"  # under which wrappers nest it
_UNUSED_KEYS = "auto_map", "quantization_config"
_MAX_DEPTH = 32


class _Range(NamedTuple):
    low: float
    high: float


_POSITIVE = _Range(1e-9, 1e9)
_EPSILON = _Range(0, 0.1)
_EXPERT_COUNT = _Range(0, MAX_EXPERTS)
_LAYER_COUNT = _Range(0, MAX_LAYERS)
_SIZE = _Range(1, 1 << 24)
_RANGES = {
    "rope_theta": _Range(1.001, 1e15),
    "compress_rope_theta": _Range(1.001, 1e15),
    "partial_rotary_factor": _Range(0, 1),
    "factor": _POSITIVE,
    "attention_factor": _POSITIVE,
    "beta_fast": _POSITIVE,
    "beta_slow": _POSITIVE,
    "original_max_position_embeddings": _Range(1, 1 << 30),
    "rms_norm_eps": _EPSILON,
    "norm_eps": _EPSILON,
    "layer_norm_eps": _EPSILON,
    "layer_norm_epsilon": _EPSILON,
    "routed_scaling_factor": _POSITIVE,
    "attention_multiplier": _POSITIVE,
    "embedding_multiplier": _POSITIVE,
    "residual_multiplier": _POSITIVE,
    "logits_scaling": _POSITIVE,
    "num_hidden_layers": _Range(1, MAX_LAYERS),
    "num_layers": _LAYER_COUNT,
    "n_layers": _LAYER_COUNT,
    "first_k_dense_replace": _LAYER_COUNT,
    "num_nextn_predict_layers": _LAYER_COUNT,
    "mtp_num_hidden_layers": _LAYER_COUNT,
    "num_experts": _EXPERT_COUNT,
    "num_local_experts": _EXPERT_COUNT,
    "n_routed_experts": _EXPERT_COUNT,
    "decoder_sparse_step": _Range(1, MAX_LAYERS),
    "hidden_size": _SIZE,
    "num_attention_heads": _SIZE,
    "vocab_size": _SIZE,
}
_MAY_BE_INFINITE = "time_step_limit", "time_step_max"
_WHY_NOT_DOGE = (
    "its experts are single rows of a table, and in transformers its routing makes a token depend on later ones"
)


def _settings(section: dict[str, Any], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Every key and value, at any depth."""
    if depth > _MAX_DEPTH:
        raise CheckpointError(f"config.json is nested over {_MAX_DEPTH} deep. Use the checkpoint's own.")
    for key, value in section.items():
        if isinstance(value, dict) and "__float__" in value:  # as transformers writes NaN and infinity
            yield key, math.nan
        elif isinstance(value, dict):
            if key not in _UNUSED_KEYS:
                yield from _settings(value, depth + 1)
        else:
            yield key, value


def _decoder_section(raw: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that describes the text decoder: all of it, but for a multimodal wrapper."""
    for key in _DECODER_KEYS:
        if isinstance(raw.get(key), dict):
            return _decoder_section(raw[key])
    return raw


def check_values(raw: dict[str, Any], origin: str = "config.json") -> None:
    """Refuse numbers with which a model would load and write nonsense, or transformers would never finish."""
    if raw.get("model_type") == "doge" and raw.get("is_moe"):
        raise family_refusal("doge", _WHY_NOT_DOGE)
    if raw.get("model_type") == "doge":  # its config counts experts even then
        raise dense_refusal("doge")
    for key, value in _settings(raw):
        if key == "num_hidden_layers" and isinstance(value, int) and value > MAX_LAYERS:  # of a vision tower too
            raise CheckpointError(f"{origin} gives {key} = {value}, over {MAX_LAYERS}. Use the checkpoint's own.")
    for key, value in _settings(_decoder_section(raw)):
        if type(value) not in (int, float) or key in _MAY_BE_INFINITE:
            continue
        if isinstance(value, float) and not math.isfinite(value):
            raise CheckpointError(f"{origin} gives a {quoted(key)} that is not finite. Use the checkpoint's own.")
        if key in _RANGES and not _RANGES[key].low <= value <= _RANGES[key].high:
            raise CheckpointError(
                f"{origin} gives {key} = {quoted(value)}, outside {_RANGES[key].low:g} to {_RANGES[key].high:g}. "
                "Use the checkpoint's own."
            )


def has_experts(raw: dict[str, Any]) -> bool:
    return any(value and ("expert" in key or "moe" in key) for key, value in _settings(raw))


def dense_refusal(model_type: str) -> CheckpointError:
    return CheckpointError(f"The model_type {quoted(model_type)} is a dense model, with no experts. Use an MoE model.")


def family_refusal(model_type: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The model_type {quoted(model_type)} is an MoE family that hybrid-moe does not run: {reason}. Use another "
        "family, such as Qwen, GLM or DeepSeek-V3."
    )


def _restore_float(mapping: dict[str, Any]) -> Any:
    return float(mapping["__float__"]) if "__float__" in mapping else mapping


def _without_code(section: dict[str, Any]) -> dict[str, Any]:
    """A config may name modules to run, and kernels to fetch from the Hub."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if key not in _UNUSED_KEYS and not key.endswith("_implementation")
    }


def whole_config(raw: dict[str, Any]) -> Any:
    """transformers' config: the wrapper's if it knows the wrapper, and otherwise that of the decoder inside."""
    settings = _without_code(json.loads(json.dumps(raw), object_hook=_restore_float))
    decoder = _decoder_section(settings)
    decoder_type = decoder.get("model_type")
    if decoder_type in _TWINS:
        tied = {"tie_word_embeddings": settings.get("tie_word_embeddings", False)}
        settings = tied | decoder | _TWIN_SETTINGS.get(decoder_type, {}) | {"model_type": _TWINS[decoder_type]}
        for key in ("rope_scaling", "rope_parameters"):  # on text, multimodal RoPE is plain RoPE
            if isinstance(settings.get(key), dict):
                settings[key] = {name: value for name, value in settings[key].items() if not name.startswith("mrope")}
    elif settings["model_type"] not in CONFIG_MAPPING or "thinker_config" in settings:
        settings = decoder
    if decoder_type == "dbrx" and not settings.get("rope_parameters"):  # transformers would take its default base
        settings.setdefault("rope_theta", (settings.get("attn_config") or {}).get("rope_theta"))
    if settings.get("model_type") not in CONFIG_MAPPING:
        raise family_refusal(raw["model_type"], "transformers does not know it, unless a newer release does")
    return AutoConfig.for_model(**settings)


def text_config(raw: dict[str, Any]) -> Any:
    """transformers' config of the text decoder."""
    config = whole_config(raw)
    return getattr(config, "text_config", None) or config


def with_rope_scaling(raw: dict[str, Any], yarn: Mapping[str, Any]) -> dict[str, Any]:
    """The config with the `rope_scaling` setting applied, and with the longer context that it allows."""
    if not yarn:
        return raw
    raw = copy.deepcopy(raw)
    decoder = _decoder_section(raw)
    if not any(key in decoder for key in ("rope_theta", "rope_scaling", "rope_parameters")):
        raise ConfigError("rope_scaling: this model's config gives no RoPE to scale. Leave the setting out.")
    key = "rope_parameters" if decoder.get("rope_parameters") else "rope_scaling"
    decoder[key] = decoder.get(key) or {}
    rope = decoder[key].get("full_attention", decoder[key]) if isinstance(decoder[key], dict) else None
    trained_context = decoder.get("max_position_embeddings")
    if not isinstance(rope, dict) or not isinstance(trained_context, int):
        raise ConfigError("rope_scaling: this model's config gives no trained context to extend. Leave it out.")
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type not in ("default", "yarn"):
        raise ConfigError(
            f"rope_scaling: YaRN cannot replace this model's RoPE of type {quoted(rope_type)}. Leave the setting out."
        )

    rope.pop("type", None)
    rope.update(yarn)
    original_context = rope.setdefault("original_max_position_embeddings", trained_context)
    reach = int(rope["factor"] * original_context)
    if rope_type == "yarn" and reach < trained_context:
        raise ConfigError(
            f"rope_scaling: this model was trained with YaRN, from {original_context} tokens to {trained_context}. Use "
            f"a factor over {trained_context / original_context:g} to go further."
        )
    decoder["max_position_embeddings"] = max(trained_context, reach)
    return raw
