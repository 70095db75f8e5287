"""Checkpoints of real shapes with random weights, made as they are read."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hybrid_moe.checkpoint.compressed_tensors import Schemes
from hybrid_moe.checkpoint.inventory import FLOATS, Inventory
from hybrid_moe.checkpoint.shards import Entry

_POOL_VALUES = (1 << 22) + 7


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
