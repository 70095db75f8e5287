"""Reads compressed-tensors checkpoints of symmetric integers, packed in words or one to a byte."""

import logging
import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cpu_kernels.layout import Format, Layout, ceil_div
from hybrid_moe.checkpoint.matrix import Matrix
from hybrid_moe.checkpoint.scheme import FLOATS, Scheme, Tensors, refusal
from hybrid_moe.checkpoint.shards import Entry, derived
from hybrid_moe.errors import CheckpointError, quoted

log = logging.getLogger(__name__)


class _Storage(NamedTuple):
    format: Format
    packed: bool
    one_scale: bool


def _storage(group: dict[str, Any], storage: Any) -> _Storage:
    weights: dict[str, Any] = {"type": "int", "num_bits": 8, "symmetric": True} | (group.get("weights") or {})
    width = weights.get("group_size") or -1
    strategy = weights.get("strategy") or (
        "group" if width > 0 else "channel" if weights.get("group_size") else "tensor"
    )
    if weights["type"] != "int" or weights["num_bits"] not in (4, 8):
        raise refusal(f"weights of type {quoted(weights['type'])} in {quoted(weights['num_bits'])} bits")
    if not weights["symmetric"]:
        raise refusal("asymmetric weights (zero points)")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise refusal("activation order (g_idx)")
    if (storage := group.get("format") or storage) not in ("pack-quantized", "int-quantized", "naive-quantized"):
        raise refusal(f"the storage format {quoted(storage)}")
    if strategy not in ("channel", "tensor") and (strategy != "group" or width < 32 or width % 32):
        raise refusal(f"scales by {quoted(strategy)} of size {width}, not by channel or by groups of a multiple of 32")
    form = Format(f"int{weights['num_bits']}", width if strategy == "group" else 0)
    return _Storage(form, storage == "pack-quantized", strategy == "tensor")


def _codes(module: str, signed: Entry, bits: int) -> Entry:
    """From a signed integer in each byte."""
    outputs, inputs = signed.shape

    def make() -> np.ndarray:
        codes = signed.read() + np.uint8(2 ** (bits - 1))
        if bits == 8:
            return codes
        if codes.max() > 15:
            raise CheckpointError(f"{module}.weight holds values past 4 bits. Use the checkpoint's own config.json.")
        codes = np.pad(codes, ((0, 0), (0, inputs % 2)))
        return codes[:, ::2] | codes[:, 1::2] << 4

    return derived(make, "uint8", (outputs, ceil_div(inputs * bits, 8)))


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
        if any(group.get("input_activations") for group in config["config_groups"].values()):
            log.info(
                "The checkpoint also rounds activations; here they keep 16 bits on the GPU, and 8 or more on the CPU"
            )

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        storage = next((storage for pattern, storage in self._rules if pattern.match(module)), None)
        # Routers and tied output layers are often left in floats without being on the ignore list.
        if storage is None or found.dtype(f"{module}.weight") in FLOATS:
            return None
        form = storage.format
        if storage.packed:
            values = found.take(f"{module}.weight_packed", (outputs, ceil_div(inputs * form.bits, 32)), ["int32"])
        else:
            values = _codes(module, found.take(f"{module}.weight", (outputs, inputs), ["int8"]), form.bits)
        if storage.one_scale:
            one = found.take(f"{module}.weight_scale", (1,))
            scales = derived(lambda: one.read().repeat(outputs, 0), one.dtype, (outputs, 1))
        else:
            scales = found.take(f"{module}.weight_scale", (outputs, Layout(form, outputs, inputs).groups))
        found.skip(*(f"{module}.{name}" for name in ("weight_shape", "input_scale", "input_zero_point")))
        form = replace(form, scale=scales.dtype)
        return Matrix(Layout(form, outputs, inputs), values, scales, form)
