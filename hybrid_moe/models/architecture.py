"""Reads config.json through transformers, which knows each family's defaults and older spellings."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hybrid_moe.errors import CheckpointError, one_line, quoted
from hybrid_moe.models.families import FAMILIES
from hybrid_moe.models.spec import Spec

_ROPE_TYPES = "default", "linear", "yarn", "llama3"  # the others change their frequencies with the length


@dataclass(frozen=True)
class Architecture:
    spec: Spec
    frequencies: torch.Tensor
    amplitude: float

    def rope(self, positions: int) -> torch.Tensor:
        """float32 [positions, head_dim]: cosines, then sines."""
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * self.amplitude


def _has_experts(raw: dict[str, Any]) -> bool:
    sections = raw, *(value for value in raw.values() if isinstance(value, dict))
    return any(value and ("expert" in key or "moe" in key) for section in sections for key, value in section.items())


def _read(raw: dict[str, Any]) -> Architecture:
    config = AutoConfig.for_model(**copy.deepcopy({k: v for k, v in raw.items() if k != "quantization_config"}))
    spec, rope = FAMILIES[raw["model_type"]](config), config.rope_parameters
    if config.hidden_act not in ("silu", "swish"):
        raise CheckpointError(f"This model's activation is {quoted(config.hidden_act)}. Use a model with silu.")
    if rope["rope_type"] not in _ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError(
            f"RoPE of type {quoted(rope['rope_type'])} on a share {quoted(rope.get('partial_rotary_factor', 1))} of "
            f"each head does not run. Use one of {', '.join(_ROPE_TYPES)}, on whole heads."
        )
    if rope["rope_type"] == "default":
        return Architecture(
            spec, 1 / rope["rope_theta"] ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim), 1
        )
    if rope["rope_type"] == "yarn":  # its users set a factor, and leave max_position_embeddings as it was
        reach = int((rope.get("factor") or 1) * rope["original_max_position_embeddings"])
        spec = replace(spec, context_limit=max(spec.context_limit, reach))
    return Architecture(spec, *ROPE_INIT_FUNCTIONS[rope["rope_type"]](config))


def read_architecture(raw: dict[str, Any]) -> Architecture | None:
    """None for an MoE family that our decoder does not have."""
    if not isinstance(kind := raw.get("model_type"), str):
        raise CheckpointError("config.json has no model_type. Use a checkpoint in the format of transformers.")
    if kind not in FAMILIES:
        if _has_experts(raw):
            return None
        raise CheckpointError(f"The model_type {quoted(kind)} is a dense model, with no experts. Use an MoE model.")
    try:
        return _read(raw)
    except CheckpointError:
        raise
    except Exception as error:  # transformers validates with exception types of several libraries
        raise CheckpointError(f"config.json is damaged: {one_line(error)}. Use the checkpoint's own.") from None
