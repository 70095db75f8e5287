"""Checkpoints of real shapes with random weights, made as they are read."""

import functools
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.scheme import FLOATS
from hybrid_moe.checkpoint.schemes import read_scheme
from hybrid_moe.checkpoint.shards import Entry

_POOL_VALUES = (1 << 22) + 7


@functools.cache
def _pool(kind: str) -> np.ndarray:
    rng = torch.Generator().manual_seed(0)
    if kind == "codes":
        return torch.randint(256, (4 * _POOL_VALUES,), generator=rng, dtype=torch.uint8).numpy()
    if kind == "powers":
        return np.full(_POOL_VALUES, 120, np.uint8)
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

    def __init__(self, quantization: dict[str, Any] | None) -> None:
        super().__init__({}, read_scheme(quantization))
        groups = (quantization or {}).get("config_groups")
        self._bits, self._plain_head = groups["all"]["weights"]["num_bits"] if groups else 8, not groups

    def dtype(self, name: str) -> str | None:
        return (
            "bfloat16" if re.search(r"(\.|_)gate\.weight$", name) or (self._plain_head and "lm_head" in name) else None
        )

    def take(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> Entry:
        kind = "codes" if dtypes[0] not in FLOATS else "norm" if "norm" in name else "weights"
        kind = str(self._bits) if name.endswith("_scale") else "powers" if name.endswith("_scales") else kind
        self.tensors[name] = Entry(_Noise(_pool(kind)), 4 * zlib.crc32(name.encode()), dtypes[0], shape)
        return self.tensors[name]
