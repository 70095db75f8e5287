"""GPU kernels of hybrid-moe, in Triton: tensors in, tensors out. Nothing here is public API.

No kernel reads anything on the host, so a CUDA graph can hold them all. Triton's interpreter runs them on the CPU, in
float16 and float32.
"""

__all__: list[str] = []
