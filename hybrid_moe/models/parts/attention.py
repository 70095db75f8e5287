"""Grouped-query attention, with what some families add: norms, sinks, a sliding window and a gate on the output."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from hybrid_moe.backends.base import Backend, Linear
from hybrid_moe.backends.batch import Batch
from hybrid_moe.backends.layers import NO_WINDOW, AttentionLayer, CacheFormat
from hybrid_moe.checkpoint.matrix import Matrix, Projection, projections
from hybrid_moe.models.parts.base import Mixer, PartWeights, WindowCache
from hybrid_moe.models.parts.context import LoadContext
from hybrid_moe.models.parts.linear import OutputProjection, load_side_by_side, rows_of_heads
from hybrid_moe.models.parts.norm import Norm, NormWeights
from hybrid_moe.models.parts.rope import Rope, read_rope
from hybrid_moe.models.reader import WeightReader
from hybrid_moe.models.spec import MAX_POSITIONS, UnsupportedError, bad_config, check_finite, check_size
from hybrid_moe.placement.ranks import RankInfo

MAX_HEADS = 1024
_MAX_HEAD_DIM = 1024


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One layer's attention, as the config gives it."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float  # of the scores
    window: int | None = None
    qk_norm: Literal["head", "all"] | None = None  # an RMS norm of each head, or of all heads at once
    value_norm: bool = False  # an RMS norm of each head's value, with no weight
    values_from_keys: bool = False  # there is no v_proj: k_proj gives the values too
    rope_across_head: bool = False  # RoPE pairs value i with i + head_dim / 2, though it rotates only some pairs
    qkv_bias: bool = False
    output_bias: bool = False
    sinks: bool = False
    gated: bool = False  # q_proj also gives a gate, whose sigmoid multiplies the output

    def __post_init__(self) -> None:
        check_size("heads", self.heads, MAX_HEADS)
        check_size("kv_heads", self.kv_heads, MAX_HEADS)
        check_size("window", self.window or NO_WINDOW, MAX_POSITIONS)
        check_finite("the attention's multiplier", self.scale)
        if self.heads % self.kv_heads:
            raise bad_config(f"has {self.heads} heads, which {self.kv_heads} key-value heads cannot serve evenly")
        if self.head_dim > 512 or self.heads // self.kv_heads > (64 if self.head_dim <= 256 else 32):
            raise UnsupportedError("heads of over 512 values, or so many on a key-value head")


def head_dim_of(config: Any) -> int:
    check_size("heads", config.num_attention_heads, MAX_HEADS)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    check_size("head_dim", head_dim, _MAX_HEAD_DIM)
    return head_dim


def read_attention(config: Any, bias: bool = False, **changes: Any) -> AttentionSpec:
    """What all configs of transformers give in the same way. `bias` is on all four projections."""
    head_dim = head_dim_of(config)
    usual = {
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads or config.num_attention_heads,
        "head_dim": head_dim,
        "rope": read_rope(config, head_dim),
        "scale": head_dim**-0.5,
        "qkv_bias": bias,
        "output_bias": bias,
    }
    return AttentionSpec(**usual | changes)


def layer_window(config: Any, index: int) -> int | None:
    """For a config with `layer_types`."""
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None


def _kv_heads_of(rank_info: RankInfo, kv_heads: int) -> range:
    if rank_info.ranks % kv_heads:
        return rank_info.part(kv_heads, "key-value heads")
    head = rank_info.rank * kv_heads // rank_info.ranks  # neighbouring ranks each hold the same one
    return range(head, head + 1)


def _rotary_first(spec: AttentionSpec) -> np.ndarray:
    """An order of a head's values that starts with the pairs which a RoPE across the head rotates."""
    halves = np.arange(spec.head_dim).reshape(2, -1)
    rotated, plain = np.split(halves, [spec.rope.width // 2], 1)
    return np.concatenate([rotated.ravel(), plain.ravel()])


def _reorder_heads(matrix: Matrix, order: np.ndarray) -> Matrix:
    rows = np.arange(matrix.stored.outputs).reshape(-1, len(order))
    return matrix.selected(rows[:, order].ravel())


@dataclass(frozen=True)
class Attention:
    """A loaded attention layer, with its KV cache."""

    backend: Backend
    qkv: Linear
    wide_norms: tuple[Norm, ...]  # of all queries at once and then of all keys, or empty
    value_norm: Norm | None
    layer: AttentionLayer
    windowed: bool
    gate: Linear | None
    output: Linear

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x)
        first = 0
        for norm in self.wide_norms:
            end = first + len(norm.weight)
            self.backend.norm(qkv[:, None, first:end], norm.weight, norm.epsilon)
            first = end
        if self.value_norm:
            by_head = qkv.view(len(x), -1, self.layer.head_dim)
            self.backend.norm(by_head[:, -self.layer.kv_heads :], *self.value_norm)
        if self.windowed:
            batch.move_window_pages(self.layer.cache)
        out = self.backend.attention(qkv, self.layer, batch.windowed() if self.windowed else batch.causal())
        if self.gate:
            out = self.backend.gate(out, self.gate(x), silu=False)
        return self.output(out)


class AttentionWeights(PartWeights[Mixer]):
    """Those under `module`, for this rank's heads."""

    def __init__(self, reader: WeightReader, module: str, spec: AttentionSpec) -> None:
        self._spec = spec
        self.window = spec.window or 0
        reader.ropes.add(spec.rope)
        rank_info = RankInfo() if spec.qk_norm == "all" else reader.rank_info  # that norm needs every head
        heads = rank_info.part(spec.heads, "attention heads")
        kv_heads = _kv_heads_of(rank_info, spec.kv_heads)
        self._heads = len(heads)
        self._kv_heads = len(kv_heads)

        query_width = spec.heads * spec.head_dim
        key_width = spec.kv_heads * spec.head_dim
        q_proj_width = 2 * query_width if spec.gated else query_width
        query = reader.matrix(f"{module}.q_proj", q_proj_width, reader.hidden, spec.qkv_bias)
        key = reader.matrix(f"{module}.k_proj", key_width, reader.hidden, spec.qkv_bias)
        value = key
        if not spec.values_from_keys:
            value = reader.matrix(f"{module}.v_proj", key_width, reader.hidden, spec.qkv_bias)
        output = reader.matrix(f"{module}.o_proj", reader.hidden, query_width, spec.output_bias)
        query = rows_of_heads(query, heads, spec.heads)
        key = rows_of_heads(key, kv_heads, spec.kv_heads)
        value = rows_of_heads(value, kv_heads, spec.kv_heads)
        self._gate = None
        if spec.gated:  # each head's rows are its query's, and then its gate's
            rows = np.arange(query.stored.outputs).reshape(len(heads), 2, -1)
            self._gate = Projection((query.selected(rows[:, 1].ravel()),))
            query = query.selected(rows[:, 0].ravel())
        if spec.rope_across_head:
            query = _reorder_heads(query, _rotary_first(spec))
            key = _reorder_heads(key, _rotary_first(spec))
        self._qkv = projections(query, key, value)
        self._output = OutputProjection(output, rank_info)

        self._norms: tuple[NormWeights, ...] = ()
        if spec.qk_norm:
            by_head = spec.qk_norm == "head"
            query_norm = reader.norm(f"{module}.q_norm", spec.head_dim if by_head else query_width)
            key_norm = reader.norm(f"{module}.k_norm", spec.head_dim if by_head else key_width)
            self._norms = query_norm, key_norm
        self._sinks = None
        if spec.sinks:
            self._sinks = reader.inventory.take(f"{module}.sinks", (spec.heads,)).rows(heads.start, len(heads))

        self.nbytes = sum(part.nbytes for part in (*self._qkv, self._output, self._gate) if part)
        qkv_copies = 1 if len(self._qkv) == 1 else 2
        self.scratch = qkv_copies * (query_width + 2 * key_width) + q_proj_width

    def kv_bytes(self, cache: CacheFormat) -> int:
        return 0 if self.window else cache.attention_bytes(self._kv_heads, self._spec.head_dim)

    def window_caches(self, cache: CacheFormat) -> list[WindowCache]:
        shape = self._kv_heads, self._spec.head_dim
        return [WindowCache(cache.attention_bytes(*shape), shape)] if self.window else []

    def load(self, context: LoadContext) -> Mixer:
        spec = self._spec
        backend = context.backend
        layer = AttentionLayer(
            heads=self._heads,
            kv_heads=self._kv_heads,
            head_dim=spec.head_dim,
            scale=spec.scale,
            cache=context.kv_cache(self._heads, self._kv_heads, spec.head_dim, windowed=bool(spec.window)),
            rope=context.rope_table(spec.rope),
            window=spec.window or NO_WINDOW,
            sinks=context.vector(self._sinks) if self._sinks else None,
        )
        norms = tuple(norm.load(context) for norm in self._norms)
        if spec.rope_across_head:
            norms = tuple(Norm(norm.weight[_rotary_first(spec)], norm.epsilon) for norm in norms)
        value_norm = None
        if spec.value_norm:
            value_norm = Norm(torch.ones_like(norms[0].weight), norms[0].epsilon)
        if spec.qk_norm == "head":  # the attention kernel applies these
            query_norm, key_norm = norms
            layer = layer._replace(query_norm=query_norm.weight, key_norm=key_norm.weight, epsilon=query_norm.epsilon)
        return Attention(
            backend=backend,
            qkv=load_side_by_side(backend, self._qkv),
            wide_norms=norms if spec.qk_norm == "all" else (),
            value_norm=value_norm,
            layer=layer,
            windowed=bool(spec.window),
            gate=backend.linear(self._gate) if self._gate else None,
            output=self._output.load(context),
        )
