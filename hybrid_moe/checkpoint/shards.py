"""The headers of safetensors files, and reads of parts of their tensors.

Files are read, not mapped: mapped pages would count against RAM beside the packed copy.
"""

import functools
import json
import math
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from hybrid_moe.errors import CheckpointError, one_line, quoted, size

MAX_JSON_BYTES = 100 << 20  # safetensors' own limit for a header
DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "I32": "int32", "I64": "int64", "I8": "int8"}
DTYPES |= {"U8": "uint8", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_LFS = b"version https://git-lfs"
_AGAIN = "Download it again."


class Store(Protocol):
    def read(self, offset: int, out: np.ndarray) -> None: ...


@dataclass(frozen=True)
class File:
    path: Path

    @functools.cached_property
    def _descriptor(self) -> int:
        """Opened once: each system call hands over the GIL, for which all loading threads compete."""
        weakref.finalize(self, os.close, descriptor := os.open(self.path, os.O_RDONLY))
        return descriptor

    def read(self, offset: int, out: np.ndarray) -> None:
        try:
            while len(out):
                count = os.preadv(self._descriptor, [out.data], offset)
                if not count:
                    raise CheckpointError(f"{self.path} is cut off. {_AGAIN}")
                out, offset = out[count:], offset + count
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from None


@dataclass(frozen=True)
class Entry:
    """A stored tensor, or a contiguous part of one."""

    store: Store
    offset: int
    dtype: str  # a torch name, or the header's own for a type that is never read
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * getattr(torch, self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:1]) * self.row_bytes

    def rows(self, first: int, count: int) -> "Entry":
        count = min(count, self.shape[0] - first)
        return replace(self, offset=self.offset + first * self.row_bytes, shape=(count, *self.shape[1:]))

    def item(self, index: int) -> "Entry":
        return replace(self.rows(index, 1), shape=self.shape[1:])

    def read(self) -> np.ndarray:
        """uint8 [rows, row_bytes]"""
        data = np.empty(self.nbytes, np.uint8)
        self.store.read(self.offset, data)
        return data.reshape(math.prod(self.shape[:1]), self.row_bytes)

    def start(self, nbytes: int) -> bytes:
        self.store.read(self.offset, data := np.empty(min(nbytes, self.nbytes), np.uint8))
        return data.tobytes()

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.read()).view(getattr(torch, self.dtype)).view(self.shape)

    def resident(self) -> "Entry":
        """To read in parts. One that is derived would be computed again for each."""
        store = self.store.whole.store if isinstance(self.store, _Alternate) else self.store
        return in_memory(self.tensor()) if isinstance(store, _Derived) else self


@dataclass(frozen=True)
class _Derived:
    make: Callable[[], np.ndarray]

    def read(self, offset: int, out: np.ndarray) -> None:
        out[:] = np.ascontiguousarray(self.make()).reshape(-1).view(np.uint8)[offset : offset + len(out)]


def derived(make: Callable[[], np.ndarray], dtype: str, shape: tuple[int, ...]) -> Entry:
    """A tensor whose bytes are computed when they are read."""
    return Entry(_Derived(make), 0, dtype, shape)


def transposed(entry: Entry) -> Entry:
    width = getattr(torch, entry.dtype).itemsize
    return derived(lambda: entry.read().view(f"u{width}").T, entry.dtype, entry.shape[::-1])


@dataclass(frozen=True)
class _Alternate:
    whole: Entry
    side: int

    def read(self, offset: int, out: np.ndarray) -> None:
        first, skip = divmod(offset, width := self.whole.row_bytes)
        count = -(-(skip + len(out)) // width)
        rows = self.whole.rows(2 * first, 2 * count).read()[self.side :: 2]
        if len(out) == count * width:
            out.reshape(count, width)[:] = rows
        else:
            out[:] = rows.ravel()[skip:][: len(out)]


def alternate(entry: Entry, side: int) -> Entry:
    """The even or the odd rows. A read of some of them touches only their neighbours."""
    return Entry(_Alternate(entry, side), 0, entry.dtype, (entry.shape[0] // 2, *entry.shape[1:]))


@dataclass(frozen=True)
class _Memory:
    tensor: torch.Tensor  # uint8

    def read(self, offset: int, out: np.ndarray) -> None:
        out[:] = self.tensor[offset : offset + len(out)].cpu().numpy()


def in_memory(tensor: torch.Tensor) -> Entry:
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    return Entry(_Memory(data), 0, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def read_start(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(count)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Download it into that folder.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(_LFS):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")
    return data


def _json_object(data: bytes, origin: str) -> dict[str, Any]:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin} is not valid JSON: {one_line(error)}. {_AGAIN}") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{origin} does not hold a JSON object. {_AGAIN}")
    return found


def read_json(path: Path) -> dict[str, Any]:
    if len(data := read_start(path, MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is over {size(MAX_JSON_BYTES)}, the limit for such a file. {_AGAIN}")
    return _json_object(data, str(path))


def entries(path: Path, header: dict[str, Any], file_bytes: int, start: int | None = None) -> dict[str, Entry]:
    """The tensors of a parsed header. Their data begins at `start`; by default it ends with the file."""
    found, file = {}, File(path)
    header = {name: fields for name, fields in header.items() if name != "__metadata__"}
    for name, fields in header.items():
        try:
            (first, end), shape, dtype = fields["data_offsets"], tuple(fields["shape"]), str(fields["dtype"])
            sound = all(type(number) is int and number >= 0 for number in (first, end, *shape))
            if sound and dtype in DTYPES:
                sound = end - first == math.prod(shape) * getattr(torch, DTYPES[dtype]).itemsize
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            raise CheckpointError(f"The header of {path} is damaged at {quoted(name)}. {_AGAIN}")
        found[name] = first, DTYPES.get(dtype) or quoted(dtype), shape
    data_bytes = max((fields["data_offsets"][1] for fields in header.values()), default=0)
    start = max(8, file_bytes - data_bytes) if start is None else start
    if start + data_bytes > file_bytes:
        raise CheckpointError(f"{path} is cut off: it has {file_bytes:,} of {start + data_bytes:,} bytes. {_AGAIN}")
    return {name: Entry(file, start + first, dtype, shape) for name, (first, dtype, shape) in found.items()}


def read_header(path: Path) -> dict[str, Entry]:
    length, file_bytes = int.from_bytes(read_start(path, len(_LFS))[:8], "little"), path.stat().st_size
    if not 2 <= length <= min(MAX_JSON_BYTES, file_bytes - 8):
        raise CheckpointError(f"{path} is cut off, or is not a safetensors file. {_AGAIN}")
    return entries(
        path, _json_object(read_start(path, 8 + length)[8:], f"The header of {path}"), file_bytes, 8 + length
    )
