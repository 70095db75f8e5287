"""What kernels need to know of the device that they run on, and how programs and launches meet."""

import dataclasses
import functools
import hashlib
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Target(NamedTuple):
    native: bool  # False in Triton's interpreter, which has no inline assembly
    processors: int
    shared_bytes: int
    chained: bool  # a kernel may start before the one ahead of it ends; see `await_inputs`
    fp8: bool = True  # its tensor cores multiply FP8


@functools.cache
def target(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(False, 12, 99 << 10, False)
    properties: Any = torch.cuda.get_device_properties(device)
    version = properties.major, properties.minor
    sizes = properties.multi_processor_count, properties.shared_memory_per_block_optin
    return Target(True, *sizes, chained=version >= (9, 0), fp8=version >= (8, 9))


class _Constants:
    def __init__(self, source: Any) -> None:
        values = {name: getattr(source, name) for name in dir(source) if not name.startswith("_")}
        vars(self).update({name: constants(value) for name, value in values.items() if not callable(value)})

    def __repr__(self) -> str:
        return "_" + hashlib.sha256(repr(vars(self)).encode()).hexdigest()[:16]


@functools.lru_cache(None, typed=True)
def constants(value: Any) -> Any:
    """A dataclass as a kernel's argument. Triton files kernels under its repr, so that must cover its properties."""
    return _Constants(value) if dataclasses.is_dataclass(value) else value


@functools.cache
def counters(device: torch.device) -> torch.Tensor:
    """Zeroed int32 for `arrives_last`. Launches that share them must run one after another."""
    return torch.zeros(1 << 16, dtype=torch.int32, device=device)


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Let the next kernel start, and wait for the last one to end. Before this, a kernel may only read constants."""
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def chain(device: torch.device) -> dict[str, bool]:
    """The keywords that launch a kernel which calls `await_inputs`."""
    return dict.fromkeys(("CHAINED", "launch_pdl"), target(device).chained)


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in one of `programs` programs, which may then read what all of them stored, with the modifier ".cg"."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, mask=last)
    return last
