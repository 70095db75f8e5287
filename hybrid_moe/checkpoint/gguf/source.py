"""A checkpoint that is one GGUF file, or a split set of them."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hybrid_moe.checkpoint.base import EmbeddedText, Source, VisionFile
from hybrid_moe.checkpoint.files import Files
from hybrid_moe.checkpoint.gguf.config import read_config
from hybrid_moe.checkpoint.gguf.file_sets import choose_mmproj, parts_of
from hybrid_moe.checkpoint.gguf.header import Header, read_header
from hybrid_moe.checkpoint.gguf.inventory import GgufInventory
from hybrid_moe.checkpoint.gguf.mmproj import read_mmproj, takes_mmproj
from hybrid_moe.checkpoint.gguf.names import published_tensors
from hybrid_moe.checkpoint.gguf.tokenizer import read_text
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.lora import Adapters
from hybrid_moe.checkpoint.model_config import check_values
from hybrid_moe.checkpoint.shards import view_file
from hybrid_moe.errors import CheckpointError, quoted

log = logging.getLogger(__name__)

_HEADER_THREADS = 8


class GgufSource(Source):
    """`name` is that of any file of the set. `mmproj` is a path, `none`, or `auto` for the one among `files`."""

    def __init__(self, files: Files, name: str, mmproj: str = "none") -> None:
        super().__init__(files)
        self._mmproj = mmproj
        self._parts = parts_of(name)

    @property
    def weight_files(self) -> list[str]:
        return self._parts

    def _read_part(self, index: int) -> Header:
        name = self._parts[index]
        header = read_header(self.files.view(name))
        number = header.metadata.get("split.no", 0)
        count = header.metadata.get("split.count") or 1
        if (number, count) != (index, len(self._parts)):
            raise CheckpointError(
                f"{name} is of a set of {quoted(count)} files, and its name does not match its place there. Keep the "
                "names that the files were published with, which end like -00001-of-00003.gguf."
            )
        return header

    @functools.cached_property
    def _header(self) -> Header:
        """The first file's metadata, and the tensors of all."""
        with ThreadPoolExecutor(_HEADER_THREADS) as threads:
            parts = list(threads.map(self._read_part, range(len(self._parts))))
        metadata = parts[0].metadata
        tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
        stored_count = sum(len(part.tensors) for part in parts)
        if len(tensors) != stored_count or metadata.get("split.tensors.count", stored_count) != stored_count:
            raise CheckpointError(f"The parts of {self._parts[0]} do not belong together. Download them all again.")
        return Header(metadata, tensors)

    def config(self) -> dict[str, Any]:
        config = read_config(self._header)
        check_values(config, "The GGUF file")
        return config

    def inventory(self, adapters: Adapters | None = None) -> Inventory:
        return GgufInventory(published_tensors(self._header, self.config()), adapters)

    def embedded_text(self) -> EmbeddedText | None:
        return read_text(self._header.metadata)

    @property
    def _seeks_mmproj(self) -> bool:
        return self._mmproj == "auto" and takes_mmproj(self._header)

    @functools.cached_property
    def _found_mmproj(self) -> str | None:
        return choose_mmproj(self.files.nested_names()) if self._seeks_mmproj else None

    @functools.cached_property
    def _vision_file(self) -> VisionFile | None:
        """One that nobody asked for never fails a load."""
        if self._mmproj not in ("auto", "none"):
            return read_mmproj(read_header(view_file(Path(self._mmproj).expanduser())), self._header, self.config())
        if self._found_mmproj is None:
            if takes_mmproj(self._header):
                log.info("This model reads pictures only with its vision tower: set mmproj to that file")
            return None
        try:
            return read_mmproj(read_header(self.files.view(self._found_mmproj)), self._header, self.config())
        except CheckpointError as error:
            log.warning("%s is left out, so the model reads no pictures: %s", self._found_mmproj, error)
            return None

    def vision_file(self) -> VisionFile | None:
        return self._vision_file

    def is_complete(self) -> bool:
        return self.weights_are_on_disk() and not (self._seeks_mmproj and self._found_mmproj is None)

    def download(self) -> None:
        mmproj = [self._found_mmproj] if self._found_mmproj and self._vision_file else []
        self.files.download([*self._parts, *mmproj])
