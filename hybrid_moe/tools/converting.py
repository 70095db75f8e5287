"""Writes a checkpoint again as compressed-tensors, a shard at a time. It appears only once it is whole."""

import fnmatch
import functools
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from cpu_kernels import topology
from cpu_kernels.layout import Format, ceil_div
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.matrix import Matrix, float_matrix, load_formats
from hybrid_moe.checkpoint.model_config import text_config
from hybrid_moe.checkpoint.scheme import FLOATS
from hybrid_moe.checkpoint.shards import Entry, in_memory
from hybrid_moe.checkpoint.transformers_format import INDEX, SMALL_FILES, SafetensorsSource
from hybrid_moe.config import Config
from hybrid_moe.errors import CheckpointError, ConfigError, one_line, quoted, size
from hybrid_moe.loader.inspection import CheckpointInfo
from hybrid_moe.models.decoder_weights import DecoderWeights

log = logging.getLogger(__name__)

_SHARD_BYTES = 2 << 30
_PIECE_BYTES = 16 << 20  # of a matrix, quantized at once
_MAX_THREADS = 16


class _Output(NamedTuple):
    """Tensors that go into one shard together, and are made only when it is written."""

    nbytes: int
    make: Callable[[], dict[str, Tensor]]


def _copied(name: str, entry: Entry) -> dict[str, Tensor]:
    return {name: entry.tensor()}


def _as_floats(matrix: Matrix, dtype: torch.dtype) -> dict[str, Tensor]:
    return {f"{matrix.name}.weight": matrix.floats().to(dtype)}


def _quantized(matrix: Matrix) -> dict[str, Tensor]:
    """With the rounding that a load would do."""
    pieces = []
    for _, piece in matrix.pieces(_PIECE_BYTES):
        floats = piece.floats()
        if not floats.isfinite().all():
            raise matrix.not_finite()
        pieces.append(replace(piece, values=in_memory(floats)).read()[:2])
    codes, scales = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*pieces, strict=True))
    words_in_row = ceil_div(matrix.stored.inputs * matrix.kept.bits, 32)
    return {
        f"{matrix.name}.weight_packed": codes.view(torch.int32)[:, :words_in_row].contiguous(),
        f"{matrix.name}.weight_scale": scales.view(torch.bfloat16),
        f"{matrix.name}.weight_shape": torch.tensor([matrix.stored.outputs, matrix.stored.inputs]),
    }


def _config_group(form: Format, targets: list[str]) -> dict[str, Any]:
    weights = {
        "type": "int",
        "num_bits": form.bits,
        "symmetric": True,
        "dynamic": False,
        "strategy": "group" if form.group else "channel",
        "group_size": form.group or None,
    }
    return {"targets": targets, "format": "pack-quantized", "weights": weights, "input_activations": None}


def _divide_into_shards(outputs: list[_Output]) -> list[list[_Output]]:
    shards: list[list[_Output]] = []
    room = 0
    for output in outputs:
        if not shards or output.nbytes > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(output)
        room -= output.nbytes
    return shards


