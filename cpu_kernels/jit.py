"""Compiles kernels to C functions on first use, through a disk cache that cannot go stale."""

import ctypes
import functools
import hashlib
import logging
import os
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target
from tqdm import tqdm

log = logging.getLogger(__name__)

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
_compiling = threading.Lock()

# A function that kernels call. LLVM copies it into each caller.
helper: Callable[[Callable[..., Any]], Any] = numba.njit(
    forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
)


def target_features() -> frozenset[str]:
    """The CPU features that Numba compiles for: this CPU's, unless NUMBA_CPU_FEATURES says otherwise."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))


@functools.cache
def _fingerprint() -> str:
    """Numba notices edits only to a kernel's own file, so kernels are filed under a hash of all that shapes them."""
    digest = hashlib.sha256(repr((numba.__version__, cpu_target.target_context.codegen().magic_tuple())).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybrid-moe" / _fingerprint()


@functools.cache
def _announce() -> None:
    log.info("Compiling CPU kernels; later starts reuse them")


class Kernel:
    """A C function from int64 arguments to an int64. Calls from Python release the GIL.

    `names` replace globals of `function`, and `variant` must differ whenever they do. A closure would be the usual
    way to specialise, but a closure over compiled code never hits Numba's cache.
    """

    def __init__(self, function: Callable[..., int], variant: str = "", **names: Any) -> None:
        self._function, self._names = function, names
        self._name = f"{function.__name__}_{variant}".strip("_")
        self._compiled: Any = None

    @property
    def address(self) -> int:
        return self._compile().address

    @functools.cached_property
    def _callable(self) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * self._function.__code__.co_argcount)(self.address)

    def __call__(self, *arguments: int) -> int:
        return self._callable(*arguments)

    def _compile(self) -> Any:
        if self._compiled is None:
            with _compiling:
                self._compiled = self._compiled or self._build()
        return self._compiled

    def _build(self) -> Any:
        code, name = self._function.__code__, f"{self._name}_{_fingerprint()}"
        function = types.FunctionType(code, self._function.__globals__ | self._names, name)
        function.__qualname__ = name
        cached = any(cache_folder().glob(f"*/*.{name}-*.nbi"))
        if not cached:
            _announce()
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
        try:
            with tqdm(desc=f"Compiling {self._name}", bar_format="{desc}", leave=False, disable=cached or None):
                return numba.cfunc(numba.int64(*[numba.int64] * code.co_argcount), cache=True, **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = previous
