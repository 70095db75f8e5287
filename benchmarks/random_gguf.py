"""Writes GGUF files of a Qwen3-MoE shape with random weights, in the mixes of types that published files have."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from tests.weights import random_blocks

_DISTINCT_ROWS = 1024  # of a matrix. Copies of them lie at other addresses, so they cost the same to read
_EMBEDDING_GAIN = 2000
_NORM_GAIN = 0.1  # the layers add nearly the same to every token, so at full strength deep ones would all pick alike


def _q4_k_m(name: str, layer: int, depth: int) -> str:
    """As llama-quantize chooses."""
    at_an_end = layer < depth // 8 or layer >= 7 * depth // 8
    gets_more_bits = at_an_end or (layer - depth // 8) % 3 == 2
    return "Q6_K" if gets_more_bits and name in ("attn_v", "ffn_down_exps") else "Q4_K"


def _two_bit_grids(name: str, layer: int, depth: int) -> str:
    """The experts of a UD-Q2_K_XL file."""
    return {"ffn_gate_exps": "IQ2_XS", "ffn_up_exps": "IQ2_XS", "ffn_down_exps": "IQ3_XXS"}.get(name, "Q4_K")


MIXES: dict[str, Callable[[str, int, int], str]] = {
    "Q4_0": lambda name, layer, depth: "Q4_0",
    "Q4_K_M": _q4_k_m,
    "UD-Q2_K_XL": _two_bit_grids,
}


def _add_config(writer: gguf.GGUFWriter, raw: dict[str, Any]) -> None:
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(raw["vocab_size"])
    writer.add_block_count(raw["num_hidden_layers"])
    writer.add_context_length(raw["max_position_embeddings"])
    writer.add_embedding_length(raw["hidden_size"])
    writer.add_feed_forward_length(raw["intermediate_size"])
    writer.add_head_count(raw["num_attention_heads"])
    writer.add_head_count_kv(raw["num_key_value_heads"])
    writer.add_key_length(raw["head_dim"])
    writer.add_value_length(raw["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(raw["num_local_experts"])
    writer.add_expert_used_count(raw["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(raw["moe_intermediate_size"])


def write_random_qwen3(path: Path, raw: dict[str, Any], mix: str) -> None:
    """`raw` is a config.json. The embeddings outweigh all else, so random tokens pick experts uniformly."""
    rng = torch.Generator().manual_seed(0)
    writer = gguf.GGUFWriter(path, "qwen3moe")
    _add_config(writer, raw)
    depth = raw["num_hidden_layers"]
    hidden = raw["hidden_size"]
    experts = raw["num_local_experts"]
    expert_size = raw["moe_intermediate_size"]
    query_size = raw["num_attention_heads"] * raw["head_dim"]
    key_size = raw["num_key_value_heads"] * raw["head_dim"]

    @functools.cache
    def blocks(kind: str, shape: tuple[int, ...]) -> np.ndarray:
        rows = random_blocks(rng, kind, _DISTINCT_ROWS, shape[-1])
        return np.resize(rows, (*shape[:-1], rows.shape[1]))

    def add_matrix(name: str, kind: str, data: np.ndarray) -> None:
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])

    def add_norm(name: str, size: int, gain: float = 1) -> None:
        writer.add_tensor(f"{name}.weight", np.full(size, gain, np.float32))

    plain_kind = MIXES[mix]("token_embd", 0, depth)
    embeddings = random_blocks(rng, plain_kind, raw["vocab_size"], hidden)
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[plain_kind]][1]
    scales = embeddings.view(np.float16).reshape(-1, block_bytes // 2)[:, : 1 if plain_kind == "Q4_0" else 2]
    scales *= _EMBEDDING_GAIN
    add_matrix("token_embd", plain_kind, embeddings)
    output_kind = "Q4_0" if plain_kind == "Q4_0" else "Q6_K"
    add_matrix("output", output_kind, blocks(output_kind, (raw["vocab_size"], hidden)))
    add_norm("output_norm", hidden)

    shapes = {
        "attn_q": (query_size, hidden),
        "attn_k": (key_size, hidden),
        "attn_v": (key_size, hidden),
        "attn_output": (hidden, query_size),
        "ffn_gate_exps": (experts, expert_size, hidden),
        "ffn_up_exps": (experts, expert_size, hidden),
        "ffn_down_exps": (experts, hidden, expert_size),
    }
    for layer in range(depth):
        for name in ("attn_norm", "ffn_norm"):
            add_norm(f"blk.{layer}.{name}", hidden, _NORM_GAIN)
        for name in ("attn_q_norm", "attn_k_norm"):
            add_norm(f"blk.{layer}.{name}", raw["head_dim"])
        router = 0.02 * torch.randn(experts, hidden, generator=rng)
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router.numpy())
        for name, shape in shapes.items():
            kind = MIXES[mix](name, layer, depth)
            add_matrix(f"blk.{layer}.{name}", kind, blocks(kind, shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
