"""Reads compressed-tensors checkpoints: which module has which storage, and its integers."""

import re
from typing import Any, NamedTuple

import numpy as np

from cpu_kernels.layout import Format, Layout, ceil_div
from hybrid_moe.checkpoint import small_floats
from hybrid_moe.checkpoint.matrix import Matrix
from hybrid_moe.checkpoint.scheme import FLOATS, POWERS, Scheme, Tensors, block_scales, input_order, refusal, unpacked
from hybrid_moe.checkpoint.shards import Entry, derived
from hybrid_moe.checkpoint.small_floats import WHOLE
from hybrid_moe.errors import CheckpointError, quoted

_PLAIN = "int-quantized", "float-quantized", "naive-quantized"
_STORAGES = {
    "int4": ("pack-quantized", *_PLAIN),
    "int8": ("pack-quantized", *_PLAIN),
    "float8": ("mxfp8-quantized", *_PLAIN),
    "float4": ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


class _Storage(NamedTuple):
    element: str
    name: str
    block: tuple[int, int]  # the outputs and inputs that share a scale
    zeros: bool
    ordered: bool
    activations: str


def _block(weights: dict[str, Any]) -> tuple[int, int]:
    width = weights.get("group_size") or 0
    strategy = weights.get("strategy") or ("group" if width > 0 else "channel" if width else "tensor")
    blocks = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "block": weights.get("block_structure")}
    height, width = map(int, blocks.get(strategy) or (1, width * (strategy in ("group", "tensor_group"))))
    if min(height, width) < 1 or (weights["type"] == "int" and width % 32):
        raise refusal(f"scales by {quoted(strategy)} of size {width}, not by channel or by groups of a multiple of 32")
    return height, width


def _storage(group: dict[str, Any], name: Any) -> _Storage:
    weights: dict[str, Any] = {"type": "int", "num_bits": 8, "symmetric": True} | (group.get("weights") or {})
    element, name, block = f"{weights['type']}{weights['num_bits']}", group.get("format") or name, _block(weights)
    if element not in _STORAGES:
        raise refusal(f"weights of type {quoted(weights['type'])} in {quoted(weights['num_bits'])} bits")
    if name not in _STORAGES[element]:
        raise refusal(f"the storage format {quoted(name)} for {element}")
    zeros, ordered = (
        not weights["symmetric"],
        weights.get("actorder") in (True, "group", "dynamic") and block[1] < WHOLE,
    )
    if (zeros or ordered) and weights["type"] != "int":
        raise refusal("floats with zero points or activation order")
    if element == "float4" and block != (1, 16 if name.startswith("nv") else 32):
        raise refusal(f"{name} in groups of {block[1]}")
    inputs = {"type": "int", "num_bits": 8} | given if (given := group.get("input_activations")) else {}
    activations = {("int", 8): "int8", ("float", 8): "fp8"}.get((inputs.get("type"), inputs.get("num_bits")), "")  # type: ignore[arg-type]
    return _Storage(element, name, block, zeros, ordered, activations)


def _codes(name: str, signed: Entry, bits: int, packed: bool) -> Entry:
    """From a signed integer in each byte."""
    outputs, inputs = signed.shape

    def make() -> np.ndarray:
        codes = signed.read() + np.uint8(2 ** (bits - 1))
        if codes.max() >= 2**bits:
            raise CheckpointError(f"{name} holds values past 4 bits. Use the checkpoint's own config.json.")
        if bits == 8 or not packed:
            return codes
        codes = np.pad(codes, ((0, 0), (0, inputs % 2)))
        return codes[:, ::2] | codes[:, 1::2] << 4

    return derived(make, "uint8", (outputs, ceil_div(inputs * bits, 8) if packed else inputs))


def _zeros(found: Tensors, name: str, grid: tuple[int, int], bits: int) -> Entry:
    if found.dtype(name) == "int8":
        return _codes(name, found.take(name, grid, ["int8"]), bits, packed=False)
    words = found.take(name, (ceil_div(grid[0] * bits, 32), grid[1]), ["int32"])
    return derived(lambda: unpacked(words.read().view(np.int32).T, bits).T[: grid[0]], "uint8", grid)


def _integers(found: Tensors, module: str, outputs: int, inputs: int, storage: _Storage) -> Matrix:
    bits, (height, width) = int(storage.element[3]), storage.block
    if storage.name == "pack-quantized":
        values = found.take(f"{module}.weight_packed", (outputs, ceil_div(inputs * bits, 32)), ["int32"])
    else:
        values = _codes(name := f"{module}.weight", found.take(name, (outputs, inputs), ["int8"]), bits, packed=True)
    grid, zeros, order = (ceil_div(outputs, height), ceil_div(inputs, width)), None, None
    scales = block_scales(found.take(f"{module}.weight_scale", grid), outputs, height)
    if storage.zeros:
        zeros = block_scales(_zeros(found, f"{module}.weight_zero_point", grid, bits), outputs, height)
    if storage.ordered:
        order = input_order(module, found.take(f"{module}.weight_g_idx", (inputs,), ["int32"]), width)
    flags = storage.zeros, storage.ordered, storage.activations
    form = Format(storage.element, width * (width < WHOLE), scales.dtype, *flags)
    return Matrix(Layout(form, outputs, inputs), values, scales, form, zeros=zeros, order=order)


class CompressedTensors(Scheme):
    def __init__(self, config: dict[str, Any]) -> None:
        self._rules: list[tuple[re.Pattern[str], _Storage | None]] = []
        if config.get("transform_config"):
            raise refusal("rotated weights (transform_config)")
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise refusal("sparse storage")
        targets = [
            (target, _storage(group, config.get("format")))
            for group in config["config_groups"].values()
            for target in group["targets"]
        ]
        # The ignore list wins, then names, then patterns, then the class.
        targets.sort(key=lambda rule: (rule[0] == "Linear", rule[0].startswith("re:"), rule[0]))
        for target, form in [*((name, None) for name in config.get("ignore") or []), *targets]:
            pattern = target[3:] if target.startswith("re:") else "" if target == "Linear" else re.escape(target) + "$"
            self._rules.append((re.compile(pattern), form))

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        storage = next((storage for pattern, storage in self._rules if pattern.match(module)), None)
        # Routers and tied output layers are often left in floats without being on the ignore list.
        if storage is None or found.dtype(f"{module}.weight") in FLOATS:
            return None
        found.skip(*(f"{module}.{name}" for name in ("weight_shape", "input_scale", "input_zero_point")))
        if storage.element == "float8":
            return small_floats.fp8(found, module, (outputs, inputs), storage.block, storage.activations)
        if storage.name == "nvfp4-pack-quantized":
            return small_floats.nvfp4(found, module, (outputs, inputs), ("weight_packed", "weight_global_scale"), True)
        if storage.name == "mxfp4-pack-quantized":
            values = found.take(f"{module}.weight_packed", (outputs, ceil_div(inputs, 32) * 16), ["uint8"])
            return small_floats.fp4(
                values, found.take(f"{module}.weight_scale", (outputs, inputs // 32), POWERS), inputs
            )
        return _integers(found, module, outputs, inputs, storage)
