"""The inventory of a GGUF file, whose matrices stay in their own types."""

from dataclasses import dataclass, replace

import numpy as np

from hybrid_moe.checkpoint.embedding import Embedding, EmbeddingTable
from hybrid_moe.checkpoint.gguf.rows import row_decoder
from hybrid_moe.checkpoint.gguf.tensor import FLOAT_TYPES, GgufTensor, dequantize
from hybrid_moe.checkpoint.inventory import Fusion, Inventory
from hybrid_moe.checkpoint.lora import Adapters
from hybrid_moe.checkpoint.matrix import Expert, Matrix
from hybrid_moe.checkpoint.row_table import RowTable
from hybrid_moe.checkpoint.scheme import Linear, Scheme, Stack


@dataclass(frozen=True)
class _GgufEmbedding(Embedding):
    kind: str

    @property
    def dtype(self) -> str:
        """Whatever the file's type, since nearly all models are trained in it and may overflow float16."""
        return "bfloat16"

    def load(self) -> EmbeddingTable:
        if self.kind in FLOAT_TYPES:
            return Embedding(self.matrix).load()
        decode = row_decoder(self.matrix.values.read(), self.kind)

        def rows(ids: np.ndarray) -> np.ndarray:
            values = decode(ids)
            if values is None:
                raise self.matrix.not_finite()
            return values.view(np.uint8)

        return EmbeddingTable(rows, "float32")


@dataclass(frozen=True, kw_only=True)
class _BlockTable(RowTable):
    kind: str

    def decode(self, data: np.ndarray) -> np.ndarray:
        return dequantize(data, self.kind)


class GgufInventory(Inventory):
    """Every tensor can be taken as floats. Those that are asked for as matrices are not decoded."""

    fix = "Download the file again, or convert it again with llama.cpp."

    def __init__(self, stored: dict[str, GgufTensor], adapters: Adapters | None = None) -> None:
        super().__init__({name: tensor.entry() for name, tensor in stored.items()}, Scheme(), adapters)
        self._stored = stored

    def _take_stored(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        self.take(name, shape)
        stored = self._stored[name]
        if stored.shape[-1] != shape[-1]:  # `take` lets sides of one move, which blocks cannot follow
            raise self._wrong_shape(name, shape)
        return replace(stored, shape=shape)

    def _weights(self, linear: Linear) -> Matrix:
        return self._take_stored(f"{linear.module}.weight", (linear.outputs, linear.inputs)).matrix()

    def embedding(self, module: str, vocabulary: int, hidden: int) -> Embedding:
        table = self._take_stored(f"{module}.weight", (vocabulary, hidden))
        return _GgufEmbedding(replace(table.matrix(), name=f"{module}.weight"), table.kind)

    def row_table(self, module: str, rows: int, width: int) -> RowTable:
        table = self._take_stored(f"{module}.weight", (rows, width))
        if table.kind in FLOAT_TYPES:
            return RowTable(module, [table.entry()])
        return _BlockTable(module, [table.data], kind=table.kind)

    def _stack_weights(self, stack: Stack) -> list[Matrix]:
        stored = self._take_stored(stack.name, stack.shape)
        return [stored.item(expert).matrix() for expert in range(stack.experts)]

    def fused(self, block: str, fusion: Fusion, count: int, hidden: int, intermediate: int) -> list[Expert]:
        """A file never transposes or interleaves experts, and mostly keeps gate and up apart."""
        prefix = f"{block}.experts"
        if self.has(f"{prefix}.gate_up_proj"):
            return super().fused(block, Fusion(biased=fusion.biased), count, hidden, intermediate)
        up = Stack(f"{prefix}.up_proj", count, intermediate, hidden)
        return self.stacked(block, f"{prefix}.gate_proj", up, f"{prefix}.down_proj", fusion.biased)
