"""What multiplies by weights: dense layers, the router, and the experts on both devices."""

import abc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cpu_kernels.pool import Pool
from hybrid_moe.checkpoint.matrix import Matrix, Projection
from hybrid_moe.moe.split import Split

Linear = Callable[[Tensor], Tensor]
# From x [tokens, hidden] to int32 ids and float32 weights [tokens, top_k].
Router = Callable[[Tensor], tuple[Tensor, Tensor]]


class Backend(abc.ABC):
    """Tensors are contiguous and on `device`, and activations are of type `dtype`."""

    needs_no_host = False  # whether a CUDA graph can hold a decode step

    def __init__(self, pool: Pool, device: torch.device, dtype: torch.dtype) -> None:
        self.pool, self.device, self.dtype = pool, device, dtype

    @abc.abstractmethod
    def linear(self, projection: Projection, precise: bool = False) -> Linear:
        """Load a dense layer. A precise one returns float32."""

    @abc.abstractmethod
    def router(self, matrix: Matrix, top_k: int, renormalize: bool) -> Router: ...

    def prepare(self, layers: Sequence[Split], top_k: int, capacity: int) -> None:  # noqa: B027 - optional
        """Get ready to run these loaded layers on up to `capacity` tokens."""

    @abc.abstractmethod
    def run(self, layer: Split, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts. An id of -1 adds nothing."""

    def wait(self) -> None:
        """Finish all that was started. No result may reach the user before this returns."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        self.pool.sync()
