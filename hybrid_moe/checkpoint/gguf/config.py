"""Rebuilds a model's config.json from its GGUF header, or says why that cannot be done."""

import re

from hybrid_moe.checkpoint.gguf.architectures import ARCHITECTURES
from hybrid_moe.checkpoint.gguf.architectures.base import RawConfig
from hybrid_moe.checkpoint.gguf.header import Header
from hybrid_moe.checkpoint.gguf.metadata import Metadata
from hybrid_moe.checkpoint.gguf.model_header import ModelHeader
from hybrid_moe.errors import CheckpointError, quoted

# Keys by which other models share an architecture's name, and change its arithmetic.
_VARIANT_KEYS = "attention.clamp_kqv", "attention.temperature_scale", "attn_logit_softcapping", "swiglu_clamp_exp"


def read_config(header: Header) -> RawConfig:
    if "token_embd.weight" not in header.tensors or not any(name.startswith("blk.0.") for name in header.tensors):
        raise CheckpointError(
            "This GGUF file holds no whole language model. It may be a vision tower, which goes after --mmproj, or an "
            "adapter, an importance matrix or an MTP head. Give the model's own file."
        )
    architecture = Metadata(header.metadata, "general").get("architecture", str)
    if not header.metadata.get(f"{architecture}.expert_count"):
        raise CheckpointError(
            f"This GGUF file of {quoted(architecture)} is a dense model, with no experts. Use an MoE model."
        )
    if architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"hybrid-moe does not read GGUF files of the architecture {quoted(architecture)}, only of "
            f"{', '.join(ARCHITECTURES)}. Use this model's safetensors checkpoint."
        )
    if any(re.fullmatch(r"blk\.\d+\.ffn_down\.0\.weight", name) for name in header.tensors):
        raise CheckpointError("This GGUF file stores its experts one by one, as before April 2024. Use a newer file.")
    for key in _VARIANT_KEYS:
        if header.metadata.get(f"{architecture}.{key}") and key not in ARCHITECTURES[architecture].variant_keys:
            raise CheckpointError(f"This GGUF file sets {architecture}.{key}, which is not read. Use its safetensors.")
    model = ModelHeader(header, architecture)
    if not model.expert_size:
        raise CheckpointError("The GGUF file lacks its experts, ffn_down_exps. Download it again.")
    return ARCHITECTURES[architecture].config(model)
