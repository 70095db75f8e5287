"""CPU kernels of hybrid-moe, compiled by Numba: arrays in, arrays out. Nothing here is public API."""

__all__: list[str] = []
