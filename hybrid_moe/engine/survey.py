"""All that is known of a model before any weight is fetched."""

import functools
from dataclasses import dataclass
from typing import Any

from hybrid_moe.checkpoint.compressed_tensors import Schemes
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.shards import read_json
from hybrid_moe.checkpoint.source import Folder, locate
from hybrid_moe.checkpoint.synthetic import SyntheticInventory
from hybrid_moe.config import Config
from hybrid_moe.engine.text import Text, read_text
from hybrid_moe.errors import ConfigError
from hybrid_moe.models.architecture import Architecture, read_architecture
from hybrid_moe.models.blueprint import Blueprint, read_blueprint


@dataclass(frozen=True)
class Survey:
    source: Folder | None  # None for random weights
    raw: dict[str, Any]  # config.json
    architecture: Architecture
    blueprint: Blueprint

    @functools.cached_property
    def text(self) -> Text | None:
        return read_text(self.source.path, self.raw) if self.source else None


def survey(config: Config) -> Survey:
    if not config.model:
        raise ConfigError("No model was given. Give a checkpoint's folder or Hub id, or set `model` in the config.")
    source = locate(config.model)
    raw = read_json(source.path / "config.json")
    architecture, schemes = read_architecture(raw), Schemes(raw.get("quantization_config"))
    found = Inventory(source.tensors(), schemes)
    return Survey(source, raw, architecture, read_blueprint(found, architecture.spec, config))


def survey_synthetic(config: Config, raw: dict[str, Any]) -> Survey:
    """A model with random weights, from the contents of a config.json."""
    architecture, found = read_architecture(raw), SyntheticInventory(Schemes(raw.get("quantization_config")))
    return Survey(None, raw, architecture, read_blueprint(found, architecture.spec, config))
