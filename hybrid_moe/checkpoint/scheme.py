"""What a reader of one quantization method does: from a module's tensors to the canonical Matrix."""

from collections.abc import Sequence
from typing import Protocol

from hybrid_moe.checkpoint.matrix import Matrix
from hybrid_moe.checkpoint.shards import Entry
from hybrid_moe.errors import CheckpointError

FLOATS = "bfloat16", "float16", "float32"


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


def refusal(what: str) -> CheckpointError:
    return CheckpointError(
        f"This checkpoint uses {what}. hybrid-moe runs floats, and symmetric int4 and int8 from compressed-tensors or "
        "GPTQ. Use one of those: `quantize` can shrink floats at load."
    )
