"""The row-by-row steps of a decoder layer: the residual sum, norms and gates."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain


@triton.jit
def _add_norm(
    residual: tl.tensor, delta: tl.tensor, second: tl.tensor, weight: tl.tensor, out: tl.tensor,
    delta_scale: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    scale = tl.load(weight + columns, mask=inside)
    await_inputs(CHAINED)
    x = tl.load(residual + at, mask=inside, other=0.0)
    if delta is not None:
        x += delta_scale * tl.load(delta + at, mask=inside, other=0.0).to(tl.float32)
        if second is not None:
            x += delta_scale * tl.load(second + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual + at, x, mask=inside)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * scale, mask=inside)


def add_norm(
    residual: Tensor, deltas: Sequence[Tensor], scale: float, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> Tensor:
    """Add scale * each of up to two deltas to the float32 residual [tokens, width]. Its RMS norm times weight."""
    out, block = torch.empty_like(residual, dtype=dtype), triton.next_power_of_2(len(weight))
    arguments = residual, *(*deltas, None, None)[:2], weight, out, scale, epsilon, len(weight), block
    _add_norm[(len(residual),)](*arguments, num_warps=8, **chain(out.device))
    return out


@triton.jit
def _norm(
    x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, ROW: tl.constexpr, PART: tl.constexpr, WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    at, scale = (
        x + tl.program_id(0).to(tl.int64) * ROW + tl.program_id(1) * PART + columns,
        tl.load(weight + columns, mask=columns < WIDTH),
    )
    await_inputs(CHAINED)
    values = tl.load(at, mask=columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * scale, mask=columns < WIDTH)


def norm(x: Tensor, weight: Tensor, epsilon: float) -> None:
    """The RMS norm of each part of x [tokens, parts, width], in place. Only the last axis must be contiguous."""
    _norm[x.shape[:2]](
        x, weight, epsilon, *x.stride()[:2], len(weight), num_warps=1 if len(weight) <= 512 else 4, **chain(x.device)
    )


@triton.jit
def _gate(
    x: tl.tensor, gates: tl.tensor, out: tl.tensor, ROW: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    gate = tl.load(gates + row * ROW + columns, mask=columns < WIDTH).to(tl.float32)
    values = tl.load(x + row * WIDTH + columns, mask=columns < WIDTH).to(tl.float32) / (1 + tl.exp(-gate))
    tl.store(out + row * WIDTH + columns, values * gate if SILU else values, mask=columns < WIDTH)


def gate(x: Tensor, gates: Tensor, out: Tensor, silu: bool) -> Tensor:
    """out = contiguous x [tokens, width] times the sigmoid, or the SiLU, of gates of that shape. It may be x."""
    _gate[len(x), triton.cdiv(x.shape[1], 1024)](x, gates, out, gates.stride(0), x.shape[1], silu, **chain(x.device))
    return out
