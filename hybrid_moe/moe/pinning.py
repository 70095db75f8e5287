"""Page-locks our own huge-page memory. Torch's pinned allocator would round its size up to a power of two."""

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np
import torch


def pin(owner: object, regions: Sequence[np.ndarray]) -> bool:
    """Keep regions page-locked while `owner` lives, as far as the system allows. True if all of them are.

    This calls the driver, since a refusal from the runtime would surface again as the error of the next kernel.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    torch.cuda.synchronize()  # also makes the context current in this thread
    for region in regions:
        address = ctypes.c_void_p(region.ctypes.data)
        if region.nbytes and driver.cuMemHostRegister_v2(address, ctypes.c_size_t(region.nbytes), 0):
            return False
        weakref.finalize(owner, _unpin, driver, region).atexit = False
    return True


def _unpin(driver: ctypes.CDLL, region: np.ndarray) -> None:
    torch.cuda.synchronize()
    driver.cuMemHostUnregister(ctypes.c_void_p(region.ctypes.data))
