"""Reads FP8 with a scale for each block, channel or tensor, as float32, so that it can be converted."""

from typing import Any

import numpy as np
import torch

from cpu_kernels.layout import ceil_div
from hybrid_moe.checkpoint.matrix import Matrix, float_matrix
from hybrid_moe.checkpoint.scheme import FLOATS, Scheme, Tensors
from hybrid_moe.checkpoint.shards import derived

_ALL = 1 << 30


def _block(weights: dict[str, Any]) -> Any:
    """Of a compressed-tensors group, if it is FP8 that is read here."""
    blocks = {"tensor": (_ALL, _ALL), "channel": (1, _ALL), "block": weights.get("block_structure")}
    fp8 = weights.get("type") == "float" and weights.get("num_bits", 8) == 8 and weights.get("symmetric", True)
    return blocks.get(weights.get("strategy") or "tensor") if fp8 else None


def fp8_block(method: str, config: dict[str, Any]) -> tuple[int, int] | None:
    """The outputs and inputs that share a scale, if all that is quantized is FP8 of one kind."""
    if method == "compressed-tensors" and not config.get("transform_config"):
        blocks = [_block(group.get("weights") or {}) for group in config["config_groups"].values()]
    else:
        blocks = [config.get("weight_block_size") or (_ALL, _ALL)] * (method == "fp8")
    if not blocks or not blocks[0] or blocks.count(blocks[0]) < len(blocks):
        return None
    height, width = map(int, blocks[0])
    if min(height, width) < 1:
        raise ValueError(f"blocks of {height} by {width}")
    return height, width


class Fp8(Scheme):
    def __init__(self, block: tuple[int, int]) -> None:
        self._block = block

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        if found.dtype(f"{module}.weight") in FLOATS:
            return None
        values = found.take(f"{module}.weight", (outputs, inputs), ["float8_e4m3fn"])
        height, width = self._block  # the last block may be partial
        grid = ceil_div(outputs, height), ceil_div(inputs, width)
        name = f"{module}.weight_scale" + "_inv" * (not found.has(f"{module}.weight_scale"))
        scales = found.take(name, grid, [*FLOATS, "uint8", "float8_e8m0fnu"])  # despite its name, a multiplier
        found.skip(f"{module}.input_scale", f"{module}.activation_scale")

        def floats() -> np.ndarray:
            factors = scales.tensor()
            factors = (factors.view(torch.float8_e8m0fnu) if factors.itemsize == 1 else factors).float()
            spread = factors[torch.arange(outputs) // height][:, torch.arange(inputs) // width]
            return spread.mul_(values.tensor().float()).numpy()

        return float_matrix(derived(floats, "float32", (outputs, inputs)))