def _write_shards(outputs: list[_Output], folder: Path) -> None:
    shards = _divide_into_shards(outputs)
    weight_map: dict[str, str] = {}
    written_bytes = 0
    expected_bytes = sum(output.nbytes for output in outputs)
    threads = ThreadPoolExecutor(min(_MAX_THREADS, topology.usable_cores()))
    try:
        with tqdm(desc="Writing", total=expected_bytes, unit="B", unit_scale=True, disable=None) as bar:
            for number, shard in enumerate(shards, start=1):
                tensors: dict[str, Tensor] = {}
                for output, made in zip(shard, threads.map(lambda output: output.make(), shard), strict=True):
                    tensors |= made
                    bar.update(output.nbytes)
                path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
                save_file(tensors, path, {"format": "pt"})
                path.chmod(folder.stat().st_mode & 0o666)  # the library makes it private
                weight_map |= dict.fromkeys(tensors, path.name)
                written_bytes += sum(tensor.nbytes for tensor in tensors.values())
    finally:
        threads.shutdown(cancel_futures=True)
    index = {"metadata": {"total_size": written_bytes}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def _transformers_reads(model_type: str, module: str) -> bool:
    """Whether transformers can load an expert's matrix that is stored alone, under this name."""
    conversions = get_checkpoint_conversion_mapping(model_type) or []
    patterns = (pattern for conversion in conversions for pattern in conversion.source_patterns)
    return any(fnmatch.fnmatch(f"{module}.weight", f"*{pattern}") for pattern in patterns)


class Conversion:
    """What `quantize` will write. Making one runs every check that needs no weights."""

    def __init__(self, config: Config, model: CheckpointInfo, target: Path) -> None:
        """`target` is a folder that is absent or empty."""
        if not isinstance(model.source, SafetensorsSource):
            raise ConfigError("quantize converts safetensors. For a GGUF file, use llama.cpp's llama-quantize.")
        self._source = model.source
        self._model = model
        self._inventory: Inventory = model.inventory
        self._target = target
        if self._source.path.resolve() in target.parents:
            raise ConfigError(f"{target} is inside the checkpoint, which is never changed. Give another --output.")

        weights = model.model_weights
        routed = [expert for layer in weights.experts.values() for expert in layer]
        expert_matrices = [matrix for expert in routed for matrix in expert.matrices]
        if any(matrix.bias for matrix in expert_matrices):
            raise CheckpointError("Experts with biases are not converted. Use --quantize at each load instead.")
        self._expert_format = expert_matrices[0].kept

        embedding, self._head_name = f"{self._inventory.nest}embed_tokens", f"{self._inventory.outer}lm_head"
        if isinstance(weights, DecoderWeights):
            embedding, self._head_name = weights.family.embedding_names(self._inventory)
        self._embedding_name = f"{embedding}.weight"
        candidates = [*expert_matrices, *weights.dense, *self._head(config)]
        self._to_quantize = {matrix.name: matrix for matrix in candidates if matrix.kept != matrix.stored.format}
        self._outputs = [*self._plain_tensors(), *self._matrices()]
        self.nbytes = sum(output.nbytes for output in self._outputs)

        free = shutil.disk_usage(target.parent).free
        if self.nbytes > free:
            raise ConfigError(f"The result needs {size(self.nbytes)}, and {target.parent} has {size(free)}. Free some.")
        if not _transformers_reads(text_config(model.raw).model_type, expert_matrices[0].name):
            log.warning("transformers reads this family's experts only as one tensor, so it will not load the result")

    def _head(self, config: Config) -> list[Matrix]:
        """The output layer as a load would quantize it. A tied one is a copy of the embeddings."""
        head = self._inventory.matrices.get(self._head_name)
        embedding = self._inventory.tensors.get(self._embedding_name)
        if head is None and embedding and not self._inventory.has_under(self._head_name):
            head = replace(float_matrix(embedding), name=self._head_name)
        _, _, head_format = load_formats(config)
        if head is None or head_format is None:
            return []
        if head_format.group and head.stored.inputs % head_format.group:  # the file format has no partial groups
            head_format = replace(head_format, group=self._expert_format.group)
        return [head.quantized(head_format)]

    def _plain_tensors(self) -> Iterator[_Output]:
        """Norms, embeddings and all else that is copied as it is."""
        inventory = self._inventory
        for name in sorted(inventory.tensors.keys() - inventory.in_matrices):
            entry = inventory.tensors[name]
            if name in inventory.unclaimed and (self._model.is_extra(name) or name.endswith(".inv_freq")):
                continue
            if entry.dtype not in (*FLOATS, "int32", "int64") and name not in inventory.in_row_tables:
                raise CheckpointError(
                    f"{quoted(name)} has type {entry.dtype}, which is not converted. Use 16-bit weights."
                )
            yield _Output(entry.nbytes, functools.partial(_copied, name, entry))
        tied = text_config(self._model.raw).tie_word_embeddings
        if tied and self._head_name in self._to_quantize and not inventory.has(self._embedding_name):
            entry = inventory.tensors[f"{self._head_name}.weight"]  # it served as both
            yield _Output(entry.nbytes, functools.partial(_copied, self._embedding_name, entry))

    def _matrices(self) -> Iterator[_Output]:
        has_fp8 = any(entry.dtype.startswith("float8") for entry in self._inventory.tensors.values())
        for name, matrix in self._inventory.matrices.items():
            if matrix.kept.integer or matrix.kept.bits == 4:
                raise CheckpointError(
                    "This checkpoint already holds integers or FP4. Use it as it is, or its 16-bit version."
                )
            if name not in self._to_quantize:
                dtype = getattr(torch, self._model.model_weights.stored if has_fp8 else matrix.values.dtype)
                nbytes = matrix.stored.outputs * matrix.stored.inputs * dtype.itemsize
                yield _Output(nbytes, functools.partial(_as_floats, matrix, dtype))
        for name, matrix in self._to_quantize.items():
            if matrix.kept.group and matrix.stored.inputs % matrix.kept.group:
                raise ConfigError(
                    f"quantize_group_size: {matrix.kept.group} does not divide the {matrix.stored.inputs} inputs "
                    f"of {name}. Use one that does, or channel."
                )
            yield _Output(matrix.layout.nbytes, functools.partial(_quantized, matrix))

    def _quantization_config(self) -> dict[str, Any]:
        targets = {self._expert_format: ["Linear"]}
        for name, matrix in self._to_quantize.items():
            if matrix.kept != self._expert_format:
                targets.setdefault(matrix.kept, []).append(name)
        modules = {self._head_name, "lm_head", *self._inventory.matrices}
        for name, entry in self._inventory.tensors.items():
            if name.endswith(".weight") and len(entry.shape) == 2 and not self._model.is_extra(name):
                modules.add(name.removesuffix(".weight"))
        if self._head_name in self._to_quantize:
            modules.discard("lm_head")
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": _config_group(*group) for i, group in enumerate(targets.items())},
            "ignore": sorted(modules - self._to_quantize.keys()),
        }

    def _config_json(self) -> dict[str, Any]:
        changes: dict[str, Any] = {"tie_word_embeddings": False} if self._head_name in self._to_quantize else {}
        document: dict[str, Any] = self._model.raw | changes | {"quantization_config": self._quantization_config()}
        if isinstance(document.get("text_config"), dict):
            document["text_config"] = document["text_config"] | changes
            document["text_config"].pop("quantization_config", None)
        return document

    def download(self) -> None:
        self._source.download()

    def write(self) -> None:
        """After any exception, KeyboardInterrupt included, nothing is left."""
        partial = self._target.with_name(f"{self._target.name}.partial")
        if partial.exists():
            raise ConfigError(f"{partial} is left from another run. If none is running, delete it.")
        partial.mkdir()
        try:
            _write_shards(self._outputs, partial)
            for file in self._source.path.iterdir():
                if file.name in SMALL_FILES - {"config.json", INDEX} or file.name.startswith("LICENSE"):
                    shutil.copyfile(file, partial / file.name)
            (partial / "config.json").write_text(json.dumps(self._config_json(), indent=2) + "\n")
            partial.rename(self._target)
        except SafetensorError as error:
            raise ConfigError(f"Cannot write to {partial}: {one_line(error)}. Check the disk.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
