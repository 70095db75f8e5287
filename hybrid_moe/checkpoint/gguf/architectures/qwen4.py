"""Qwen3.8-Flash-Next."""

from dataclasses import replace

import torch

from hybrid_moe.checkpoint.gguf.architectures.base import RawConfig, Tensors
from hybrid_moe.checkpoint.gguf.architectures.qwen import QWEN35, hybrid_config
from hybrid_moe.checkpoint.gguf.metadata import Metadata
from hybrid_moe.checkpoint.gguf.model_header import ModelHeader
from hybrid_moe.checkpoint.gguf.tensor import GgufTensor, computed, concatenated
from hybrid_moe.checkpoint.shards import in_memory
from hybrid_moe.errors import CheckpointError

_CONNECTION_NAMES = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_PADDINGS = [128, *(1 << power for power in range(21))]  # of the n-gram table's rows. The first is the published one


def _connection_names(stored_prefix: str, module: str) -> dict[str, str]:
    return {f"{stored_prefix}_{stored}": f"{module}.{name}" for stored, name in _CONNECTION_NAMES.items()}


_NAMES = {
    **QWEN35.names,
    **_connection_names("hc_attn", "attn_hyper_connection"),
    **_connection_names("hc_ffn", "mlp_hyper_connection"),
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    "indexer.q_norm": "self_attn.indexer.q_layernorm",
    "indexer.k_norm": "self_attn.indexer.k_layernorm",
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    "ple_norm_key": "ple.norm_key",
    "ple_norm_query": "ple.norm_query",
    "ple_norm_conv": "ple.norm_conv",
    "ple_conv1d": "ple.conv1d",
}
_MTP_NAMES = {
    **QWEN35.mtp_names,
    **_connection_names("nextn.hc_head", "mtp.hyper_connection_mixer"),
    "nextn.e_proj": "mtp.fc_embedding",
    "nextn.h_proj": "mtp.fc_hidden",
}


def _ngram_config(model: ModelHeader) -> RawConfig:
    """The file has the hash's constants, and not the settings that they came from."""
    keys = model.keys
    if "ple.layers" not in keys:
        return {}
    layers = keys.array("ple.layers", int)
    if len(layers) != 1:
        raise keys.wrong("ple.layers")
    longest = keys.count("ple.ngram_size", least=2)
    multipliers = keys.array("ple.layer_multipliers", int)
    if len(multipliers) != longest or not all(0 < multiplier < 1 << 63 for multiplier in multipliers):
        raise keys.wrong("ple.layer_multipliers")
    head_rows = keys.array("ple.head_vocab_sizes", int)
    table = model.tensors.get("per_layer_token_embd.weight")
    if not table:
        raise CheckpointError("The GGUF file lacks per_layer_token_embd.weight. Download it again.")
    needed_rows = sum(head_rows)
    padding = next((rows for rows in _PADDINGS if needed_rows + -needed_rows % rows == table.shape[0]), None)
    if padding is None:
        raise keys.wrong("ple.head_vocab_sizes")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": keys.count("ple.heads_per_ngram"),
        "ngram_vocab_size_base": head_rows[0],
        "make_ngram_vocab_size_divisible_by": padding,
        "ple_embed_dim": len(head_rows) * table.shape[-1],
        "ple_conv_kernel_size": keys.count("ple.conv_kernel"),
        "ple_layer_multipliers": multipliers,
        "eos_token_id": keys.count("ple.eos_token_id", least=0),
    }


def _compress_ratio(keys: Metadata) -> int:
    """Layers with no indexer have 0."""
    ratio = max(keys.array("attention.compress_ratios", int), default=0)
    if ratio < 1:
        raise keys.wrong("attention.compress_ratios")
    return ratio


def _config(model: ModelHeader) -> RawConfig:
    keys = model.keys
    config = hybrid_config(model, "qwen4_exp_text") | _ngram_config(model)
    del config["mlp_only_layers"]
    return config | {
        "output_gate_type": "sigmoid",  # as published; the file does not say
        "hc_count": keys.count("hyper_connection.count"),
        "hc_lowrank": keys.count("hyper_connection.low_rank"),
        "indexer_n_heads": keys.count("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys.count("attention.indexer.key_length"),
        "indexer_budget": keys.count("attention.indexer.top_k"),
        "indexer_compress_ratio": _compress_ratio(keys),
    }


def _split_connections(layer: Tensors, config: RawConfig) -> None:
    for prefix in ("hc_attn", "hc_ffn"):
        parts = {f"{prefix}_down.weight": config["hc_lowrank"], f"{prefix}_inject.weight": config["hc_count"]}
        layer.split_rows(f"{prefix}_down_inject.weight", parts)


def _join_indexer(layer: Tensors, config: RawConfig) -> None:
    if "indexer.q_proj.weight" in layer:
        dim = config["indexer_head_dim"]
        queries = layer.take("indexer.q_proj.weight", config["indexer_n_heads"] * dim, config["hidden_size"])
        keys = layer.take("indexer.k_proj.weight", dim, config["hidden_size"])
        layer["indexer.qk_proj.weight"] = concatenated(queries, keys)


def _split_mtp_inputs(layer: Tensors, config: RawConfig) -> None:
    """The converter puts the projections of the embedding and of the hidden state side by side."""
    if "nextn.eh_proj.weight" in layer:
        hidden = config["hidden_size"]
        joined = layer.take("nextn.eh_proj.weight", hidden, 2 * hidden)
        kind = "F32" if joined.kind == "F32" else "BF16"
        layer["nextn.e_proj.weight"] = computed(lambda: joined.values()[:, :hidden], (hidden, hidden), kind)
        layer["nextn.h_proj.weight"] = computed(lambda: joined.values()[:, hidden:], (hidden, hidden), kind)


def _place_ngram_table(outer: Tensors, config: RawConfig) -> None:
    for number in config.get("ple_layer_ids", []):
        module = f"model.layers.{number - 1}.ple.ple_embedding"
        multipliers = torch.tensor([config["ple_layer_multipliers"]])
        outer.published[f"{module}.ngram_embedding.weight"] = outer.take("per_layer_token_embd.weight")
        data = in_memory(multipliers.view(torch.uint8))
        outer.published[f"{module}.layer_multipliers"] = GgufTensor("I64", (config["ngram_size"],), data)


QWEN4 = replace(
    QWEN35,
    config=_config,
    undo=[_split_connections, _join_indexer, _split_mtp_inputs, *QWEN35.undo],
    undo_outer=[_place_ngram_table, *QWEN35.undo_outer],
    names=_NAMES,
    outer_names=_connection_names("output_hc", "model.hyper_connection_mixer"),
    mtp_names=_MTP_NAMES,
)
