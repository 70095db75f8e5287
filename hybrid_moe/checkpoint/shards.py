"""Tensors that are described now and read later, and the headers of the safetensors files that hold them.

Files are read, not mapped: mapped pages would count against RAM beside the packed copy.
"""

import contextlib
import ctypes
import functools
import json
import math
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from cpu_kernels.calls import Calls
from hybrid_moe.errors import CheckpointError, one_line, quoted, size

MAX_JSON_BYTES = 100 << 20  # safetensors' own limit for a header
DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "I32": "int32",
    "I64": "int64",
    "I8": "int8",
    "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
}
DOWNLOAD_AGAIN = "Download it again."

_LFS_POINTER = b"version https://git-lfs"
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header
_MAX_DIMENSIONS = 16
_PREAD = ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value or 0


class Store(Protocol):
    """Where the bytes of a tensor are."""

    def read(self, offset: int, out: np.ndarray) -> None:
        """Fill `out`, a flat uint8 array, with the bytes from `offset` on."""


@dataclass(frozen=True)
class File:
    """A store on disk. It need not exist until the first read."""

    path: Path

    @functools.cached_property
    def _descriptor(self) -> int:
        """Opened once: each system call hands over the GIL, for which all loading threads compete."""
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def prefetch(self, offset: int, nbytes: int) -> None:
        """Have the system start to read these bytes, and no others."""
        with contextlib.suppress(OSError):  # the read that follows reports it
            os.posix_fadvise(self._descriptor, offset, nbytes, os.POSIX_FADV_WILLNEED)

    def read(self, offset: int, out: np.ndarray) -> None:
        try:
            while len(out):
                count = os.preadv(self._descriptor, [out.data], offset)
                if not count:
                    raise CheckpointError(f"{self.path} is cut off. {DOWNLOAD_AGAIN}")
                out = out[count:]
                offset += count
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from None

    def read_later(self, offset: int, out: np.ndarray, calls: Calls) -> None:
        """If the calls fail, `read` says why."""
        try:
            calls.add(_PREAD, self._descriptor, calls.address(out), len(out), offset, expected=len(out))
        except OSError:
            self.read(offset, out)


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
    def row_count(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return self.row_count * self.row_bytes

    def rows(self, first: int, count: int) -> "Entry":
        count = min(count, self.shape[0] - first)
        return Entry(self.store, self.offset + first * self.row_bytes, self.dtype, (count, *self.shape[1:]))

    def item(self, index: int) -> "Entry":
        """As `tensor[index]`."""
        return Entry(self.store, self.offset + index * self.row_bytes, self.dtype, self.shape[1:])

    def read(self, calls: Calls | None = None) -> np.ndarray:
        """uint8 [rows, row_bytes]. With `calls`, it may be filled only once they are made."""
        rows = np.empty((self.row_count, self.row_bytes), np.uint8)
        data = rows.reshape(-1)
        if calls and isinstance(self.store, File):
            self.store.read_later(self.offset, data, calls)
        else:
            self.store.read(self.offset, data)
        return rows

    def start(self, nbytes: int) -> bytes:
        """At most its first `nbytes`."""
        data = np.empty(min(nbytes, self.nbytes), np.uint8)
        self.store.read(self.offset, data)
        return data.tobytes()

    def tensor(self) -> torch.Tensor:
        if not self.nbytes:  # torch cannot view rows of no bytes as another type
            return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="cpu")
        return torch.from_numpy(self.read()).view(getattr(torch, self.dtype)).view(self.shape)

    def resident(self) -> "Entry":
        """To read in parts. One that is derived would be computed again for each."""
        store = self.store.whole.store if isinstance(self.store, _AlternateRows) else self.store
        return in_memory(self.tensor()) if isinstance(store, _Derived) else self


@dataclass(frozen=True)
class _Derived:
    make: Callable[[], np.ndarray]

    def read(self, offset: int, out: np.ndarray) -> None:
        data = np.ascontiguousarray(self.make()).reshape(-1).view(np.uint8)
        out[:] = data[offset : offset + len(out)]


def derived(make: Callable[[], np.ndarray], dtype: str, shape: tuple[int, ...]) -> Entry:
    """A tensor whose bytes are computed when they are read."""
    return Entry(_Derived(make), 0, dtype, shape)


def transposed(entry: Entry) -> Entry:
    item_bytes = getattr(torch, entry.dtype).itemsize
    return derived(lambda: entry.read().view(f"u{item_bytes}").T, entry.dtype, entry.shape[::-1])


@dataclass(frozen=True)
class _AlternateRows:
    whole: Entry
    side: int

    def read(self, offset: int, out: np.ndarray) -> None:
        row_bytes = self.whole.row_bytes
        first_row, skipped_bytes = divmod(offset, row_bytes)
        row_count = math.ceil((skipped_bytes + len(out)) / row_bytes)
        rows = self.whole.rows(2 * first_row, 2 * row_count).read()[self.side :: 2]
        if len(out) == row_count * row_bytes:
            out.reshape(row_count, row_bytes)[:] = rows  # one copy fewer
        else:
            out[:] = rows.ravel()[skipped_bytes : skipped_bytes + len(out)]


