"""A 16-bit matrix in its stored order times one row.

Unlike cuBLAS, it reads its weights before its input exists: during attention, or while the GPU waits for the CPU.
"""

import triton
import triton.language as tl
from torch import Tensor

from gpu_kernels.target import await_inputs, chain, target

_TILE = 1024  # weights in one load of a program, which is 16 bytes a thread
_DEPTH = 16  # loads that a thread has in flight


@triton.jit
def _plain_matvec(
    weights: tl.tensor, bias: tl.tensor, x: tl.tensor, out: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    HEAD_OUTPUTS: tl.constexpr, HEAD_STRIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    lanes = tl.arange(0, BLOCK)[None, :]
    read_rows = tl.minimum(rows, OUTPUTS - 1)[:, None]
    weights += read_rows.to(tl.int64) * INPUTS + lanes
    x += read_rows // HEAD_OUTPUTS * HEAD_STRIDE + lanes
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in tl.static_range(0, INPUTS, BLOCK * DEPTH):
        loaded = ()  # all loads go out before the first is used
        for first in tl.static_range(start, min(start + BLOCK * DEPTH, INPUTS), BLOCK):
            loaded += (tl.load(weights + first, mask=first + lanes < INPUTS, other=0.0),)  # type: ignore[assignment]
        if start == 0:
            await_inputs(CHAINED)
        for index in tl.static_range(len(loaded)):
            first_input = start + index * BLOCK
            values = tl.load(x + first_input, mask=first_input + lanes < INPUTS, other=0.0)
            sums += loaded[index].to(tl.float32) * values.to(tl.float32)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + rows, mask=rows < OUTPUTS).to(tl.float32)
    tl.store(out + rows, result, mask=rows < OUTPUTS)


def _rows_a_program(outputs: int, inputs: int, processors: int) -> int:
    """One for each warp, unless short rows would leave loads half empty, or few long ones most of the GPU idle."""
    if inputs <= 512:
        return 16
    return 1 if inputs > 4096 and outputs < 4 * processors else 4


def launch(weights: Tensor, bias: Tensor | None, x: Tensor, out: Tensor) -> Tensor:
    """out = x @ weights.T + bias. With a view x [heads, inputs], each head has an equal run of the weights' rows."""
    outputs, inputs = weights.shape
    rows = _rows_a_program(outputs, inputs, target(x.device).processors)
    sizes = outputs, inputs, outputs // len(x), x.stride(0) if len(x) > 1 else 0, rows, _TILE // rows, _DEPTH
    _plain_matvec[(triton.cdiv(outputs, rows),)](weights, bias, x, out, *sizes, num_warps=4, **chain(x.device))
    return out
