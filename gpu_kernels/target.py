"""What kernels need to know of the device that they run on, and how the programs of one launch meet."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Target(NamedTuple):
    native: bool  # False in Triton's interpreter, which has no inline assembly
    processors: int
    shared_bytes: int


@functools.cache
def target(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(False, 4, 99 << 10)
    properties: Any = torch.cuda.get_device_properties(device)
    return Target(True, properties.multi_processor_count, properties.shared_memory_per_block_optin)


@functools.cache
def counters(device: torch.device) -> torch.Tensor:
    """Zeroed int32 for `arrives_last`. Launches that share them must run one after another."""
    return torch.zeros(1 << 16, dtype=torch.int32, device=device)


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in one of `programs` programs, which may then read what all of them stored, with the modifier ".cg"."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, mask=last)
    return last
