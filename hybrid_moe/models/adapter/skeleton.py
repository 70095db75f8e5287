"""Builds a transformers model without weights, and finds its experts. No code from the checkpoint runs."""

import copy
import json
import re
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from hybrid_moe.config import MAX_EXPERTS, MAX_LAYERS
from hybrid_moe.errors import CheckpointError, one_line, quoted

_TWINS = {"kimi_k2": "deepseek_v3"}  # which transformers knows only by another name
_UNUSED = "auto_map", "quantization_config"
_TOP_K = "num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"


class Block(NamedTuple):
    """One layer's experts."""

    module: str
    experts: int
    hidden: int
    inner: int
    turned: bool  # fused weights are [inputs, outputs]


class Skeleton(NamedTuple):
    config: Any
    model: Any  # on the meta device
    blocks: dict[int, Block]
    top_k: int


def _refusal(kind: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"The model_type {quoted(kind)} is an MoE family that hybrid-moe does not run: {why}. Use another family, such "
        "as Qwen, GLM or DeepSeek-V3."
    )


def _text_config(raw: dict[str, Any]) -> Any:
    # A copy, in which what transformers writes for infinity is a number again.
    given = json.loads(json.dumps(raw), object_hook=lambda d: float(d["__float__"]) if "__float__" in d else d)
    if given["model_type"] not in CONFIG_MAPPING and isinstance(given.get("text_config"), dict):
        given = given["text_config"]
    given["model_type"] = _TWINS.get(given["model_type"], given["model_type"])
    if given["model_type"] not in CONFIG_MAPPING:
        raise _refusal(raw["model_type"], "transformers does not know it, unless a newer release does")
    # A config may name kernels to fetch from the Hub.
    for section in (given, *(value for value in given.values() if isinstance(value, dict))):
        for key in [key for key in section if key.endswith("_implementation") or key in _UNUSED]:
            del section[key]
    config = AutoConfig.for_model(**given)
    return config.text_config if hasattr(config, "text_config") else config


def _why_not(experts: Any) -> str | None:
    if getattr(experts, "has_bias", False):
        return "its experts have biases"
    if not getattr(experts, "has_gate", True) or getattr(experts, "has_post_expert_norm", False):
        return "its experts are not plain gated MLPs"
    if not getattr(experts, "is_concatenated", True):
        return "its gate and up weights are interleaved"
    gate, up = torch.cartesian_prod(*[torch.tensor([-900.0, -9, -1, 0.3, 2, 9, 900], device="cpu")] * 2).T[:, :, None]
    found = experts._apply_gate(torch.cat([gate, up], 1)) if hasattr(experts, "has_gate") else experts.act_fn(gate) * up
    if found.is_meta or not torch.allclose(found, nn.functional.silu(gate) * up, atol=1e-6):
        return "its experts' activation is not plain SwiGLU"
    return None


def _blocks(kind: str, model: Any) -> dict[int, Block]:
    blocks: dict[int, Block] = {}
    for name, module in model.named_modules():
        llama4 = type(module).__name__ == "Llama4TextExperts"
        if not llama4 and not hasattr(module, "is_concatenated"):
            continue
        if why := _why_not(module):
            raise _refusal(kind, why)
        layer, turned = re.match(r"model\.layers\.(\d+)\.", name), llama4 or module.is_transposed
        if not layer or int(layer[1]) in blocks or len([*module.parameters(), *module.buffers()]) != 2:
            raise _refusal(kind, "its experts are laid out in an unusual way")
        count, *sizes = module.down_proj.shape
        hidden, inner = sizes[::-1] if turned else sizes
        blocks[int(layer[1])] = Block(name, count, hidden, inner, turned)
    if not blocks:
        raise _refusal(kind, "it has no experts, or they are outside the experts interface of transformers")
    if len({(block.experts, block.hidden) for block in blocks.values()}) > 1:
        raise _refusal(kind, "its layers differ in their number of experts")
    return blocks


def _build(raw: dict[str, Any]) -> Skeleton:
    kind, config = raw["model_type"], _text_config(raw)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _refusal(kind, "transformers has no text decoder for it")
    counts = [value for key, value in vars(config).items() if key.endswith("experts") and isinstance(value, int)]
    if config.num_hidden_layers > MAX_LAYERS or max(counts, default=0) > MAX_EXPERTS:
        raise _refusal(kind, f"it has over {MAX_LAYERS} layers or {MAX_EXPERTS} experts")
    with torch.device("meta"):
        model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](copy.deepcopy(config))
    blocks, top_k = _blocks(kind, model), next((k for key in _TOP_K if (k := getattr(config, key, None))), None)
    top_k = top_k[0] if isinstance(top_k, list) and len(set(top_k)) == 1 else top_k
    if not isinstance(top_k, int):
        raise _refusal(kind, "its config gives no single number of experts for a token")
    return Skeleton(config, model, blocks, top_k)


def build_skeleton(raw: dict[str, Any]) -> Skeleton:
    try:
        return _build(raw)
    except CheckpointError:
        raise
    except Exception as error:  # transformers validates with exception types of several libraries
        raise CheckpointError(
            f"transformers cannot build this model: {one_line(error)}. Use the checkpoint's own config.json."
        ) from None
