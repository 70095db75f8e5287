"""Every setting, with its type, default and help. A field of `Config` is at once a YAML key, a flag and a keyword."""

import copy
import dataclasses
import math
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import yaml
from annotated_types import Interval

from hybrid_moe.config import mappings
from hybrid_moe.config.limits import MAX_BATCH, MAX_EXPERTS, MAX_RANKS
from hybrid_moe.config.mappings import GpuExpertSetting, canonical_keys
from hybrid_moe.config.values import Parser, byte_size, byte_size_or_zero, group_size, name_of, parser_of
from hybrid_moe.config.yaml_text import blaming_odd_spaces, parse_yaml, read_text
from hybrid_moe.errors import ConfigError, quoted

VERSION = 1

Auto = Literal["auto"]
CpuIsa = Literal["amx", "avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2", "portable"]
Quantization = Literal["none", "int8", "int4"]
CPU_ISAS = typing.get_args(CpuIsa)


def _setting(default: Any, description: str, parse: Parser | None = None) -> Any:
    """A field of `Config`. Without `parse`, a value is checked against the field's type."""
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={"help": description, "parse": parse})


@dataclass(frozen=True)
class Config:
    """The settings of one model. `read_config` checks what users give; docs/usage.md describes each."""

    model: str = _setting("", "a folder, a GGUF file or a Hub id", name_of("a folder or a Hub id"))
    revision: str = _setting("", "a branch, tag or commit of the Hub repository", name_of("a branch, tag or commit"))
    mmproj: str = _setting(
        "auto", "a GGUF model's vision tower: a file, none, or auto for the repository's", name_of("a file's path")
    )

    gpu_memory: int | str = _setting("auto", "a budget such as 12GiB, or auto for what is free", byte_size)
    num_gpu_experts: Annotated[int, Interval(ge=0, le=MAX_EXPERTS)] | Literal["auto", "all"] = _setting(
        "auto", "experts a layer on the GPU: a number, auto or all"
    )
    layers: Mapping[int, GpuExpertSetting] = _setting(
        {}, "exceptions, as YAML: '{0-3: {num_gpu_experts: all}}'", mappings.layer_settings
    )
    placement: Literal["auto", "adaptive", "static", "profile"] = _setting(
        "auto", "which experts: auto, adaptive, static or profile"
    )
    miss_share: Annotated[float, Interval(ge=0, le=1)] | Auto = _setting(
        "auto", "the fraction of a step's missed experts that the GPU fetches: 0 to 1, or auto"
    )
    profile: str = _setting("", "a file from `hybrid-moe profile`, or SGLang's expert map", name_of("a file's path"))

    device: Literal["auto", "cuda", "cpu"] = _setting("auto", "auto, cuda, or cpu to leave the GPU unused")
    cpu_threads: Annotated[int, Interval(ge=1, le=1024)] | Auto = _setting("auto", "CPU workers: a number or auto")
    cpu_isa: Auto | CpuIsa = _setting("auto", f"auto, {', '.join(CPU_ISAS)}")
    numa_nodes: Annotated[int, Interval(ge=1, le=64)] | Auto = _setting(
        "auto", "parts to split each expert in, or auto"
    )

    quantize: Quantization = _setting("none", "none, int8 or int4, for experts stored as floats")
    quantize_dense: Quantization = _setting("none", "the same for dense weights; the output layer gets int8")
    quantize_group_size: int | str = _setting(
        "auto", "a multiple of 32, channel, or auto (int4: 32, int8: 128)", group_size
    )
    moe_backend: Literal["auto", "triton", "humming", "cutlass", "torch"] = _setting(
        "auto", "auto, triton, humming, cutlass or torch (slow)"
    )
    lora: Mapping[str, str] = _setting({}, "LoRA adapters, as name=folder,name=folder", mappings.adapter_folders)

    max_context: Annotated[int, Interval(ge=1, le=1 << 24)] | Auto = _setting("auto", "tokens in one sequence, or auto")
    rope_scaling: Mapping[str, Any] = _setting(
        {}, "YaRN, to go past the trained context: a factor such as 4, or a model card's JSON", mappings.rope_scaling
    )
    kv_cache_tokens: Annotated[int, Interval(ge=1, le=1 << 26)] | Auto = _setting(
        "auto", "tokens in all sequences, or auto"
    )
    kv_cache_dtype: Literal["auto", "fp8"] = _setting("auto", "auto for 16 bits, or fp8 on a GPU")
    prompt_cache_ram: int | str = _setting(
        "auto", "RAM for prompts that leave the KV cache: a size such as 8GiB, 0, or auto", byte_size_or_zero
    )
    max_batch: Annotated[int, Interval(ge=1, le=MAX_BATCH)] = _setting(16, "sequences that decode at once; default 16")
    chunked_prefill_size: Annotated[int, Interval(ge=1, le=65536)] | Auto = _setting(
        "auto", "prompt tokens a pass, or auto"
    )
    speculation: Literal["auto", "off", "lookup", "mtp"] = _setting(
        "auto", "auto, off, lookup (drafts from the context) or mtp (from the checkpoint's MTP head)"
    )
    draft_tokens: Annotated[int, Interval(ge=1, le=15)] = _setting(15, "the most drafts that a step checks; default 15")

    tensor_parallel: Annotated[int, Interval(ge=1, le=MAX_RANKS)] = _setting(
        1, "ranks that each hold a slice of the GPU's weights"
    )
    expert_parallel: Annotated[int, Interval(ge=1, le=MAX_RANKS)] = _setting(
        1, "ranks that each hold some of the experts"
    )
    redundant_experts: Annotated[int, Interval(ge=0, le=MAX_EXPERTS)] = _setting(
        0, "copies of a layer's busiest experts, on other ranks"
    )
    cuda_graph: bool = _setting(True, "true or false: replay a decode step as one CUDA graph")

    def __post_init__(self) -> None:
        if self.tensor_parallel > 1 and self.expert_parallel > 1:
            raise ConfigError("tensor_parallel and expert_parallel do not combine. Set one of them.")
        if self.speculation == "mtp" and self.ranks > 1:
            raise ConfigError("speculation: mtp runs on one rank. Use auto or lookup.")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.expert_parallel


