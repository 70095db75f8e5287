"""The design of a model that our own decoder runs."""

from cpu_kernels.attention import PAGE, page_bytes
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.config import Config
from hybrid_moe.models.architecture import Architecture
from hybrid_moe.models.blueprint import read_blueprint
from hybrid_moe.models.design import Design
from hybrid_moe.moe.hardware import Hardware
from hybrid_moe.placement.budget import Needs


class Native(Design):
    def __init__(self, architecture: Architecture, found: Inventory, config: Config) -> None:
        self.architecture, self.spec = architecture, architecture.spec
        self.blueprint = read_blueprint(found, architecture.spec, config)
        layers, self.stored = self.blueprint.layers, self.blueprint.embedding.dtype
        self.experts = {index: layer.experts for index, layer in enumerate(layers) if layer.router}
        self.router = layers[min(self.experts)].router
        self.dense = [
            *(matrix for layer in layers for part in (*layer.qkv, layer.output) for matrix in part.matrices),
            *(m for layer in layers if not layer.router for e in layer.experts for m in (e.gate, e.up, e.down)),
        ]

    def needs(self, hardware: Hardware) -> Needs:
        spec, width = self.architecture.spec, hardware.activations(self.stored).itemsize
        dense = sum(matrix.layout.nbytes for matrix in (*self.dense, *self.blueprint.head.matrices))
        dense += len(self.experts) * 4 * spec.experts * spec.hidden
        kv = (
            page_bytes(spec.kv_heads, spec.head_dim) // PAGE
            if hardware.backend == "cpu"
            else 2 * spec.kv_heads * spec.head_dim * width
        )
        inner = max(spec.top_k * spec.inner, spec.dense_inner if spec.dense_layers else 0)
        attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
        scratch = 4 * (spec.hidden + spec.experts) + width * ((4 + spec.top_k) * spec.hidden + inner + attention)
        return self._needs(dense, self.blueprint.embedding.nbytes, spec.depth * kv + 4 * spec.head_dim, scratch)
