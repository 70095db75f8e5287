"""Small steps on each token's values, as hybrid_moe/backends/ops/elementwise.py defines them.

PyTorch has them all, but its kernels break the chain of programmatic dependent launch (PDL), so that the matmuls after
them cannot read their weights early. Arguments may be views of which only the last axis is contiguous.
"""

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain

_COLUMNS = tl.constexpr(1024)  # in a program


@triton.jit
def _copy_parts(
    source: tl.tensor, target: tl.tensor, SOURCE_TOKEN: tl.constexpr, SOURCE_PART: tl.constexpr,
    TARGET_TOKEN: tl.constexpr, TARGET_PART: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    columns = tl.program_id(2) * _COLUMNS + tl.arange(0, _COLUMNS)
    values = tl.load(source + token * SOURCE_TOKEN + part * SOURCE_PART + columns, mask=columns < WIDTH).to(tl.float32)
    if SILU:
        values /= 1 + tl.exp(-values)
    tl.store(target + token * TARGET_TOKEN + part * TARGET_PART + columns, values, mask=columns < WIDTH)


def copy(source: Tensor, target: Tensor, silu: bool = False) -> None:
    """Between floats [tokens, parts, width], perhaps through SiLU."""
    tokens, parts, width = target.shape
    grid = tokens, parts, triton.cdiv(width, _COLUMNS.value)
    _copy_parts[grid](source, target, *source.stride()[:2], *target.stride()[:2], width, silu, **chain(target.device))


@triton.jit(do_not_specialize=["index"])
def _scale_rows(x: tl.tensor, factors: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr, CHAINED: tl.constexpr) -> None:
    await_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    factor = tl.load(factors if index is None else factors + tl.load(index + row))
    cells = x + row * WIDTH + columns
    tl.store(cells, tl.load(cells, mask=columns < WIDTH).to(tl.float32) * factor, mask=columns < WIDTH)


def scale_rows(x: Tensor, factors: Tensor, index: Tensor | None) -> None:
    rows, width = x.shape
    _scale_rows[rows, triton.cdiv(width, _COLUMNS.value)](x, factors, index, width, **chain(x.device))


@triton.jit
def _layer_norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, epsilon: tl.tensor, TOKEN_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    scale = tl.load(weight + columns, mask=inside)
    shift = tl.load(bias + columns, mask=inside)
    await_inputs(CHAINED)
    cells = x + tl.program_id(0).to(tl.int64) * TOKEN_STRIDE + columns
    values = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    tl.store(cells, centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + epsilon) * scale + shift, mask=inside)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
    _layer_norm[(len(x),)](x, weight, bias, epsilon, x.stride(0), len(weight), num_warps=1, **chain(x.device))
