"""Checks the tensors that users give to the public layers."""

from typing import Any

import torch
from torch import Tensor

from cpu_kernels.matmul import MAX_INPUTS
from hybrid_moe.checkpoint.scheme import FLOATS
from hybrid_moe.checkpoint.shards import Entry, in_memory
from hybrid_moe.config import choice
from hybrid_moe.errors import ConfigError

_CODES = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def _refusal(name: str, wanted: str, given: Any) -> ConfigError:
    found = f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
    return ConfigError(f"{name} must be {wanted}, not {found}{' on meta' * getattr(given, 'is_meta', False)}.")


def weight(name: str, tensor: Any, **shape: int) -> Entry:
    """A size of -1 takes any."""
    fits = isinstance(tensor, Tensor) and tensor.ndim == len(shape) and str(tensor.dtype)[6:] in FLOATS
    sizes = zip(shape.values(), tensor.shape, strict=True) if fits else ()
    if (
        not fits
        or tensor.is_meta
        or any(want not in (-1, found) or not 0 < found <= MAX_INPUTS for want, found in sizes)
    ):
        wanted = ", ".join(key if size < 0 else f"{key}={size}" for key, size in shape.items())
        raise _refusal(name, f"a 16-bit or 32-bit float tensor [{wanted}] of sizes 1 to {MAX_INPUTS}", tensor)
    return in_memory(tensor)


def rows(x: Any, scale: Any, hidden: int) -> Tensor:
    """Floats [tokens, hidden]. 8-bit values take a scale for the tensor, for each token, or for groups of each."""
    coded = isinstance(x, Tensor) and x.dtype in _CODES
    if not isinstance(x, Tensor) or x.shape[-1:] != (hidden,) or not (coded or x.is_floating_point()):
        raise _refusal("The input", f"a float tensor [..., {hidden}]", x)
    if coded != (scale is not None):
        raise ConfigError(f"x_scale goes with int8 or FP8 input, and that with x_scale. The input is {x.dtype}.")
    flat = x.detach().reshape(-1, hidden)
    if not coded or not len(flat):
        return flat
    scale = torch.tensor(scale) if isinstance(scale, float) else scale
    if isinstance(scale, Tensor) and scale.is_floating_point():
        if scale.numel() == 1 or scale.shape == x.shape[:-1]:
            return flat.float() * scale.detach().reshape(-1, 1).to(x.device)
        if scale.shape[:-1] == x.shape[:-1] and scale.shape[-1] and hidden % scale.shape[-1] == 0:
            groups = flat.float().unflatten(1, (scale.shape[-1], -1))
            return (groups * scale.detach().reshape(len(flat), -1, 1).to(x.device)).flatten(1)
    raise _refusal("x_scale", f"floats: one, one a token, or [..., groups] for groups that divide {hidden}", scale)


def _integers(name: str, wanted: str, given: Any, low: int, high: int) -> Tensor:
    if not isinstance(given, Tensor) or given.dtype not in _INTEGERS:
        raise _refusal(name, f"an integer tensor {wanted}", given)
    least, most = map(int, given.aminmax()) if given.numel() else (low, low)
    if least < low or most > high:
        raise ConfigError(f"{name} holds {least if least < low else most}. Use values from {low} to {high}.")
    return given.long()


def picks(ids: Any, weights: Any, expert_map: Any, x: Tensor, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
    """The layer's own ids, and weights, both [tokens, k]."""
    if expert_map is not None:
        expert_map = _integers("expert_map", "[all experts]", expert_map, -1, experts - 1)
        if expert_map.ndim != 1 or not len(expert_map):
            raise _refusal("expert_map", "an integer tensor [all experts]", expert_map)
    wanted = f"[{''.join(f'{size}, ' for size in x.shape[:-1])}k], with k from 1 to top_k={top_k}"
    own = _integers("ids", wanted, ids, -1, (experts if expert_map is None else len(expert_map)) - 1)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1] or not 0 < ids.shape[-1] <= top_k:
        raise _refusal("ids", f"an integer tensor {wanted}", ids)
    if not isinstance(weights, Tensor) or weights.shape != ids.shape or not weights.is_floating_point():
        raise _refusal("weights", f"a float tensor {list(ids.shape)}, as the ids are", weights)
    own = own if expert_map is None else expert_map.to(own.device)[own].where(own >= 0, -1)
    return own.reshape(-1, ids.shape[-1]), weights.detach().reshape(-1, ids.shape[-1])


def owners(sizes: Any, kind: Any, tokens: int, experts: int) -> Tensor:
    """Each sorted row's expert. Rows past the last group get -1."""
    kind = choice("counts", "cumulative", "pairs")("kind", kind)
    wanted = "[groups, 2] of experts and counts" if kind == "pairs" else f"[{experts}]"
    sizes = _integers("sizes", wanted, sizes, 0, max(tokens, experts)).cpu()
    if sizes.shape != ((len(sizes) if sizes.ndim else -1, 2) if kind == "pairs" else (experts,)):
        raise _refusal("sizes", f"an integer tensor {wanted}", sizes)
    counts = sizes.diff(prepend=sizes.new_zeros(1)) if kind == "cumulative" else sizes
    ids, counts = sizes.T if kind == "pairs" else (torch.arange(experts), counts)
    if (counts < 0).any() or counts.sum() > tokens or (ids >= experts).any():
        raise ConfigError(
            f"sizes, read as {kind}, must give at most {tokens} rows in all to experts 0 to {experts - 1}."
        )
    return torch.nn.functional.pad(ids.repeat_interleave(counts), (0, tokens - int(counts.sum())), value=-1)
