"""Reads config.json through transformers, which knows each family's defaults and older spellings."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hybrid_moe.errors import CheckpointError, one_line, quoted
from hybrid_moe.models.families import FAMILIES
from hybrid_moe.models.spec import Spec, UnsupportedError

log = logging.getLogger(__name__)

_TWINS = {"kimi_k2": "deepseek_v3"}  # which transformers knows only by another name
_UNUSED = "auto_map", "quantization_config"
_ROPE_TYPES = "default", "linear", "yarn", "llama3"  # the others change their frequencies with the length


@dataclass(frozen=True)
class Architecture:
    spec: Spec
    frequencies: torch.Tensor
    amplitude: float

    def rope(self, positions: int) -> torch.Tensor:
        """float32 [positions, rotary]: cosines, then sines."""
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * self.amplitude


def _has_experts(raw: dict[str, Any]) -> bool:
    sections = raw, *(value for value in raw.values() if isinstance(value, dict))
    return any(value and ("expert" in key or "moe" in key) for section in sections for key, value in section.items())


def family_refusal(kind: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"The model_type {quoted(kind)} is an MoE family that hybrid-moe does not run: {why}. Use another family, such "
        "as Qwen, GLM or DeepSeek-V3."
    )


def text_config(raw: dict[str, Any]) -> Any:
    # A copy, in which what transformers writes for infinity is a number again.
    given = json.loads(json.dumps(raw), object_hook=lambda d: float(d["__float__"]) if "__float__" in d else d)
    inner = given.get("text_config")
    if isinstance(inner, dict) and (given["model_type"] not in CONFIG_MAPPING or inner.get("model_type") in _TWINS):
        given = inner
    given["model_type"] = _TWINS.get(given["model_type"], given["model_type"])
    if given["model_type"] not in CONFIG_MAPPING:
        raise family_refusal(raw["model_type"], "transformers does not know it, unless a newer release does")
    # A config may name kernels to fetch from the Hub.
    for section in (given, *(value for value in given.values() if isinstance(value, dict))):
        for key in [key for key in section if key.endswith("_implementation") or key in _UNUSED]:
            del section[key]
    config = AutoConfig.for_model(**given)
    return config.text_config if hasattr(config, "text_config") else config


def _read(config: Any) -> Architecture:
    spec, rope = FAMILIES[config.model_type](config), config.rope_parameters
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedError(f"the activation {quoted(config.hidden_act)}")
    if rope["rope_type"] not in _ROPE_TYPES:
        raise UnsupportedError(f"RoPE of type {quoted(rope['rope_type'])}")
    if rope["rope_type"] == "default":
        return Architecture(spec, 1 / rope["rope_theta"] ** (torch.arange(0, spec.rotary, 2).float() / spec.rotary), 1)
    if rope["rope_type"] == "yarn":  # its users set a factor, and leave max_position_embeddings as it was
        reach = int((rope.get("factor") or 1) * rope["original_max_position_embeddings"])
        spec = replace(spec, context_limit=max(spec.context_limit, reach))
    return Architecture(spec, *ROPE_INIT_FUNCTIONS[rope["rope_type"]](config))


def read_architecture(raw: dict[str, Any]) -> Architecture | None:
    """None for an MoE model that our decoder does not run."""
    if not isinstance(kind := raw.get("model_type"), str):
        raise CheckpointError("config.json has no model_type. Use a checkpoint in the format of transformers.")
    if kind not in FAMILIES and not _has_experts(raw):
        raise CheckpointError(f"The model_type {quoted(kind)} is a dense model, with no experts. Use an MoE model.")
    try:
        config = text_config(raw)
        return _read(config) if config.model_type in FAMILIES else None
    except UnsupportedError as error:
        log.warning("Our own decoder does not have %s, so this model takes the slower path", error)
        return None
    except CheckpointError:
        raise
    except Exception as error:  # transformers validates with exception types of several libraries
        raise CheckpointError(f"config.json is damaged: {one_line(error)}. Use the checkpoint's own.") from None
