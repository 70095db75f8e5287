"""Reads and packs weights on several threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from tqdm import tqdm

_TEMPORARY_BYTES = 1 << 30

Loader = tuple[int, Callable[[], None]]  # the bytes that a call loads, which it may hold twice for a while


def load_all(loaders: Sequence[Loader], threads: int) -> None:
    typical = sorted(nbytes for nbytes, _ in loaders)[len(loaders) // 2]
    workers = ThreadPoolExecutor(max(1, min(threads, _TEMPORARY_BYTES // typical)), "hybrid-moe-load")
    total = sum(nbytes for nbytes, _ in loaders)
    try:
        with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, leave=False, delay=1, disable=None) as bar:
            sizes = {workers.submit(load): nbytes for nbytes, load in loaders}
            for future in as_completed(sizes):
                future.result()
                bar.update(sizes[future])
    finally:
        workers.shutdown(cancel_futures=True)
