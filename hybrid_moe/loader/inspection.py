"""The first step of a load: all that can be known of a model before any weight is fetched."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cpu_kernels.layout import Format
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.lora import Adapters
from hybrid_moe.checkpoint.matrix import load_formats
from hybrid_moe.checkpoint.model_config import dense_refusal, has_experts, text_config, with_rope_scaling
from hybrid_moe.checkpoint.source import Source, locate
from hybrid_moe.checkpoint.synthetic import EstimatedInventory, SyntheticInventory
from hybrid_moe.config import Config
from hybrid_moe.errors import CheckpointError, ConfigError, one_line
from hybrid_moe.loader.profile_file import check_origin
from hybrid_moe.models.decoder_weights import DecoderWeights
from hybrid_moe.models.families import FAMILIES
from hybrid_moe.models.family import Family
from hybrid_moe.models.reader import WeightFormats
from hybrid_moe.models.spec import UnsupportedError
from hybrid_moe.models.vision import Encoder, encoder_of, find_encoder
from hybrid_moe.models.weights import ModelWeights
from hybrid_moe.placement.profile import Profile
from hybrid_moe.placement.ranks import RankInfo
from hybrid_moe.text.tokenizer import Text, read_text

if TYPE_CHECKING:
    from hybrid_moe.models.hf.weights import HfWeights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint whose config and shard headers agree."""

    source: Source | None  # None for random weights
    raw: dict[str, Any]  # config.json
    inventory: Inventory
    model_weights: "DecoderWeights | HfWeights"

    @property
    def estimated(self) -> bool:
        """Whether its sizes come from config.json alone."""
        return isinstance(self.inventory, EstimatedInventory)

    def is_extra(self, name: str) -> bool:
        """Whether a tensor is of an extra prediction layer, which is not run."""
        return self.inventory.is_extra(name, self.model_weights.spec.depth)

    def download(self, profile_path: str, profile: Profile | None) -> None:
        """Fetch the weights if they are not here. Only then can a profile be checked against the routers."""
        if self.source:
            self.source.download()
        if profile:
            check_origin(profile_path, profile, self.model_weights)

    def picture_encoder(self, ranks: int) -> Encoder | None:
        """Only our own decoder reads pictures, on one rank."""
        if self.source is None or ranks > 1 or not isinstance(self.model_weights, DecoderWeights):
            return None
        vision_file = self.source.vision_file()
        if vision_file:
            return encoder_of(vision_file)
        return find_encoder(self.raw, self.inventory, self.source.path)

    @functools.cached_property
    def text(self) -> Text | None:
        if self.source is None:
            return None
        embedded = self.source.embedded_text()
        if embedded:
            return Text(embedded.tokenizer, self.raw, embedded.generation_config)
        return read_text(self.source.path, self.raw)


def _read_family(raw: dict[str, Any]) -> Family | None:
    """None for an MoE model that our decoder does not run."""
    kind = raw.get("model_type")
    if not isinstance(kind, str):
        raise CheckpointError("config.json has no model_type. Use a checkpoint in the format of transformers.")
    if kind not in FAMILIES and not has_experts(raw):
        raise dense_refusal(kind)
    try:
        config = text_config(raw)
        return FAMILIES[config.model_type](config) if config.model_type in FAMILIES else None
    except (CheckpointError, UnsupportedError):
        raise
    except Exception as error:  # transformers validates with exception types of several libraries
        raise CheckpointError(f"config.json is damaged: {one_line(error)}. Use the checkpoint's own.") from None


def _describe_decoder(
    family: Family, new_inventory: Callable[[int], Inventory], config: Config, rank_info: RankInfo | None, mtp: bool
) -> tuple[Inventory, DecoderWeights]:
    """With `mtp`, with the checkpoint's MTP head if it has one. A head that nobody asked for never fails a load."""
    inventory = new_inventory(family.spec.experts)
    try:
        return inventory, DecoderWeights(family, inventory, WeightFormats(*load_formats(config)), rank_info, mtp)
    except (CheckpointError, UnsupportedError) as error:
        if not mtp or config.speculation == "mtp":
            raise
        without_head = _describe_decoder(family, new_inventory, config, rank_info, mtp=False)
        log.warning("The checkpoint's MTP head is left out, so drafts come from the context alone: %s", error)
        return without_head