def alternate(entry: Entry, side: int) -> Entry:
    """The even (0) or the odd (1) rows. A read of some of them touches only their neighbours."""
    return Entry(_AlternateRows(entry, side), 0, entry.dtype, (entry.shape[0] // 2, *entry.shape[1:]))


@dataclass(frozen=True)
class _Memory:
    tensor: torch.Tensor  # uint8

    def read(self, offset: int, out: np.ndarray) -> None:
        out[:] = self.tensor[offset : offset + len(out)].cpu().numpy()


def in_memory(tensor: torch.Tensor) -> Entry:
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    return Entry(_Memory(data), 0, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def check_finite(tensor: torch.Tensor, name: str) -> None:
    if tensor.numel() and not all(bound.isfinite() for bound in tensor.aminmax()):
        raise CheckpointError(f"The values of {name} are not all finite. Download the checkpoint again.")


@dataclass(frozen=True)
class _Finite:
    whole: Entry
    name: str

    def read(self, offset: int, out: np.ndarray) -> None:
        check_finite(self.whole.tensor(), self.name)
        self.whole.store.read(self.whole.offset + offset, out)


def finite(entry: Entry, name: str) -> Entry:
    """A small tensor of floats, which is refused when it is read if it holds NaN or infinity."""
    return replace(entry, store=_Finite(entry, name), offset=0)


def read_start(path: Path, count: int) -> bytes:
    """At most the first `count` bytes of a file."""
    try:
        with path.open("rb") as file:
            data = file.read(count)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Download it into that folder.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")
    return data


def _json_object(data: bytes, origin: str) -> dict[str, Any]:
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin} is not valid JSON: {one_line(error)}. {DOWNLOAD_AGAIN}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{origin} does not hold a JSON object. {DOWNLOAD_AGAIN}")
    return parsed


def read_json(path: Path) -> dict[str, Any]:
    data = read_start(path, MAX_JSON_BYTES + 1)
    if len(data) > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is over {size(MAX_JSON_BYTES)}, the limit for such a file. {DOWNLOAD_AGAIN}")
    return _json_object(data, str(path))


class FileView(NamedTuple):
    """A file whose header can be read now, though it may not be on disk yet."""

    path: Path  # where it is, or will be once it is downloaded
    nbytes: int
    read: Callable[[int, int], bytes]  # the bytes from a start up to an end


def view_file(path: Path) -> FileView:
    read_start(path, len(_LFS_POINTER))  # for its messages

    def read(start: int, end: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    return FileView(path, path.stat().st_size, read)


class _HeaderItem(NamedTuple):
    start: int  # from the end of the header
    end: int
    dtype: str
    shape: tuple[int, ...]


def _header_item(fields: Any) -> _HeaderItem | None:
    """None if the fields are missing, of the wrong types, or at odds with each other."""
    try:
        start, end = fields["data_offsets"]
        shape = tuple(fields["shape"])
        stored_type = str(fields["dtype"])
    except (KeyError, TypeError, ValueError):
        return None
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in (start, end, *shape)):
        return None
    if end < start or len(shape) > _MAX_DIMENSIONS:
        return None
    if stored_type not in DTYPES:
        return _HeaderItem(start, end, quoted(stored_type), shape)
    dtype = DTYPES[stored_type]
    if end - start != math.prod(shape) * getattr(torch, dtype).itemsize:
        return None
    return _HeaderItem(start, end, dtype, shape)


def parse_header(view: FileView) -> dict[str, Entry]:
    """The tensors of a safetensors file. Each lies inside the file, and none overlaps another."""
    path = view.path
    header_bytes = int.from_bytes(view.read(0, _LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + header_bytes
    if not 2 <= header_bytes <= MAX_JSON_BYTES or data_start > view.nbytes:
        raise CheckpointError(f"{path} is cut off, or is not a safetensors file. {DOWNLOAD_AGAIN}")
    header = _json_object(view.read(_LENGTH_BYTES, data_start), f"The header of {path}")
    header.pop("__metadata__", None)

    items = {}
    for name, fields in header.items():
        item = _header_item(fields)
        if item is None or not name.isprintable():
            raise CheckpointError(f"The header of {path} is damaged at {quoted(name)}. {DOWNLOAD_AGAIN}")
        items[name] = item

    data_bytes = 0
    for name in sorted(items, key=items.__getitem__):
        if items[name].start < data_bytes:
            raise CheckpointError(f"In {path}, {quoted(name)} overlaps another tensor. {DOWNLOAD_AGAIN}")
        data_bytes = items[name].end
    whole_bytes = data_start + data_bytes
    if whole_bytes > view.nbytes:
        raise CheckpointError(f"{path} is cut off: it has {view.nbytes:,} of {whole_bytes:,} bytes. {DOWNLOAD_AGAIN}")

    file = File(path)
    return {name: Entry(file, data_start + item.start, item.dtype, item.shape) for name, item in items.items()}


def read_header(path: Path) -> dict[str, Entry]:
    return parse_header(view_file(path))
