"""Reads PEFT's LoRA adapters, and hands out each matrix's low-rank updates."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid_moe.checkpoint.matrix import Matrix
from hybrid_moe.checkpoint.scheme import FLOATS
from hybrid_moe.checkpoint.shards import Entry, derived, read_header, read_json
from hybrid_moe.errors import CheckpointError, one_line, quoted

MAX_RANK = 128

_VARIANT_KEYS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
_PLAIN_VALUES = {"peft_type": "LORA", "bias": "none"}
_SPELLINGS = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
_EXPERT_MODULE = re.compile(r"(?P<experts>.*\.experts\.)(?P<index>\d+)\.(?P<part>gate|up|down)_proj")
_FUSED_TENSOR = re.compile(r"\.experts\.(base_layer\.)?lora")
_FIXED_MODULES = (
    "lm_head",
    "kv_b_proj",
    ".gate",
    ".router",
    ".router.layer",
    ".router.proj",
    "wo_a",
    "shared_expert_gate",
)


class _Pair(NamedTuple):
    a: Entry  # [rank, inputs]
    b: Entry  # [outputs, rank]


class _Update(NamedTuple):
    """One adapter's update of one matrix."""

    read_a: Callable[[], Tensor]  # [rank, inputs]
    read_b: Callable[[], Tensor]  # [outputs, rank], scaled


def _canonical(name: str) -> str:
    """PEFT uses the names that transformers has in memory, which need not be the checkpoint's."""
    name = re.sub(r"^(base_model\.|language_model\.|backbone\.|model\.)+", "", f"{name}.")
    for stored, in_memory in _SPELLINGS.items():
        name = name.replace(stored, in_memory)
    return name.removesuffix(".")


@functools.lru_cache(4)
def _cached_tensor(entry: Entry) -> Tensor:
    """For a fused B, of which each expert has a few columns."""
    return entry.tensor()


class _Adapter:
    def __init__(self, folder: Path, experts: int) -> None:
        self.folder = folder
        self._experts = experts
        self._config = read_json(folder / "adapter_config.json")
        variants = [key for key in _VARIANT_KEYS if self._config.get(key)]
        variants += [key for key, plain in _PLAIN_VALUES.items() if self._config.get(key, plain) != plain]
        if variants:
            raise CheckpointError(
                f"{folder} sets {variants[0]}. Use a plain LoRA adapter, or merge this one with PEFT."
            )

        header = read_header(folder / "adapter_model.safetensors")
        self._tensors = {_canonical(name): entry for name, entry in header.items()}
        self.unclaimed = set(self._tensors)
        ranks = {
            name: entry.shape[0] // (experts if _FUSED_TENSOR.search(name) else 1)
            for name, entry in self._tensors.items()
            if name.endswith("lora_A.weight") and entry.shape
        }
        self.rank = max(ranks.values(), default=0)
        self.expert_rank = max((rank for name, rank in ranks.items() if ".experts." in name), default=0)
        if not 0 < self.rank <= MAX_RANK:
            raise CheckpointError(f"{folder} has rank {self.rank}. Use a LoRA adapter of rank 1 to {MAX_RANK}.")

    def _scale(self, module: str, rank: int) -> float:
        try:
            patterns = (self._config.get("alpha_pattern") or {}).items()
            overrides = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", f"model.{module}"))
            alpha = float(next(overrides, self._config["lora_alpha"]))
            if not math.isfinite(alpha):
                raise ValueError("lora_alpha is not finite")
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise CheckpointError(f"{self.folder / 'adapter_config.json'} is damaged: {one_line(error)}.") from None
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _take_pair(self, prefix: str, outputs: int, inputs: int, copies: int) -> _Pair | None:
        """A fused pair holds one of its `copies` for each expert."""
        names = f"{prefix}lora_A.weight", f"{prefix}lora_B.weight"
        if not all(name in self._tensors for name in names):
            return None
        a, b = (self._tensors[name] for name in names)
        total_rank = a.row_count // copies * copies
        shapes_fit = total_rank and a.shape == (total_rank, inputs) and b.shape == (outputs, total_rank)
        if not shapes_fit or a.dtype not in FLOATS or b.dtype not in FLOATS:
            raise CheckpointError(
                f"In {self.folder}, {prefix}lora has shapes {list(a.shape)} and {list(b.shape)}, which do not fit "
                f"{inputs} inputs and {outputs} outputs. Use the model that this adapter was trained on."
            )
        self.unclaimed.difference_update(names)
        return _Pair(a, b)

    def _fused_update(self, expert: re.Match[str], outputs: int, inputs: int, interleaved: bool) -> _Update | None:
        """From an update of a tensor of all experts, whose name does not say which tensor it is."""
        is_down = expert["part"] == "down"
        targets = str(self._config.get("target_parameters"))
        is_alone = is_down or re.search(r"\bup_proj", targets)  # that of experts with no gate
        parameter = f"{expert['part']}_proj" if is_alone else "gate_up_proj"
        # With both fused tensors targeted, PEFT wraps the first one's layer in the second one's.
        both_targeted = f"{expert['experts']}base_layer.lora_A.weight" in self._tensors
        if not both_targeted and parameter not in targets:
            return None
        prefix = expert["experts"] + ("base_layer." if both_targeted and not is_down else "")
        sides = 1 if is_alone else 2
        pair = self._take_pair(prefix, sides * outputs, inputs, self._experts)
        if pair is None:
            return None

        index = int(expert["index"])
        rank = pair.a.shape[0] // self._experts
        scale = self._scale(expert["experts"] + parameter, rank)
        side = sides - 1 if expert["part"] == "up" else 0
        rows = slice(side, None, sides) if interleaved else slice(side * outputs, (side + 1) * outputs)
        columns = slice(index, None, self._experts)
        return _Update(
            pair.a.rows(index * rank, rank).tensor, lambda: _cached_tensor(pair.b)[rows, columns].float() * scale
        )

    def update(self, module: str, outputs: int, inputs: int, interleaved: bool) -> _Update | None:
        pair = self._take_pair(f"{module}.", outputs, inputs, 1)
        if pair:
            scale = self._scale(module, pair.a.shape[0])
            return _Update(pair.a.tensor, lambda: pair.b.tensor().float() * scale)
        expert = _EXPERT_MODULE.fullmatch(module)
        return self._fused_update(expert, outputs, inputs, interleaved) if expert else None


