"""Records CUDA graphs."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def capturing(memory_pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """The garbage collector waits meanwhile: to free a dropped model's graphs during a capture aborts the process."""
    torch.cuda.current_blas_handle()  # each thread makes its own at first use, which fails during a capture
    graph = torch.cuda.CUDAGraph()
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, pool=memory_pool, capture_error_mode="thread_local"):
            yield graph
    finally:
        if was_collecting:
            gc.enable()
