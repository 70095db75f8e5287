"""Starts the backend that was chosen."""

from cpu_kernels.pool import Pool
from hybrid_moe.moe.backend import Backend
from hybrid_moe.moe.cpu_backend import CpuBackend
from hybrid_moe.moe.hardware import Hardware
from hybrid_moe.moe.torch_backend import TorchBackend


def start_backend(hardware: Hardware, pool: Pool, stored: str) -> Backend:
    """For a checkpoint whose floats are of type `stored`."""
    arguments = pool, hardware.device, hardware.activations(stored)
    if hardware.backend == "triton":
        from hybrid_moe.moe.triton_backend import TritonBackend  # a CPU install has no Triton

        return TritonBackend(*arguments, hardware.library)
    return CpuBackend(*arguments) if hardware.backend == "cpu" else TorchBackend(*arguments)