def _stacked(module: str, parts: Sequence[Tensor | None], rank: int, width: int) -> Tensor:
    """bfloat16 [adapters, rank, width], from each adapter's [its rank, width], padded with zeros."""
    stack = torch.zeros(len(parts), rank, width, dtype=torch.bfloat16)
    for target, part in zip(stack, parts, strict=True):
        if part is not None:
            target[: len(part)] = part
    if not stack.isfinite().all():
        raise CheckpointError(f"An adapter's update of {module} is not finite. Download it again.")
    return stack


class Adapters:
    """All of a model's adapters, in the order of their ids."""

    def __init__(self, paths: Mapping[str, str], experts: int) -> None:
        self._adapters = [_Adapter(Path(path).expanduser(), experts) for path in paths.values()]

    def attach(self, matrix: Matrix, interleaved: bool = False) -> Matrix:
        """The matrix with its updates. All routed experts get updates if any does, since they must be of one size."""
        module = _canonical(matrix.name)
        outputs = matrix.stored.outputs
        inputs = matrix.stored.inputs
        updates = [adapter.update(module, outputs, inputs, interleaved) for adapter in self._adapters]
        if ".experts." in module:
            rank = max((adapter.expert_rank for adapter in self._adapters), default=0)
        else:
            rank = max(adapter.rank for adapter in self._adapters) if any(updates) else 0
        if not rank:
            return matrix
        if module.endswith(_FIXED_MODULES):
            raise CheckpointError(
                f"An adapter changes {module}. Use one that changes only attention, MLPs and experts."
            )

        def all_a() -> np.ndarray:
            parts = [update.read_a() if update else None for update in updates]
            return _stacked(module, parts, rank, inputs).view(torch.int16).numpy()

        def all_b() -> np.ndarray:
            parts = [update.read_b().T if update else None for update in updates]
            return _stacked(module, parts, rank, outputs).permute(2, 0, 1).view(torch.int16).numpy()

        return replace(
            matrix,
            lora_a=derived(all_a, "bfloat16", (len(updates), rank, inputs)),
            lora_b=derived(all_b, "bfloat16", (outputs, len(updates), rank)),
        )

    def close(self) -> None:
        """Refuse updates that no matrix took."""
        for adapter in self._adapters:
            if adapter.unclaimed:
                raise CheckpointError(
                    f"{adapter.folder} has {quoted(min(adapter.unclaimed))}, which fits no attention, MLP or expert "
                    "weight of this model. Use the model that it was trained on, or merge it with PEFT."
                )
