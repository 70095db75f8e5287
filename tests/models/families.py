"""A tiny random model of any MoE family in transformers."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_SIZES = {
    "vocab_size": 128, "vocab_size_per_layer_input": 128, "hidden_size": 64, "num_hidden_layers": 4, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 256, "sliding_window": 12,
    "attention_chunk_size": 12, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "q_lora_rank": 32,
    "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16, "linear_key_head_dim": 16,
    "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_n_heads": 8,
    "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_period": 2, "attn_layer_offset": 1, "num_dense_layers": 1,
    "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "moe_num_experts": 8, "num_experts_per_tok": 2,
    "num_experts_per_token": 2, "moe_k": 2, "moe_topk": 2, "top_k_experts": 2, "intermediate_size": 96,
    "intermediate_size_mlp": 96, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    "shared_intermediate_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_INKLING = {
    "unpadded_vocab_size": 120, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16,
    "sliding_window_size": 12, "n_layers_per_attn_res_block": 2, "mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.5,
}  # fmt: skip
_DERIVED = "_decay", "slope_rate"  # MiniMax stores tables that must agree with each other
_OWN = {
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "longcat_flash": {"num_layers": 2, "ffn_hidden_size": 96, "expert_ffn_hidden_size": 32, "zero_expert_num": 4},
    "dbrx": {
        "d_model": 64, "n_heads": 4, "n_layers": 3, "max_seq_len": 256, "rope_theta": 500.0,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 500.0},
        "ffn_config": {"ffn_hidden_size": 40, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "jetmoe": {"kv_channels": 16},
    "doge": {"is_moe": True, "num_experts": 16},
    "inkling2_text": _INKLING,
    "inkling2_loop_text": _INKLING | {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "num_hidden_layers": 6},
    "bailing_hybrid": {"layer_group_size": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
    "dots3_note_text": {
        "shared_experts_intermediate_size": 32, "index_n_heads": 24, "index_head_dim": 32, "head_dim": 32,
        "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_q_lora_rank": 32, "swa_kv_lora_rank": 32,
        "swa_head_dim": 32, "swa_qk_nope_head_dim": 16, "swa_v_head_dim": 16,
    },
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {"enable_moe_block": True},
}  # fmt: skip


def moe_families():
    def routed(kind):
        fields = getattr(transformers.CONFIG_MAPPING[kind], "__dataclass_fields__", {})
        return any(name.endswith(("experts", "ffn_config")) for name in fields) and "text_config" not in fields

    return sorted(filter(routed, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))


def random_model(config, auto=transformers.AutoModelForCausalLM):
    """In float32, with values that bfloat16 holds exactly."""
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in auto.from_config(config).parameters())
    if size > 30e6:
        raise ValueError(f"{size} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith(_DERIVED):
            noise = torch.randn(tensor.shape)
            tensor -= 4 * name.endswith("A_log")  # or a recurrent state would fade within a token
            matrix = tensor.ndim > 1 and "embed" not in name
            tensor.copy_((noise * tensor.shape[-1] ** -0.5 if matrix else tensor + 0.2 * noise).bfloat16())
        # Gemma's scores have no scale. With norms of 1, bfloat16 inputs alone move transformers' own logits by 2.5%.
        if config.model_type.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor /= 2
    return model


def tiny_config(kind, **changes):
    family = transformers.CONFIG_MAPPING[kind]
    return family(
        **{key: value for key, value in _SIZES.items() if key in family.__dataclass_fields__}
        | _OWN.get(kind, {})
        | changes
    )


def typical_error(found, expected):
    """Of a token. In a random model, rounding tips the routing of a few."""
    return ((found.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def write_family(folder, kind, **changes):
    """Ids, and their logits in transformers."""
    model = random_model(tiny_config(kind, **changes))
    vocabulary = min(128, getattr(model.config, "unpadded_vocab_size", None) or 128)
    ids = torch.randint(3, vocabulary, (1, 40), generator=torch.Generator().manual_seed(0))
    logits = model(ids).logits
    (model if kind == "minimax" else model.bfloat16()).save_pretrained(folder)
    return ids, logits