def _describe_weights(
    raw: dict[str, Any],
    new_inventory: Callable[[int], Inventory],
    config: Config,
    rank_info: RankInfo | None,
    mtp: bool,
) -> tuple[Inventory, "DecoderWeights | HfWeights"]:
    """For our decoder if it can run the model, and otherwise for transformers. `new_inventory` takes the experts."""
    try:
        family = _read_family(raw)
        if family:
            return _describe_decoder(family, new_inventory, config, rank_info, mtp)
    except UnsupportedError as error:
        log.warning("Our own decoder does not have %s, so this model takes the slower path", error)

    # These import the model code of transformers, which takes seconds.
    from hybrid_moe.models.hf.skeleton import build_skeleton
    from hybrid_moe.models.hf.weights import HfWeights

    skeleton = build_skeleton(raw)
    inventory = new_inventory(next(iter(skeleton.blocks.values())).experts)
    return inventory, HfWeights(skeleton, inventory, config)


def _warn_if_quantize_is_ignored(weights: ModelWeights, asked: Format | None) -> None:
    others = {layout.up_format for layout in weights.layouts} - {asked}
    if asked and others:
        log.warning(
            "quantize applies to floats of 8 bits or more: experts that are stored as %s stay as they are", others.pop()
        )


def _locate(config: Config) -> Source:
    """Only one rank reads pictures, so several fetch no vision tower."""
    names_mmproj = config.mmproj not in ("auto", "none")
    if names_mmproj and config.ranks > 1:
        raise ConfigError("Pictures are read on one rank. Leave out mmproj, or tensor_parallel and expert_parallel.")
    source = locate(config.model, config.revision, config.mmproj if config.ranks == 1 else "none")
    if names_mmproj and source.vision_file() is None:
        raise ConfigError("mmproj goes with a GGUF file, and safetensors hold their own vision tower. Leave it out.")
    return source


def inspect_checkpoint(
    config: Config, converting: bool = False, rank_info: RankInfo | None = None, estimate: bool = False
) -> CheckpointInfo:
    """Read the config and the shard headers, and check each against the other.

    With `estimate`, a config.json with no weights will do, but the result cannot be loaded.
    """
    if not config.model:
        raise ConfigError("No model was given. Give a checkpoint's folder or Hub id, or set `model` in the config.")
    source = _locate(config)
    raw = with_rope_scaling(source.config(), config.rope_scaling)
    estimated = estimate and not source.has_weights
    adapters: list[Adapters] = []

    def new_inventory(experts: int) -> Inventory:
        adapters[:] = [Adapters({} if converting or estimated else config.lora, experts)]
        return source.estimated_inventory() if estimated else source.inventory(adapters[0] if config.lora else None)

    mtp = config.speculation in ("auto", "mtp") and config.ranks == 1 and not (converting or estimated)
    inventory, weights = _describe_weights(raw, new_inventory, config, rank_info, mtp)
    if mtp and config.speculation == "mtp" and not weights.has_mtp_head:
        raise ConfigError("speculation: mtp finds no MTP head that it can run in this checkpoint. Use auto or lookup.")
    adapters[0].close()
    if not converting:
        _warn_if_quantize_is_ignored(weights, load_formats(config)[0])
    return CheckpointInfo(source, raw, inventory, weights)


def inspect_synthetic(config: Config, raw: dict[str, Any]) -> CheckpointInfo:
    """A model with random weights, from the contents of a config.json of one of our decoder's families."""
    family = _read_family(raw)
    assert family is not None
    inventory = SyntheticInventory(raw.get("quantization_config"))
    return CheckpointInfo(None, raw, inventory, DecoderWeights(family, inventory, WeightFormats(*load_formats(config))))
