"""Hands out the tensors that a config implies, and then reports what was missing and what nobody asked for."""

import re
from collections.abc import Sequence
from dataclasses import replace

from cpu_kernels.layout import Layout, ceil_div
from hybrid_moe.checkpoint.compressed_tensors import Schemes
from hybrid_moe.checkpoint.matrix import Matrix, float_matrix
from hybrid_moe.checkpoint.shards import Entry
from hybrid_moe.errors import CheckpointError, quoted

FLOATS = "bfloat16", "float16", "float32"
_FIX = "Download the checkpoint again, and use its own config.json."


class Inventory:
    def __init__(self, tensors: dict[str, Entry], schemes: Schemes) -> None:
        self.tensors, self.schemes = tensors, schemes
        self._unclaimed = set(tensors)
        self._modules = {".".join(name.split(".")[:depth]) for name in tensors for depth in range(1, 5)}

    def has(self, name: str) -> bool:
        return name in self.tensors

    def has_under(self, module: str) -> bool:
        """For a module at most four names deep."""
        return module in self._modules

    def take(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> Entry:
        entry = self.tensors.get(name)
        if entry is None:
            raise CheckpointError(f"The checkpoint lacks {name}, which its config implies. {_FIX}")
        if entry.shape != shape:
            raise CheckpointError(f"{name} has shape {list(entry.shape)}, but the config implies {list(shape)}. {_FIX}")
        if entry.dtype not in dtypes:
            raise CheckpointError(
                f"{name} has type {entry.dtype}, but the config implies {' or '.join(dtypes)}. {_FIX}"
            )
        self._unclaimed.discard(name)
        return entry

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        form = self.schemes.format(module)
        # Routers and tied output layers are often left in floats without being on the ignore list.
        if form is None or self.has(f"{module}.weight"):
            return float_matrix(self.take(f"{module}.weight", (outputs, inputs)))
        values = self.take(f"{module}.weight_packed", (outputs, ceil_div(inputs * form.bits, 32)), ["int32"])
        scales = self.take(f"{module}.weight_scale", (outputs, Layout(form, outputs, inputs).groups))
        self._unclaimed.discard(f"{module}.weight_shape")
        form = replace(form, scale=scales.dtype)
        return Matrix(Layout(form, outputs, inputs), values, scales, form)

    def close(self, layers: int) -> None:
        """Refuse tensors that were not taken, but for those that hold nothing a forward pass needs."""
        harmless = re.compile(r"mtp\.|.*\.(inv_freq|[kv]_scale)$")
        if extra := sorted(name for name in self._unclaimed if not harmless.match(name)):
            others = f" and {len(extra) - 1} more tensors" if len(extra) > 1 else ""
            raise CheckpointError(
                f"The checkpoint has {quoted(extra[0])}{others}, which its config of {layers} layers does not imply. "
                f"{_FIX}"
            )
