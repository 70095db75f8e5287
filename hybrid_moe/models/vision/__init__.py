"""Vision towers: transformers' own processors and models, on the CPU in float32."""

import functools
from pathlib import Path
from typing import Any

from hybrid_moe.checkpoint.base import VisionFile
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.scheme import FLOATS
from hybrid_moe.models.vision.encoder import Encoder, read_settings
from hybrid_moe.models.vision.gemma import GemmaEncoder
from hybrid_moe.models.vision.qwen import QwenEncoder

__all__ = ["Encoder", "encoder_of", "find_encoder"]

_ENCODERS: dict[str, type[Encoder]] = {"qwen3_5_moe": QwenEncoder, "qwen4_exp": QwenEncoder, "gemma4": GemmaEncoder}


def find_encoder(raw: dict[str, Any], inventory: Inventory, folder: Path) -> Encoder | None:
    """None unless the checkpoint has a tower that we run, in floats, with any settings that its processor needs."""
    kind = _ENCODERS.get(raw.get("model_type", ""))
    if kind is None or not kind.has_settings(folder):
        return None
    tensors = {name: entry for name, entry in inventory.tensors.items() if name.startswith(kind.prefixes)}
    if not tensors or any(entry.dtype not in FLOATS for entry in tensors.values()):
        return None
    return kind(raw, tensors, functools.partial(read_settings, folder))


def encoder_of(file: VisionFile) -> Encoder:
    return _ENCODERS[file.config["model_type"]](file.config, file.tensors, lambda: file.processor)
