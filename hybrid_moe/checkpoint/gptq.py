"""Reads symmetric GPTQ. Its words are ours, transposed."""

from typing import Any

import numpy as np

from cpu_kernels.layout import Format, Layout, ceil_div
from hybrid_moe.checkpoint.matrix import Matrix
from hybrid_moe.checkpoint.scheme import Scheme, Tensors, refusal
from hybrid_moe.checkpoint.shards import derived, transposed
from hybrid_moe.errors import quoted


class Gptq(Scheme):
    def __init__(self, config: dict[str, Any]) -> None:
        self._bits, self._group = int(config["bits"]), max(0, int(config.get("group_size", 128)))
        storage = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        if self._bits not in (4, 8):
            raise refusal(f"GPTQ in {self._bits} bits")
        if storage not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            raise refusal(f"GPTQ that was repacked as {quoted('marlin' if storage == 'gptq' else storage)}")
        if not config.get("sym", True):
            raise refusal("asymmetric GPTQ (zero points)")
        if config.get("desc_act") and self._group and not config.get("static_groups"):
            raise refusal("GPTQ with activation order (desc_act)")
        if self._group % 32:
            raise refusal(f"groups of {self._group}, which is no multiple of 32")
        zero = 2 ** (self._bits - 1) - (storage == "gptq")  # the first version stores one less
        self._zeros = zero * 0x11 if self._bits == 4 else zero

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        if not found.has(f"{module}.qweight") and found.has(f"{module}.weight"):
            return None
        bits, groups = self._bits, ceil_div(inputs, self._group or inputs)
        words = transposed(found.take(f"{module}.qweight", (ceil_div(inputs * bits, 32), outputs), ["int32"]))
        scales = transposed(found.take(f"{module}.scales", (groups, outputs)))
        zeros = found.take(f"{module}.qzeros", (groups, ceil_div(outputs * bits, 32)), ["int32"])
        order = found.take(f"{module}.g_idx", (inputs,), ["int32"]) if found.has(f"{module}.g_idx") else None
        bias = found.take(f"{module}.bias", (outputs,)) if found.has(f"{module}.bias") and not biased else None

        def checked() -> np.ndarray:
            if (zeros.read()[:, : outputs * bits // 8] != self._zeros).any():
                raise refusal(f"zero points in {module}, though its config says that they are symmetric")
            if order and (order.read().view(np.int32)[:, 0] != np.arange(inputs) // (self._group or inputs)).any():
                raise refusal(f"activation order in {module}.g_idx, though its config says otherwise")
            if bias and bias.tensor().any():  # some writers give every module a bias of zeros
                raise refusal(f"{module}.bias, which its config does not imply")
            return words.read()

        form = Format(f"int{bits}", self._group, scales.dtype)
        return Matrix(Layout(form, outputs, inputs), derived(checked, "int32", words.shape), scales, form)
