"""Reads a compressed-tensors `quantization_config`: which modules hold integers, and in which format."""

import re
from typing import Any

from cpu_kernels.layout import Format
from hybrid_moe.errors import CheckpointError, one_line, quoted

_RUNS = "hybrid-moe runs float checkpoints, and symmetric weight-only int4 and int8 from compressed-tensors"


def _refuse(what: str) -> CheckpointError:
    return CheckpointError(
        f"This checkpoint uses {what}. {_RUNS}. Use one of those; `quantize` can shrink floats at load."
    )


def _format(group: dict[str, Any], storage: Any) -> Format:
    weights: dict[str, Any] = {"type": "int", "num_bits": 8, "symmetric": True} | (group.get("weights") or {})
    width = weights.get("group_size") or -1
    strategy = weights.get("strategy") or (
        "group" if width > 0 else "channel" if weights.get("group_size") else "tensor"
    )
    if group.get("input_activations") or group.get("output_activations"):
        raise _refuse("quantized activations")
    if weights["type"] != "int" or weights["num_bits"] not in (4, 8):
        raise _refuse(f"weights of type {quoted(weights['type'])} in {quoted(weights['num_bits'])} bits")
    if not weights["symmetric"]:
        raise _refuse("asymmetric weights (zero points)")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _refuse("activation order (g_idx)")
    if (group.get("format") or storage) != "pack-quantized":
        raise _refuse(f"the storage format {quoted(group.get('format') or storage)}")
    if strategy != "channel" and (strategy != "group" or width < 32 or width % 32):
        raise _refuse(f"scales by {quoted(strategy)} of size {width}, not by channel or by groups of a multiple of 32")
    return Format(f"int{weights['num_bits']}", width if strategy == "group" else 0)


class Schemes:
    def __init__(self, config: Any) -> None:
        self._rules: list[tuple[re.Pattern[str], Format | None]] = []
        try:
            if config:
                self._read(config)
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise CheckpointError(f"The quantization_config in config.json is damaged: {one_line(error)}.") from None

    def _read(self, config: dict[str, Any]) -> None:
        if config.get("quant_method") != "compressed-tensors":
            raise _refuse(f"the quantization method {quoted(config.get('quant_method'))}")
        if config.get("transform_config"):
            raise _refuse("rotated weights (transform_config)")
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise _refuse("sparse storage")
        targets = [
            (target, _format(group, config.get("format")))
            for group in config["config_groups"].values()
            for target in group["targets"]
        ]
        # The ignore list wins, then names, then patterns, then the class.
        targets.sort(key=lambda rule: (rule[0] == "Linear", rule[0].startswith("re:"), rule[0]))
        for target, form in [*((name, None) for name in config.get("ignore") or []), *targets]:
            pattern = target[3:] if target.startswith("re:") else "" if target == "Linear" else re.escape(target) + "$"
            self._rules.append((re.compile(pattern), form))

    def format(self, module: str) -> Format | None:
        """None for a linear module that is left in floats."""
        return next((form for pattern, form in self._rules if pattern.match(module)), None)