class Setting(NamedTuple):
    """How one setting is read, and its line in --help."""

    parse: Parser
    help: str
    holds_names: bool  # such as paths, which a report for strangers leaves out


def _describe(field: dataclasses.Field[Any]) -> Setting:
    parse = field.metadata["parse"]
    holds_names = parse not in (None, byte_size, group_size, mappings.layer_settings, mappings.rope_scaling)
    return Setting(parse or parser_of(field.type), field.metadata["help"], holds_names)


SETTINGS = {field.name: _describe(field) for field in dataclasses.fields(Config)}


def _read_file(path: Path) -> dict[str, Any]:
    text = read_text(path)
    with blaming_odd_spaces(text, str(path)):
        document = parse_yaml(text, str(path)) or {}
        if not isinstance(document, dict):
            raise ConfigError(f"{path} must hold lines of `key: value`, with a space after the colon.")
        settings = canonical_keys(document, [*SETTINGS, "version"], f" in {path}")
        version = settings.pop("version", str(VERSION))
        if version != str(VERSION):
            raise ConfigError(
                f"{path} has version {quoted(version)}, and this release reads {VERSION}. Upgrade hybrid-moe."
            )
    return {key: value for key, value in settings.items() if value != ""}


def read_config(file: str | os.PathLike[str] | None = None, /, **keywords: Any) -> Config:
    """Keywords win over the file. None means that a setting is not given."""
    if not isinstance(file, str | os.PathLike | None):
        raise ConfigError(f"config must be the path of a YAML file, not {quoted(file)}. Pass settings as keywords.")
    overrides = canonical_keys({key: value for key, value in keywords.items() if value is not None}, SETTINGS, "")
    from_file = {} if file is None else _read_file(Path(file))
    settings = from_file | overrides
    return Config(**{key: SETTINGS[key].parse(key, value) for key, value in settings.items()})


def _size_text(nbytes: int) -> str:
    """Rounded up in the seventh decimal, a tenth of a byte, so that it reads back as the same count."""
    mebibytes = math.ceil(nbytes / 2**20 * 1e7) / 1e7
    return f"{mebibytes:.7f}".rstrip("0").rstrip(".") + "MiB"


def _layer_entry(gpu_experts: GpuExpertSetting) -> dict[str, Any]:
    if isinstance(gpu_experts, tuple):
        return {"gpu_experts": list(gpu_experts)}
    return {"num_gpu_experts": gpu_experts}


def config_text(config: Config) -> str:
    """YAML that reads back as this config. Defaults are left out."""
    defaults = vars(Config())
    document: dict[str, Any] = {"version": VERSION}
    document |= {key: value for key, value in vars(config).items() if value != defaults[key]}
    if isinstance(config.gpu_memory, int):
        document["gpu_memory"] = _size_text(config.gpu_memory)
    if isinstance(config.prompt_cache_ram, int) and config.prompt_cache_ram:
        document["prompt_cache_ram"] = _size_text(config.prompt_cache_ram)
    if config.layers:
        document["layers"] = {layer: _layer_entry(gpu_experts) for layer, gpu_experts in config.layers.items()}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
