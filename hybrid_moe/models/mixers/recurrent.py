"""Qwen3-Next's gated linear attention, which keeps a state of fixed size in place of a KV cache."""

import numpy as np
import torch
from torch import Tensor

from hybrid_moe.checkpoint.matrix import Matrix, Projection, projections
from hybrid_moe.models.mixers.base import Loaded, Mixer, joined, weight_bytes
from hybrid_moe.models.ops import Batch, Ops, Recurrence
from hybrid_moe.models.reader import Reader, vector
from hybrid_moe.models.spec import Recurrent
from hybrid_moe.moe.backend import Backend


def _by_kind(matrix: Matrix, key_heads: int, widths: list[int]) -> Matrix:
    """From rows in which each key head's parts lie together."""
    rows = np.arange(key_heads * sum(widths)).reshape(key_heads, -1)
    return matrix.selected(np.concatenate([part.ravel() for part in np.split(rows, np.cumsum(widths)[:-1], 1)]))


class LinearAttention(Mixer):
    def __init__(self, reader: Reader, layer: str, shape: Recurrent) -> None:
        found, hidden, own = reader.found, reader.spec.hidden, f"{layer}.linear_attn"
        keys, values, each = (
            shape.key_heads * shape.key_dim,
            shape.heads * shape.value_dim,
            shape.heads // shape.key_heads,
        )
        self._shape, self._epsilon, channels = shape, reader.spec.epsilon, 2 * keys + values
        if shape.grouped:
            widths = [shape.key_dim] * 2 + [each * shape.value_dim] * 2
            parts = [
                _by_kind(reader.matrix(f"{own}.in_proj_qkvz", channels + values, hidden), shape.key_heads, widths),
                _by_kind(reader.matrix(f"{own}.in_proj_ba", 2 * shape.heads, hidden), shape.key_heads, [each] * 2),
            ]
        else:
            sizes = {"qkv": channels, "z": values, "b": shape.heads, "a": shape.heads}
            parts = [reader.matrix(f"{own}.in_proj_{name}", size, hidden) for name, size in sizes.items()]
        self._inputs, self._output = (
            projections(*parts),
            Projection((reader.matrix(f"{own}.out_proj", hidden, values),)),
        )
        self._filters = found.take(f"{own}.conv1d.weight", (channels, shape.taps))
        self._rates, self._steps = (found.take(f"{own}.{name}", (shape.heads,)) for name in ("A_log", "dt_bias"))
        self._norm = found.take(f"{own}.norm.weight", (shape.value_dim,))
        self.nbytes = weight_bytes(*self._inputs, self._output)
        self.scratch = (channels + values) * (1 + min(2, len(self._inputs)))
        self.state_bytes = 4 * ((shape.taps - 1) * channels + values * shape.key_dim)

    def load(self, ops: Ops, backend: Backend, pages: int, slots: int) -> Loaded:
        shape, epsilon, channels = self._shape, self._epsilon, self._filters.shape[0]
        project, output = joined(ops, backend, self._inputs), backend.linear(self._output)
        filters, rates, steps, norm = (
            vector(e, ops.device) for e in (self._filters, self._rates, self._steps, self._norm)
        )
        tails = torch.zeros(slots, shape.taps - 1, channels, dtype=torch.float32, device=ops.device)
        states = ops.states(slots, shape.heads, shape.key_dim, shape.value_dim)
        layer = Recurrence(filters.T.contiguous(), -rates.exp(), steps, tails, states)

        def run(x: Tensor, rope: Tensor, batch: Batch) -> Tensor:
            out = ops.recur(inputs := project(x), layer, batch)
            ops.norm(out.view(len(x), shape.heads, -1), norm, epsilon)
            ops.gate(out, inputs[:, channels : channels + out.shape[1]], silu=True)
            return output(out)

        return Loaded(run, states=[tails, states])
