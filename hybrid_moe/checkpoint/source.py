"""Finds the checkpoint that a user names: on disk, in the Hub's cache, or on the Hub."""

import contextlib
import logging
import os
import re
from pathlib import Path

from hybrid_moe.checkpoint.base import Source
from hybrid_moe.checkpoint.files import Files
from hybrid_moe.checkpoint.gguf.file_sets import choose_file, is_gguf
from hybrid_moe.checkpoint.hub import HubFiles, HubUnreachableError, cached_snapshot, earlier_snapshots
from hybrid_moe.checkpoint.shards import read_start
from hybrid_moe.checkpoint.transformers_format import (
    CONFIG,
    INDEX,
    SMALL_FILES,
    TOKENIZER_FILES,
    SafetensorsSource,
    what_to_use_instead,
)
from hybrid_moe.errors import CheckpointError, ConfigError, quoted

__all__ = ["INDEX", "SMALL_FILES", "TOKENIZER_FILES", "Source", "locate"]

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")


def _open_gguf(files: Files, name: str, mmproj: str) -> Source:
    from hybrid_moe.checkpoint.gguf.source import GgufSource  # which imports the gguf package

    return GgufSource(files, name, mmproj)


def _open(files: Files, tag: str, mmproj: str) -> Source:
    """Safetensors come first, unless a tag names a GGUF file. Repositories of GGUF files often have a config.json."""
    if tag or not any(name.endswith(".safetensors") for name in files.names()):
        names = files.nested_names()
        if tag or any(map(is_gguf, names)):
            return _open_gguf(files, choose_file(names, tag, str(files)), mmproj)
    return SafetensorsSource(files)


def _on_disk(path: Path, tag: str, mmproj: str) -> Source:
    if mmproj == "auto":  # a folder may hold the towers of other models
        mmproj = "none"
    if path.is_dir():
        return _open(Files(path), tag, mmproj)
    if path.name == CONFIG:
        return SafetensorsSource(Files(path.parent))
    if is_gguf(path.name) or read_start(path, 4) == b"GGUF":  # as Ollama's files, which have no suffix
        return _open_gguf(Files(path.parent), path.name, mmproj)
    if path.suffix in (".json", ".safetensors"):
        raise CheckpointError(f"{path} is a file. Give the folder that holds config.json and the safetensors files.")
    raise CheckpointError(f"{path} is a file. {what_to_use_instead([path.name])}")


def _with_weights(snapshot: Files | None, tag: str, mmproj: str) -> Source | None:
    """The checkpoint in a snapshot of the cache, if all its weights are there."""
    with contextlib.suppress(CheckpointError):
        source = _open(snapshot, tag, mmproj) if snapshot else None
        if source and source.weights_are_on_disk():
            return source
    return None


def _on_hub(repository: str, revision: str, tag: str, mmproj: str) -> Source:
    """A complete copy in the cache needs no network. A partial one is completed, or else used as it is."""
    cached = _with_weights(cached_snapshot(repository, revision), tag, mmproj)
    if cached and cached.is_complete():
        return cached
    stand_in = cached
    if not cached and not revision:
        earlier = (_with_weights(snapshot, tag, mmproj) for snapshot in earlier_snapshots(repository))
        stand_in = next(filter(None, earlier), None)
    try:
        # Cached weights are completed at their own commit: a newer one might replace them all.
        return _open(HubFiles(repository, cached.path.name if cached else revision, retry=not stand_in), tag, mmproj)
    except CheckpointError as error:
        if stand_in is None or not (cached or isinstance(error, HubUnreachableError)):
            raise
        log.warning("The Hub did not serve %s, so this is the cached copy of commit %s", repository, stand_in.path.name)
        return stand_in


def locate(model: str, revision: str = "", mmproj: str = "none") -> Source:
    """`model` is a folder, the config.json in one, a GGUF file or a Hub id. `:TAG` after it picks among GGUF files.

    For those, `mmproj` is the path of a vision tower, `none`, or `auto` for that of a repository on the Hub.
    """
    name = os.path.expanduser(model)
    tag = ""
    if ":" in name and not os.path.exists(name):
        name, _, tag = name.rpartition(":")
    if os.path.exists(name):
        if revision:
            raise ConfigError(f"revision applies to a model on the Hub, and {name} is on disk. Leave it out.")
        try:
            return _on_disk(Path(name), tag, mmproj)
        except OSError as error:
            raise CheckpointError(f"Cannot read {name}: {error.strerror}.") from None
    if not _HUB_ID.fullmatch(name) or (is_gguf(name) and not tag):
        raise CheckpointError(
            f"There is no folder or file {quoted(model)}. Give a checkpoint's folder, a GGUF file, or a Hub id: "
            "owner/name, or owner/name:Q4_K_M for GGUF."
        )
    return _on_hub(name, revision, tag, mmproj)
