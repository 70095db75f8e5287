"""Reads GPTQ, whose words are ours transposed, and AWQ, which packs the same tensors along the outputs."""

import re
from typing import Any

import numpy as np

from cpu_kernels.layout import Format, Layout, ceil_div
from hybrid_moe.checkpoint.matrix import Matrix
from hybrid_moe.checkpoint.scheme import Scheme, Tensors, input_order, refusal, unpacked
from hybrid_moe.checkpoint.shards import Entry, derived, transposed
from hybrid_moe.errors import quoted

_AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # the nibble of a word that holds each of its outputs


def _sizes(method: str, bits: Any, group: Any) -> tuple[int, int]:
    if int(bits) not in ((4,) if method == "AWQ" else (4, 8)):
        raise refusal(f"{method} in {int(bits)} bits")
    if int(group) > 0 and int(group) % 32:
        raise refusal(f"groups of {int(group)}, which is no multiple of 32")
    return int(bits), max(0, int(group))


def _unasked_bias(found: Tensors, module: str, outputs: int, biased: bool) -> Entry | None:
    """Some writers give every module a bias of zeros."""
    return found.take(f"{module}.bias", (outputs,)) if found.has(f"{module}.bias") and not biased else None


def _check_bias(module: str, bias: Entry | None) -> None:
    if bias and bias.tensor().any():
        raise refusal(f"{module}.bias, which its config does not imply")


class Gptq(Scheme):
    def __init__(self, config: dict[str, Any]) -> None:
        self._storage = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        if self._storage not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            raise refusal(f"GPTQ that was repacked as {quoted('marlin' if self._storage == 'gptq' else self._storage)}")
        # Excluded modules are told by their tensors.
        overrides = {
            key.removeprefix("+:"): own for key, own in (config.get("dynamic") or {}).items() if key[:2] != "-:"
        }
        self._rules = [(re.compile(key), self._format(config | own)) for key, own in [*overrides.items(), ("", config)]]

    @staticmethod
    def _format(config: dict[str, Any]) -> Format:
        bits, group = _sizes("GPTQ", config["bits"], config.get("group_size", 128))
        ordered = bool(config.get("desc_act") and group and not config.get("static_groups"))
        return Format(f"int{bits}", group, zeros=not config.get("sym", True), ordered=ordered)

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        if not found.has(f"{module}.qweight") and found.has(f"{module}.weight"):
            return None
        form = next(form for pattern, form in self._rules if pattern.match(module))
        bits, size, index = form.bits, form.group or inputs, f"{module}.g_idx"
        words = transposed(found.take(f"{module}.qweight", (ceil_div(inputs * bits, 32), outputs), ["int32"]))
        scales = transposed(found.take(f"{module}.scales", (ceil_div(inputs, size), outputs)))
        stored = found.take(f"{module}.qzeros", (scales.shape[1], ceil_div(outputs * bits, 32)), ["int32"])
        groups = found.take(index, (inputs,), ["int32"]) if form.ordered or found.has(index) else None
        bias = _unasked_bias(found, module, outputs, biased)

        def zeros() -> np.ndarray:
            """The first version subtracts one from each, across the whole word, so that a zero borrows."""
            ones = (0x11111111 if bits == 4 else 0x01010101) * (self._storage == "gptq")
            return unpacked(stored.read().view(np.uint32) + np.uint32(ones), bits)[:, :outputs].T

        def checked() -> np.ndarray:
            if not form.zeros and (zeros() != 2 ** (bits - 1)).any():
                raise refusal(f"zero points in {module}, though its config says that they are symmetric")
            if groups and not form.ordered and (groups.read().view(np.int32)[:, 0] != np.arange(inputs) // size).any():
                raise refusal(f"activation order in {index}, though its config says otherwise")
            _check_bias(module, bias)
            return words.read()

        kept = Format(form.element, form.group, scales.dtype, form.zeros, form.ordered)
        return Matrix(
            Layout(kept, outputs, inputs),
            derived(checked, "int32", words.shape),
            scales,
            kept,
            zeros=derived(zeros, "uint8", scales.shape) if form.zeros else None,
            order=input_order(module, groups, size) if groups and form.ordered else None,
        )


class Awq(Scheme):
    def __init__(self, config: dict[str, Any]) -> None:
        bits, group = (
            config.get("bits", config.get("w_bit", 4)),
            config.get("group_size", config.get("q_group_size", 128)),
        )
        self._group = _sizes("AWQ", bits, group)[1]
        if (version := str(config.get("format") or config.get("version") or "gemm").lower()) != "gemm":
            raise refusal(f"AWQ of version {quoted(version)}, and not gemm")
        if not config.get("zero_point", True):
            raise refusal("AWQ without zero points")

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        if not found.has(f"{module}.qweight") and found.has(f"{module}.weight"):
            return None
        if outputs % 8 or inputs % 2:
            raise refusal(f"AWQ on the {outputs} outputs and {inputs} inputs of {module}")
        words = found.take(f"{module}.qweight", (inputs, outputs // 8), ["int32"])
        scales = transposed(found.take(f"{module}.scales", (ceil_div(inputs, self._group or inputs), outputs)))
        stored = found.take(f"{module}.qzeros", (scales.shape[1], outputs // 8), ["int32"])
        bias = _unasked_bias(found, module, outputs, biased)

        def places() -> np.ndarray:
            return (np.arange(0, outputs, 8)[:, None] + _AWQ_PLACES).ravel()

        def codes() -> np.ndarray:
            _check_bias(module, bias)
            even, odd = words.read().reshape(-1, 2, outputs // 2).swapaxes(0, 1)
            pairs = np.stack([(even & 15 | odd << 4).T, (even >> 4 | odd & 240).T], 1)
            return pairs.reshape(outputs, -1)[places()]

        form, values = (
            Format("int4", self._group, scales.dtype, zeros=True),
            derived(codes, "uint8", (outputs, inputs // 2)),
        )
        zeros = derived(lambda: unpacked(stored.read(), 4).T[places()], "uint8", scales.shape)
        return Matrix(Layout(form, outputs, inputs), values, scales, form, zeros=zeros)
