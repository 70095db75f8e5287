"""The MoE layer alone, for use inside any PyTorch model."""

import math
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from cpu_kernels.layout import ExpertLayout
from cpu_kernels.matmul import MAX_INPUTS
from cpu_kernels.pool import Pool
from hybrid_moe.checkpoint.loading import load_all
from hybrid_moe.checkpoint.matrix import Expert, float_matrix, load_format
from hybrid_moe.checkpoint.scheme import FLOATS
from hybrid_moe.checkpoint.shards import Entry, in_memory
from hybrid_moe.config import MAX_EXPERTS, MAX_TOP_K, canonical_keys, read_config, switch, whole_number
from hybrid_moe.errors import ConfigError
from hybrid_moe.logs import show_logs
from hybrid_moe.moe.hardware import Hardware, choose_hardware
from hybrid_moe.moe.start import start_backend
from hybrid_moe.placement.budget import Layer, Needs
from hybrid_moe.placement.streaming import ring_shape

_SETTINGS = "num_gpu_experts device cpu_threads cpu_isa numa_nodes quantize quantize_group_size moe_backend"
_CHUNK = 1024

# Layers share their workers, since only one pool should spin at a time, and so they take turns.
_pools: weakref.WeakValueDictionary[Hardware, Pool] = weakref.WeakValueDictionary()
_turn = threading.Lock()


def _entry(name: str, tensor: Any, **shape: int) -> Entry:
    """A size of -1 takes any."""
    fits = (
        isinstance(tensor, Tensor)
        and tensor.ndim == len(shape)
        and str(tensor.dtype)[6:] in FLOATS
        and not tensor.is_meta
    )
    if not fits or any(
        want not in (-1, found) or not 0 < found <= MAX_INPUTS
        for want, found in zip(shape.values(), tensor.shape, strict=True)
    ):
        wanted = ", ".join(key if size < 0 else f"{key}={size}" for key, size in shape.items())
        found = (
            f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            if isinstance(tensor, Tensor)
            else type(tensor).__name__
        )
        raise ConfigError(
            f"{name} must be a 16-bit or 32-bit float tensor [{wanted}] of sizes 1 to {MAX_INPUTS}, not {found}."
        )
    return in_memory(tensor)


class MoELayer(torch.nn.Module):
    """A softmax router and SwiGLU experts, split between the GPU and the CPU. For inference only.

    router    [experts, hidden]
    gate, up  [experts, inner, hidden]
    down      [experts, hidden, inner]

    The weights are copied and packed. They are not parameters, so `to` and `state_dict` leave them alone.
    `renormalize` makes a token's `top_k` weights sum to one. `settings` are the YAML keys that concern experts.
    """

    def __init__(
        self,
        router: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        *,
        top_k: int,
        renormalize: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__()
        show_logs()
        config = read_config(placement="static", **canonical_keys(settings, _SETTINGS.split(), " for MoELayer"))
        scores = _entry("router", router, experts=-1, hidden=-1)
        count, self._hidden = whole_number(1, MAX_EXPERTS)("experts", scores.shape[0]), scores.shape[1]
        gates = _entry("gate", gate, experts=count, inner=-1, hidden=self._hidden)
        ups = _entry("up", up, experts=count, inner=gates.shape[1], hidden=self._hidden)
        downs = _entry("down", down, experts=count, hidden=self._hidden, inner=gates.shape[1])
        if gates.dtype != ups.dtype:
            raise ConfigError(f"gate is {gates.dtype} and up is {ups.dtype}. Give both the same type.")
        top_k, form = (
            whole_number(1, min(count, MAX_TOP_K))("top_k", top_k),
            load_format(config.quantize, config.quantize_group_size),
        )
        experts = [
            Expert(*(float_matrix(stack.item(e)) for stack in (gates, ups, downs))).quantized(form)
            for e in range(count)
        ]

        hardware = choose_hardware(config)
        on_gpu = hardware.plan(config, _needs(experts[0].layout, count, top_k)).on_gpu[0]
        with _turn, torch.inference_mode(False):
            pool = _pools[hardware] = _pools.get(hardware) or hardware.start_pool()
            self._backend = start_backend(hardware, pool, gates.dtype)
            self._experts = self._backend.fixed(experts, on_gpu)
            load_all(self._experts.loaders(experts), hardware.threads)
            self._route = self._backend.router(float_matrix(scores), top_k, switch("renormalize", renormalize))
            self._backend.prepare([self._experts], top_k, _CHUNK)

    def forward(self, x: Tensor) -> Tensor:
        """From [..., hidden] to the same shape, type and device."""
        if not isinstance(x, Tensor) or x.shape[-1:] != (self._hidden,) or not x.is_floating_point():
            found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ConfigError(f"The input must be a float tensor [..., {self._hidden}], not {found}.")
        backend = self._backend
        rows = x.detach().reshape(-1, self._hidden).to(backend.device, backend.dtype).contiguous()
        with _turn, torch.autocast(backend.device.type, enabled=False):
            try:
                backend.pool.wake()
                parts = [
                    backend.run(self._experts, part, *self._route(part)) for part in rows.split(_CHUNK) if len(part)
                ]
            finally:
                backend.wait()
        return (parts[0] if len(parts) == 1 else torch.cat(parts or [rows])).to(x).view(x.shape)


def _needs(layout: ExpertLayout, count: int, top_k: int) -> Needs:
    scratch = 2 * top_k * (layout.hidden + layout.inner) + 8 * layout.hidden
    ring = math.prod(ring_shape(layout.nbytes, count)) * layout.nbytes
    return Needs({0: Layer(count, layout.nbytes)}, 1, 0, 0, 0, scratch, ring, context_limit=_CHUNK)
