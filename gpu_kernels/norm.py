"""The residual sum and its RMS norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain


@triton.jit
def _add_norm(
    residual: tl.tensor, delta: tl.tensor, weight: tl.tensor, out: tl.tensor, delta_scale: tl.tensor,
    epsilon: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    scale = tl.load(weight + columns, mask=inside)
    await_inputs(CHAINED)
    x = tl.load(residual + at, mask=inside, other=0.0)
    if delta is not None:
        x += delta_scale * tl.load(delta + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual + at, x, mask=inside)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * scale, mask=inside)


def add_norm(
    residual: Tensor, delta: Tensor | None, delta_scale: float, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> Tensor:
    """Add delta_scale * delta to the float32 residual [tokens, width], and return its RMS norm times weight."""
    out, block = torch.empty_like(residual, dtype=dtype), triton.next_power_of_2(len(weight))
    _add_norm[(len(residual),)](
        residual, delta, weight, out, delta_scale, epsilon, len(weight), block, num_warps=8, **chain(out.device)
    )
    return out
