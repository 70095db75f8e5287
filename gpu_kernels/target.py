"""What kernels need to know of the device that they run on, and how programs and launches synchronize."""

import dataclasses
import functools
import hashlib
import os
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Target(NamedTuple):
    """The properties of a device that choose a kernel's code and its tiles."""

    native: bool  # False in Triton's interpreter, which has no inline assembly
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most shared memory that one program may use
    chained: bool  # it has programmatic dependent launch (PDL): see `await_inputs`
    fp8: bool = True  # its tensor cores multiply FP8
    wgmma: bool = False  # Hopper's matmul, for which Triton lets each thread decode the weights that it multiplies


def _is_wgmma_disabled() -> bool:
    """Triton's compiler reads this switch in C++, with these spellings, and has no Python knob for it."""
    return os.environ.get("DISABLE_MMA_V3", "").lower() in ("1", "on", "true")


@functools.cache
def target(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(native=False, processors=12, shared_bytes=99 << 10, chained=False)
    properties: Any = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    return Target(
        native=True,
        processors=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,
        chained=capability >= (9, 0),
        fp8=capability >= (8, 9),
        wgmma=properties.major == 9 and not _is_wgmma_disabled(),
    )


class _Constants:
    """A snapshot of a dataclass's fields and properties."""

    def __init__(self, source: Any) -> None:
        for name in dir(source):
            if name.startswith("_"):
                continue
            value = getattr(source, name)
            if not callable(value):
                setattr(self, name, constants(value))

    def __repr__(self) -> str:
        return "_" + hashlib.sha256(repr(vars(self)).encode()).hexdigest()[:16]


@functools.lru_cache(None, typed=True)
def constants(value: Any) -> Any:
    """A dataclass as a constexpr argument. Triton caches kernels under its repr, so that must cover its properties."""
    return _Constants(value) if dataclasses.is_dataclass(value) else value


@functools.cache
def counters(device: torch.device) -> torch.Tensor:
    """Zeroed int32 for `arrives_last`. Launches that share them must run one after another."""
    return torch.zeros(1 << 16, dtype=torch.int32, device=device)


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """PDL: let the next kernel start, and wait for the last one to end. Before this, a kernel may only read weights."""
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def chain(device: torch.device) -> dict[str, bool]:
    """The keywords that launch a kernel which calls `await_inputs`."""
    chained = target(device).chained
    return {"CHAINED": chained, "launch_pdl": chained}


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in one of `programs` programs, which may then read what all of them stored, with the modifier ".cg"."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, mask=is_last)
    return is_last
