"""Reads FP8 with a scale for each block or each tensor, as float32, so that it can be converted."""

from typing import Any

import numpy as np
import torch

from cpu_kernels.layout import ceil_div
from hybrid_moe.checkpoint.matrix import Matrix, float_matrix
from hybrid_moe.checkpoint.scheme import FLOATS, Scheme, Tensors
from hybrid_moe.checkpoint.shards import derived


class Fp8(Scheme):
    def __init__(self, config: dict[str, Any]) -> None:
        self._block = tuple(int(size) for size in config.get("weight_block_size") or ())
        if len(self._block) not in (0, 2) or min(self._block, default=1) < 1:
            raise ValueError(f"weight_block_size is {self._block}")

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        if found.dtype(f"{module}.weight") in FLOATS:
            return None
        values = found.take(f"{module}.weight", (outputs, inputs), ["float8_e4m3fn"])
        height, width = self._block or (outputs, inputs)  # the last block may be partial
        grid = ceil_div(outputs, height), ceil_div(inputs, width)
        name = f"{module}.weight_scale" + "_inv" * (bool(self._block) or not found.has(f"{module}.weight_scale"))
        scales = found.take(name, grid, [*FLOATS, "uint8", "float8_e8m0fnu"])  # despite its name, a multiplier
        found.skip(f"{module}.input_scale", f"{module}.activation_scale")

        def floats() -> np.ndarray:
            factors = scales.tensor()
            factors = (factors.view(torch.float8_e8m0fnu) if factors.itemsize == 1 else factors).float()
            spread = factors[torch.arange(outputs) // height][:, torch.arange(inputs) // width]
            return spread.mul_(values.tensor().float()).numpy()

        return float_matrix(derived(floats, "float32", (outputs, inputs)))
