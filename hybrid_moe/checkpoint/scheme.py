"""What a reader of one quantization method does: from a module's tensors to the canonical Matrix."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from cpu_kernels.matmul import MAX_ORDERED_INPUTS
from hybrid_moe.checkpoint.matrix import Matrix
from hybrid_moe.checkpoint.shards import Entry, derived
from hybrid_moe.errors import CheckpointError

FLOATS = "bfloat16", "float16", "float32"
POWERS = "uint8", "float8_e8m0fnu"  # of two, as scales


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def dtype(self, name: str) -> str | None: ...

    def take(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> Entry: ...

    def skip(self, *names: str) -> None:
        """Claim those that are there, whatever they hold."""


class Scheme:
    """This one is for checkpoints of floats."""

    def matrix(self, found: Tensors, module: str, outputs: int, inputs: int, biased: bool) -> Matrix | None:
        """None for a module that is left in floats. If it is `biased`, the caller takes the bias."""
        return None

    def stack(self, found: Tensors, name: str, count: int, outputs: int, inputs: int) -> list[Matrix] | None:
        """The same for one tensor of all experts' matrices."""
        return None


def refusal(what: str) -> CheckpointError:
    return CheckpointError(
        f"This checkpoint uses {what}. hybrid-moe runs floats, FP8, FP4, and int4 and int8 from compressed-tensors, "
        "GPTQ or AWQ. Use one of those: `quantize` can shrink floats at load."
    )


def unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """One code to a byte, from rows of any type that hold them with the lowest bits first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(octets), -1)


def input_order(module: str, groups: Entry, size: int) -> Entry:
    """From each input's group."""
    (inputs,) = groups.shape
    if inputs % 32 or inputs > MAX_ORDERED_INPUTS:
        raise refusal(f"activation order on {inputs} inputs, and not on a multiple of 32 up to {MAX_ORDERED_INPUTS}")

    def make() -> np.ndarray:
        found = groups.read().view(np.int32)[:, 0]
        order = np.argsort(found, kind="stable")
        if (found[order] != np.arange(inputs) // size).any():
            raise CheckpointError(f"The g_idx of {module} does not give groups of {size}. Download it again.")
        return order.astype(np.int32)

    return derived(make, "int32", (inputs,))


def block_scales(scales: Entry, outputs: int, height: int) -> Entry:
    """For each output, from scales that `height` outputs share. The last block may be partial."""
    if height == 1:
        return scales
    return derived(lambda: scales.read()[np.arange(outputs) // height], scales.dtype, (outputs, scales.shape[1]))


def scale_name(scales: Entry) -> str:
    return {"uint8": "e8m0", "float8_e8m0fnu": "e8m0", "float8_e4m3fn": "e4m3"}.get(scales.dtype, scales.dtype)
