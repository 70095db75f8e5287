"""Reads FP8 and FP4, which several methods lay out alike: `fp8`, ModelOpt, gpt-oss's `mxfp4` and compressed-tensors."""

import functools
import logging
from dataclasses import replace
from typing import Any

import numpy as np

from cpu_kernels.layout import BLOCK, Format, Layout, ceil_div
from hybrid_moe.checkpoint.matrix import Matrix
from hybrid_moe.checkpoint.scheme import FLOATS, POWERS, Scheme, Tensors, block_scales, refusal, scale_name
from hybrid_moe.checkpoint.shards import Entry, derived
from hybrid_moe.errors import CheckpointError, quoted

log = logging.getLogger(__name__)

WHOLE = 1 << 30  # as a side of a block


@functools.cache
def _warn_expanded(width: int) -> None:
    log.warning("FP8 in blocks %d wide, which is no multiple of 32, takes four times the memory: use --quantize", width)


def fp8(found: Tensors, module: str, shape: tuple[int, int], block: tuple[int, int], activations: str) -> Matrix:
    """`block` is the outputs and inputs that share a scale."""
    (outputs, inputs), (height, width) = shape, block
    values = found.take(f"{module}.weight", shape, ["float8_e4m3fn"])
    name = f"{module}.weight_scale" + "_inv" * found.has(f"{module}.weight_scale_inv")  # a multiplier all the same
    scales = found.take(name, (ceil_div(outputs, height), ceil_div(inputs, width)), [*FLOATS, *POWERS])
    found.skip(f"{module}.input_scale", f"{module}.activation_scale")
    form = Format("fp8", width * (width < WHOLE), scale_name(scales), activations=activations)
    matrix = Matrix(Layout(form, *shape), values, block_scales(scales, outputs, height), form, module)
    if form.group % BLOCK:
        _warn_expanded(width)
        return matrix.expanded()
    return matrix


def fp4(values: Entry, scales: Entry, inputs: int, factors: Entry | None = None) -> Matrix:
    form = Format("fp4", inputs // scales.shape[1], scale_name(scales))
    return Matrix(Layout(form, values.shape[0], inputs), values, scales, form, factors=factors)


def nvfp4(found: Tensors, module: str, shape: tuple[int, int], names: tuple[str, str], divides: bool) -> Matrix:
    """`names` are of the codes, and of the one scale that multiplies or `divides` all others."""
    outputs, inputs = shape
    if inputs % 16:
        raise refusal(f"NVFP4 on the {inputs} inputs of {module}, which is no multiple of 16")
    values = found.take(f"{module}.{names[0]}", (outputs, inputs // 2), ["uint8"])
    scales = found.take(f"{module}.weight_scale", (outputs, inputs // 16), ["float8_e4m3fn"])
    one = found.take(f"{module}.{names[1]}", (1,))
    found.skip(f"{module}.input_scale", f"{module}.input_global_scale")

    def factors() -> np.ndarray:
        if not (value := one.tensor().float()).isfinite():
            raise CheckpointError(f"{module}.{names[1]} is not finite. Download the checkpoint again.")
        return (1 / value if divides else value).numpy().repeat(outputs)

    return fp4(values, scales, inputs, derived(factors, "float32", (outputs,)))


class Fp8(Scheme):
    def __init__(self, config: dict[str, Any]) -> None:
        height, width = self._block = tuple(map(int, config.get("weight_block_size") or (WHOLE, WHOLE)))
        if min(height, width) < 1:
            raise ValueError(f"blocks of {height} by {width}")
        if config.get("fmt", "e4m3") != "e4m3":
            raise refusal(f"FP8 of the kind {quoted(config['fmt'])}")

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        if found.dtype(f"{module}.weight") in FLOATS:
            return None
        return fp8(found, module, (outputs, inputs), (self._block[0], self._block[1]), "fp8")


class ModelOpt(Scheme):
    def __init__(self, config: dict[str, Any]) -> None:
        self._algorithm = str(config.get("quant_algo")).upper()
        if self._algorithm not in ("NVFP4", "FP8"):
            raise refusal(f"ModelOpt's {quoted(config.get('quant_algo'))}")

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        if found.dtype(f"{module}.weight") in FLOATS:
            return None
        if self._algorithm == "FP8":
            return fp8(found, module, (outputs, inputs), (WHOLE, WHOLE), "fp8")
        return nvfp4(found, module, (outputs, inputs), ("weight", "weight_scale_2"), divides=False)


class Mxfp4(Scheme):
    """Only fused experts are quantized."""

    def stack(self, found: Tensors, name: str, count: int, outputs: int, inputs: int) -> list[Matrix] | None:
        if found.has(name):
            return None
        blocks = found.take(f"{name}_blocks", (count, outputs, ceil_div(inputs, BLOCK), BLOCK // 2), ["uint8"])
        scales = found.take(f"{name}_scales", (count, outputs, inputs // BLOCK), POWERS)
        return [
            fp4(replace(blocks.item(e), shape=(outputs, inputs // 2)), scales.item(e), inputs) for e in range(count)
        ]
