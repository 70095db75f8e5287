"""Hands out the tensors that a config implies, and then reports what was missing and what nobody asked for."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from hybrid_moe.checkpoint.matrix import Expert, Matrix, float_matrix
from hybrid_moe.checkpoint.scheme import FLOATS, Scheme
from hybrid_moe.checkpoint.shards import Entry, transposed
from hybrid_moe.errors import CheckpointError, quoted

HARMLESS = re.compile(r"mtp\.|.*\.(inv_freq|[kv]_scale)$")
_FIX = "Download the checkpoint again, and use its own config.json."


class Inventory:
    def __init__(self, tensors: dict[str, Entry], scheme: Scheme) -> None:
        self.tensors, self.scheme = tensors, scheme
        self.unclaimed = set(tensors)
        self.matrices: dict[str, Matrix] = {}  # all that were handed out, by name
        self.in_matrices: set[str] = set()  # the tensors that they came from
        self._taken: list[str] = []
        self._modules = {".".join(name.split(".")[:depth]) for name in tensors for depth in range(1, 5)}

    def has(self, name: str) -> bool:
        return name in self.tensors

    def dtype(self, name: str) -> str | None:
        return self.tensors[name].dtype if name in self.tensors else None

    def skip(self, *names: str) -> None:
        self.unclaimed.difference_update(names)
        self._taken += names

    def has_under(self, module: str) -> bool:
        """For a module at most four names deep."""
        return module in self._modules

    def take(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> Entry:
        entry = self.tensors.get(name)
        if entry is None:
            raise CheckpointError(f"The checkpoint lacks {name}, which its config implies. {_FIX}")
        if math.prod(entry.shape) == math.prod(shape) == 1:  # writers differ on the shape of one number
            entry = replace(entry, shape=shape)
        if entry.shape != shape:
            raise CheckpointError(f"{name} has shape {list(entry.shape)}, but the config implies {list(shape)}. {_FIX}")
        if entry.dtype not in dtypes:
            raise CheckpointError(
                f"{name} has type {entry.dtype}, but the config implies {' or '.join(dtypes)}. {_FIX}"
            )
        self.skip(name)
        return entry

    def _named(self, module: str, matrix: Matrix) -> Matrix:
        self.matrices[module] = replace(matrix, name=module)
        self.in_matrices.update(self._taken)
        return self.matrices[module]

    def matrix(self, module: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
        self._taken.clear()
        matrix = self.scheme.matrix(self, module, outputs, inputs, biased)
        return self._named(module, matrix or float_matrix(self.take(f"{module}.weight", (outputs, inputs))))

    def mlp(self, prefix: str, names: Sequence[str], hidden: int, inner: int) -> Expert:
        shapes = (inner, hidden), (inner, hidden), (hidden, inner)
        return Expert(*(self.matrix(f"{prefix}.{name}", *shape) for name, shape in zip(names, shapes, strict=True)))

    def fused(
        self, block: str, names: Sequence[str], count: int, hidden: int, inner: int, turned: bool = False
    ) -> list[Expert]:
        """From one tensor of gate, then up weights, and one of down weights. `turned` ones are [inputs, outputs]."""
        self._taken.clear()
        shapes, experts = ((2 * inner, hidden), (hidden, inner)), []
        stacks = [
            self.take(f"{block}.{n}", (count, *s[:: -1 if turned else 1])) for n, s in zip(names, shapes, strict=True)
        ]
        for index in range(count):
            both, down = (transposed(stack.item(index)) if turned else stack.item(index) for stack in stacks)
            parts = {"gate": both.rows(0, inner), "up": both.rows(inner, inner), "down": down}
            experts.append(
                Expert(*(self._named(f"{block}.experts.{index}.{n}_proj", float_matrix(p)) for n, p in parts.items()))
            )
        return experts

    def close(self, layers: int) -> None:
        """Refuse tensors that were not taken, but for those that hold nothing a forward pass needs."""
        if extra := sorted(name for name in self.unclaimed if not HARMLESS.match(name)):
            others = f" and {len(extra) - 1} more tensors" if len(extra) > 1 else ""
            raise CheckpointError(
                f"The checkpoint has {quoted(extra[0])}{others}, which its config of {layers} layers does not imply. "
                f"{_FIX}"
            )
