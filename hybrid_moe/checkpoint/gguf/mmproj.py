"""Reads an `mmproj` file, in which llama.cpp keeps a model's vision tower, as that part of the published checkpoint."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from hybrid_moe.checkpoint.base import VisionFile
from hybrid_moe.checkpoint.gguf.architectures.base import RawConfig, Tensors
from hybrid_moe.checkpoint.gguf.header import Header
from hybrid_moe.checkpoint.gguf.metadata import Metadata
from hybrid_moe.checkpoint.gguf.tensor import GgufTensor, computed
from hybrid_moe.config import MAX_LAYERS
from hybrid_moe.errors import CheckpointError, quoted

_FIX = "Use the mmproj file that was published with the model."
_AUDIO_PREFIXES = ("a.", "mm.a.")
_QWEN_AREAS = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}  # in pixels, as published. The file lacks them

_QWEN_BLOCK_NAMES = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_QWEN_MERGER_NAMES = {"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
_GEMMA_BLOCK_NAMES = {
    "ln1": "input_layernorm",
    "attn_q": "self_attn.q_proj.linear",
    "attn_k": "self_attn.k_proj.linear",
    "attn_v": "self_attn.v_proj.linear",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_out": "self_attn.o_proj.linear",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj.linear",
    "ffn_up": "mlp.up_proj.linear",
    "ffn_down": "mlp.down_proj.linear",
    "ffn_post_norm": "post_feedforward_layernorm",
}


class _Tower(NamedTuple):
    """What a family makes of its file."""

    vision_config: RawConfig
    text_config: RawConfig  # with what only pictures need
    processor: dict[str, Any]
    tensors: dict[str, GgufTensor]  # by their published names


class _Sizes(NamedTuple):
    """Those that both families give."""

    depth: int
    hidden: int
    intermediate: int
    heads: int
    patch: int


def _read_sizes(keys: Metadata, stored: Tensors) -> _Sizes:
    """Checked against a tensor, since transformers allocates by them."""
    sizes = _Sizes(
        depth=keys.count("block_count", most=MAX_LAYERS),
        hidden=keys.count("embedding_length"),
        intermediate=keys.count("feed_forward_length"),
        heads=keys.count("attention.head_count"),
        patch=keys.count("patch_size"),
    )
    if sizes.hidden % sizes.heads:
        raise keys.wrong("attention.head_count")
    stored["v.blk.0.ffn_up.weight"] = stored.take("v.blk.0.ffn_up.weight", sizes.intermediate, sizes.hidden)
    return sizes


def _qwen(keys: Metadata, stored: Tensors, model_keys: Metadata, text_config: RawConfig) -> _Tower:
    sizes = _read_sizes(keys, stored)
    modules = dict(_QWEN_MERGER_NAMES)
    for layer in range(sizes.depth):
        modules |= {f"v.blk.{layer}.{name}": f"blocks.{layer}.{own}" for name, own in _QWEN_BLOCK_NAMES.items()}
    tensors: dict[str, GgufTensor] = {}
    for module, own in modules.items():
        tensors |= {f"{own}.{leaf}": stored.take(f"{module}.{leaf}") for leaf in ("weight", "bias")}
    tensors["pos_embed.weight"] = stored.take("v.position_embd.weight")
    tensors["patch_embed.proj.bias"] = stored.take("v.patch_embd.bias")

    # The converter cuts the convolution over two frames into one for each.
    frame_shape = sizes.hidden, 3, sizes.patch, sizes.patch
    frames = [stored.take(name, *frame_shape) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1")]
    tensors["patch_embed.proj.weight"] = computed(
        lambda: torch.stack([frame.values() for frame in frames], 2), (sizes.hidden, 3, 2, sizes.patch, sizes.patch)
    )
    vision_config = {
        "depth": sizes.depth,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
        "num_heads": sizes.heads,
        "patch_size": sizes.patch,
        "spatial_merge_size": keys.count("spatial_merge_size", 2, most=8),
        "out_hidden_size": text_config["hidden_size"],
        "num_position_embeddings": tensors["pos_embed.weight"].shape[0],
    }
    sections = model_keys.array("rope.dimension_sections", int)[:3]
    rope = text_config["rope_parameters"] | {"mrope_section": sections}
    if len(sections) != 3 or 2 * sum(sections) != round(text_config["head_dim"] * rope["partial_rotary_factor"]):
        raise model_keys.wrong("rope.dimension_sections")
    processor = {"size": _QWEN_AREAS} | {name: keys.array(name, float) for name in ("image_mean", "image_std")}
    published = {f"model.visual.{name}": tensor for name, tensor in tensors.items()}
    return _Tower(vision_config, text_config | {"rope_parameters": rope}, processor, published)


def _gemma(keys: Metadata, stored: Tensors, model_keys: Metadata, text_config: RawConfig) -> _Tower:
    """The file gives none of the processor's settings, nor that a picture's tokens see each other, as published."""
    sizes = _read_sizes(keys, stored)
    tensors = {}
    for layer in range(sizes.depth):
        for name, own in _GEMMA_BLOCK_NAMES.items():
            tensors[f"encoder.layers.{layer}.{own}.weight"] = stored.take(f"v.blk.{layer}.{name}.weight")
    positions = stored.take("v.position_embd.weight", 2)  # by column, and by row
    tensors["patch_embedder.position_embedding_table"] = positions
    standardize = "v.std_bias" in stored
    if standardize:
        tensors |= {name: stored.take(f"v.{name}") for name in ("std_bias", "std_scale")}

    # The converter makes a convolution of this matrix, with the colours outermost.
    kernel = stored.take("v.patch_embd.weight", sizes.hidden, 3, sizes.patch, sizes.patch)
    tensors["patch_embedder.input_proj.weight"] = computed(
        lambda: kernel.values().permute(0, 2, 3, 1).flatten(1), (sizes.hidden, 3 * sizes.patch**2)
    )
    vision_config = {
        "num_hidden_layers": sizes.depth,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.heads,
        "head_dim": sizes.hidden // sizes.heads,
        "patch_size": sizes.patch,
        "position_embedding_size": math.prod(positions.shape) // (2 * sizes.hidden),
        "standardize": standardize,
    }
    published = {f"model.vision_tower.{name}": tensor for name, tensor in tensors.items()}
    published["model.embed_vision.embedding_projection.weight"] = stored.take("mm.input_projection.weight")
    return _Tower(vision_config, text_config | {"use_bidirectional_attention": "vision"}, {}, published)


class _Family(NamedTuple):
    model_type: str  # of the whole published checkpoint
    projector_type: str
    markers: Mapping[str, str]  # the token for each key of the config
    read: Callable[[Metadata, Tensors, Metadata, RawConfig], _Tower]


_QWEN_MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
_GEMMA_MARKERS = {"boi_token_id": "<|image>", "image_token_id": "<|image|>", "eoi_token_id": "<image|>"}
_FAMILIES = {  # by the model's `general.architecture`
    "gemma4": _Family("gemma4", "gemma4v", _GEMMA_MARKERS, _gemma),
    "qwen35moe": _Family("qwen3_5_moe", "qwen3vl_merger", _QWEN_MARKERS, _qwen),
    "qwen4exp": _Family("qwen4_exp", "qwen3vl_merger", _QWEN_MARKERS, _qwen),
}


def _architecture(header: Header) -> str:
    return Metadata(header.metadata, "general").get("architecture", str)


def takes_mmproj(model: Header) -> bool:
    return _architecture(model) in _FAMILIES


def _marker_ids(model: Header, markers: Mapping[str, str]) -> dict[str, int]:
    tokens = Metadata(model.metadata, "tokenizer.ggml").array("tokens", str)
    for token in markers.values():
        if token not in tokens:
            raise CheckpointError(f"This model's vocabulary lacks {token}, which marks a picture. Leave mmproj out.")
    return {key: tokens.index(token) for key, token in markers.items()}


def read_mmproj(mmproj: Header, model: Header, text_config: RawConfig) -> VisionFile:
    """`text_config` is the one rebuilt from `model`. No weight is read."""
    architecture = _architecture(model)
    if architecture not in _FAMILIES:
        raise CheckpointError(
            f"hybrid-moe reads no pictures with the architecture {quoted(architecture)}, only with "
            f"{', '.join(_FAMILIES)}. Leave mmproj out."
        )
    family = _FAMILIES[architecture]
    projector_type = mmproj.metadata.get("clip.vision.projector_type") or mmproj.metadata.get("clip.projector_type")
    if projector_type != family.projector_type:
        found = f"a projector of type {quoted(projector_type)}" if projector_type else "no vision projector"
        raise CheckpointError(f"The mmproj file has {found}, and this model needs {family.projector_type}. {_FIX}")
    keys = Metadata(mmproj.metadata, "clip.vision")
    width = keys.count("projection_dim")
    if width != text_config["hidden_size"]:
        raise CheckpointError(
            f"The mmproj file is for a hidden size of {width}, and this model has {text_config['hidden_size']}. {_FIX}"
        )

    stored = Tensors()
    stored.update({name: tensor for name, tensor in mmproj.tensors.items() if not name.startswith(_AUDIO_PREFIXES)})
    tower = family.read(keys, stored, Metadata(model.metadata, architecture), text_config)
    if stored:
        raise CheckpointError(f"The mmproj file has {quoted(min(stored))}, which this model does not use. {_FIX}")
    config = {"model_type": family.model_type, "text_config": tower.text_config, "vision_config": tower.vision_config}
    entries = {name: tensor.entry() for name, tensor in tower.tensors.items()}
    return VisionFile(config | _marker_ids(model, family.markers), entries, tower.processor)
