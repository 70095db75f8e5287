"""What the loader needs of a checkpoint, whatever its container."""

import abc
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_moe.checkpoint.files import Files
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.lora import Adapters
from hybrid_moe.checkpoint.shards import Entry


class EmbeddedText(NamedTuple):
    """What a transformers checkpoint has in its tokenizer's files and in generation_config.json."""

    tokenizer: Any
    generation_config: dict[str, Any]


class VisionFile(NamedTuple):
    """A vision tower that is stored apart from its model, as a transformers checkpoint would have it."""

    config: dict[str, Any]  # config.json of the whole model
    tensors: dict[str, Entry]
    processor: dict[str, Any]  # the image processor's settings


class Source(abc.ABC):
    """A checkpoint that has been found. Only `download` fetches weights, so every other check can come first."""

    def __init__(self, files: Files) -> None:
        self.files = files

    @property
    def path(self) -> Path:
        """The folder in which its files are, or will be."""
        return self.files.path

    @property
    @abc.abstractmethod
    def weight_files(self) -> list[str]: ...

    @property
    def has_weights(self) -> bool:
        """False for a config alone."""
        return True

    def weights_are_on_disk(self) -> bool:
        return all((self.path / name).exists() for name in self.weight_files)

    def is_complete(self) -> bool:
        """Whether the Hub can have nothing more that a run would use."""
        return self.weights_are_on_disk()

    @abc.abstractmethod
    def config(self) -> dict[str, Any]:
        """The contents of config.json, or their equivalent, with the values checked."""

    @abc.abstractmethod
    def inventory(self, adapters: Adapters | None = None) -> Inventory:
        """Its tensors, from the headers."""

    def estimated_inventory(self) -> Inventory:
        """Its tensors as far as they can be known without weights."""
        return self.inventory()

    def embedded_text(self) -> EmbeddedText | None:
        """The tokenizer, if it is inside the weights' own file."""
        return None

    def vision_file(self) -> VisionFile | None:
        """The vision tower, if it is not among the inventory's tensors."""
        return None

    def download(self) -> None:
        self.files.download(self.weight_files)
