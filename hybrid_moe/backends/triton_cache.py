"""Makes Triton's cache of compiled kernels only a cache.

Triton trusts whatever it finds there, so a file that a power cut left empty fails every later start, as does a folder
that is read-only or full.
"""

import functools
import hashlib
import json
import logging
import tempfile
import threading
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager, triton_key

log = logging.getLogger(__name__)

_CHECKSUM_SUFFIX = ".sha256"


def _is_intact(path: str) -> bool:
    try:
        checksum = Path(path + _CHECKSUM_SUFFIX).read_bytes()
        return hashlib.sha256(Path(path).read_bytes()).hexdigest().encode() == checksum
    except OSError:
        return False


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Triton loads kernels from files, so they need some folder. This one lasts as long as the process."""
    log.warning(
        "Cannot write to %s, so the next start compiles again. Set TRITON_CACHE_DIR to a writable folder",
        triton.knobs.cache.dir,
    )
    return tempfile.TemporaryDirectory(prefix="hybrid-moe-triton-")


class CheckedCache(FileCacheManager):
    """Triton's own folder and layout, with a checksum beside each file. What fails the check is compiled again."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._edited_by_hand = override  # TRITON_KERNEL_OVERRIDE
        try:
            super().__init__(key, override, dump)
        except OSError:
            self._move_to_temporary_folder()

    def _move_to_temporary_folder(self) -> None:
        self.cache_dir = str(Path(_temporary_folder().name, self.key))

    def has_file(self, filename: str) -> bool:
        if self._edited_by_hand:
            return super().has_file(filename)
        return _is_intact(self._make_path(filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        """A kernel's files: all of them or none."""
        listing = self.get_file(f"__grp__{filename}")
        if listing is None:
            return None
        paths = json.loads(Path(listing).read_bytes())["child_paths"]
        return paths if all(map(_is_intact, paths.values())) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        try:
            return self._put_with_checksum(content, filename)
        except OSError:
            self._move_to_temporary_folder()
            return self._put_with_checksum(content, filename)

    def _put_with_checksum(self, content: bytes, filename: str) -> str:
        path = super().put(content, filename)
        super().put(hashlib.sha256(content).hexdigest(), filename + _CHECKSUM_SUFFIX)
        return path


def install() -> None:
    """Use the checked cache, unless the application has chosen a cache of its own."""
    if triton.knobs.cache.manager_class is None:
        triton.knobs.cache.manager_class = CheckedCache


def compute_key_meanwhile() -> None:
    """The first launch needs a hash of Triton's own files, which takes most of a second."""
    threading.Thread(target=triton_key, name="hybrid-moe-triton-key", daemon=True).start()
