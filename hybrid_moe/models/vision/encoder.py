"""What each family says of its pictures: their marker tokens, and how pixels become embeddings."""

import abc
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from hybrid_moe.backends.batch import Picture
from hybrid_moe.checkpoint.model_config import whole_config
from hybrid_moe.checkpoint.shards import Entry, read_json
from hybrid_moe.errors import CheckpointError

if TYPE_CHECKING:
    from PIL.Image import Image

_OWN_FILE = "preprocessor_config.json"
_SHARED_FILE = "processor_config.json"  # with the settings of video and audio


def read_settings(folder: Path) -> dict[str, Any]:
    """Those of a checkpoint's image processor."""
    given: dict[str, Any] = {}
    if (folder / _SHARED_FILE).exists():
        given = read_json(folder / _SHARED_FILE).get("image_processor") or {}
    if not given and (folder / _OWN_FILE).exists():
        given = read_json(folder / _OWN_FILE)
    return given


class Encoder(abc.ABC):
    """Making one reads nothing."""

    prefixes: ClassVar[tuple[str, ...]]  # of its tensors

    def __init__(self, raw: dict[str, Any], tensors: dict[str, Entry], settings: Callable[[], dict[str, Any]]) -> None:
        """`settings` gives those of the image processor."""
        self._raw = raw
        self._tensors = tensors
        self._settings = settings
        self.nbytes = sum(4 * math.prod(entry.shape) for entry in tensors.values())

    @classmethod
    def has_settings(cls, folder: Path) -> bool:
        return (folder / _OWN_FILE).exists() or (folder / _SHARED_FILE).exists()

    @property
    @abc.abstractmethod
    def token_ids(self) -> tuple[int, int, int]:
        """Before a picture, for each of its tokens, and after it."""

    @abc.abstractmethod
    def embed(self, image: "Image", key: int) -> Picture:
        """The first call loads the weights."""

    @functools.cached_property
    def _config(self) -> Any:
        return whole_config(self._raw)

    def _processor_settings(self, *keys: str) -> dict[str, Any]:
        """Those of these keys that the checkpoint gives."""
        given = self._settings()
        return {key: given[key] for key in keys if given.get(key) is not None}

    def _weights(self, prefix: str) -> dict[str, Tensor]:
        entries = self._tensors.items()
        return {name.removeprefix(prefix): entry.tensor().float() for name, entry in entries if name.startswith(prefix)}

    def _load_tower(self, prefix: str) -> Any:
        from transformers import MODEL_MAPPING

        config = self._config.vision_config
        tower, found = MODEL_MAPPING[type(config)].from_pretrained(
            None, config=config, state_dict=self._weights(prefix), dtype=torch.float32, output_loading_info=True
        )
        if found["missing_keys"]:
            raise CheckpointError(f"The checkpoint has no {prefix}{min(found['missing_keys'])}. Download it again.")
        return tower
