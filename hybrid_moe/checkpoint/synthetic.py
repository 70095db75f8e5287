"""Checkpoints of real shapes with random weights, made as they are read, for machines that cannot hold the real ones."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hybrid_moe.checkpoint.compressed_tensors import Schemes
from hybrid_moe.checkpoint.inventory import FLOATS, Inventory
from hybrid_moe.checkpoint.shards import Entry


def _shape(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim num_local_experts"
    names += " num_experts_per_tok intermediate_size vocab_size"
    return {"model_type": model_type, "max_position_embeddings": 40960, **dict(zip(names.split(), sizes, strict=True)), **others}


SHAPES = {
    "qwen3-30b-a3b": _shape("qwen3_moe", 48, 2048, 32, 4, 128, 128, 8, 6144, 151936, moe_intermediate_size=768, norm_topk_prob=True),
    "qwen3-235b-a22b": _shape("qwen3_moe", 94, 4096, 64, 4, 128, 128, 8, 12288, 151936, moe_intermediate_size=1536, norm_topk_prob=True),
    "mixtral-8x7b": _shape("mixtral", 32, 4096, 32, 8, 128, 8, 2, 14336, 32000),
    "granite-1b-a400m": _shape("granitemoe", 24, 1024, 16, 8, 64, 32, 8, 512, 49155, tie_word_embeddings=True),
}  # fmt: skip
_POOL_VALUES = (1 << 22) + 7


def quantization_config(bits: int, group: int) -> dict[str, Any]:
    """Integers for every layer but the routers and the output layer, as published checkpoints have them."""
    weights = {"num_bits": bits, "strategy": "group" if group else "channel", "group_size": group or None}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", r"re:.*\.(gate|router\.layer)$"],
    }


@functools.cache
def _pool(kind: str) -> np.ndarray:
    rng = torch.Generator().manual_seed(0)
    if kind == "codes":
        return torch.randint(256, (4 * _POOL_VALUES,), generator=rng, dtype=torch.uint8).numpy()
    noise = torch.randn(_POOL_VALUES, generator=rng)
    values = {"weights": 0.02 * noise, "norm": 1 + 0.1 * noise, "4": 0.004 * noise.sign(), "8": 0.00025 * noise.sign()}
    return values[kind].bfloat16().view(torch.uint8).numpy()


@dataclass(frozen=True)
class _Noise:
    pool: np.ndarray

    def read(self, offset: int, out: np.ndarray) -> None:
        while len(out):
            piece = self.pool[offset % len(self.pool) :][: len(out)]
            out[: len(piece)] = piece
            out, offset = out[len(piece) :], 0


class SyntheticInventory(Inventory):
    """Has whatever is asked of it."""

    def __init__(self, schemes: Schemes) -> None:
        super().__init__({}, schemes)

    def take(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> Entry:
        kind = "codes" if dtypes[0] == "int32" else "norm" if "norm" in name else "weights"
        if name.endswith("_scale") and (form := self.schemes.format(name.rpartition(".")[0])):
            kind = str(form.bits)
        self.tensors[name] = Entry(_Noise(_pool(kind)), 4 * zlib.crc32(name.encode()), dtypes[0], shape)
        return self.tensors[name]
