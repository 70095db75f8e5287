"""Files that commands write. None replaces another unasked, and none is ever seen half written."""

import os
from collections.abc import Iterable
from pathlib import Path

from hybrid_moe.errors import ConfigError


def writable(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK)


def output_and_picture(name: str, force: bool, inputs: Iterable[str | None]) -> tuple[Path, Path]:
    """Not even `force` replaces one of the `inputs`."""
    data = Path(os.path.expanduser(name))
    if data.is_dir() or data.suffix.lower() == ".png" or not writable(data.parent):
        raise ConfigError(f"Cannot write {name}. Give --output a file in a writable folder, and not a .png.")
    paths, read = (data, data.with_suffix(".png")), [Path(os.path.expanduser(path)) for path in inputs if path]
    for path in filter(Path.exists, paths):
        if any(other.exists() and path.samefile(other) for other in read):
            raise ConfigError(f"{path} is one of the inputs. Give another --output.")
        if not force:
            raise ConfigError(f"{path} exists. Give another --output, or --force to replace it.")
    return paths


def write(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)
