"""Reads PEFT's LoRA adapters, and hands out each matrix's low-rank updates."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hybrid_moe.checkpoint.matrix import Matrix
from hybrid_moe.checkpoint.scheme import FLOATS
from hybrid_moe.checkpoint.shards import Entry, derived, read_header, read_json
from hybrid_moe.errors import CheckpointError, one_line, quoted

MAX_RANK = 128
_OTHER_KINDS = """
    use_dora use_qalora use_bdlora lora_bias fan_in_fan_out modules_to_save layer_replication trainable_token_indices
    alora_invocation_tokens arrow_config kasa_config
"""
_SPELLINGS = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.")


def _canonical(name: str) -> str:
    """PEFT uses the names that transformers has in memory, which need not be the checkpoint's."""
    name = re.sub(r"^(base_model\.|language_model\.|model\.)+", "", name)
    for old, new in _SPELLINGS.items():
        name = name.replace(old, new)
    return name


class _Adapter:
    def __init__(self, folder: Path, experts: int) -> None:
        self.folder, self.config, self._experts = folder, read_json(folder / "adapter_config.json"), experts
        unusual = [key for key in _OTHER_KINDS.split() if self.config.get(key)]
        unusual += [
            key for key, usual in (("peft_type", "LORA"), ("bias", "none")) if self.config.get(key, usual) != usual
        ]
        if unusual:
            raise CheckpointError(f"{folder} sets {unusual[0]}. Use a plain LoRA adapter, or merge this one with PEFT.")
        self.tensors = {_canonical(k): entry for k, entry in read_header(folder / "adapter_model.safetensors").items()}
        self.unclaimed = set(self.tensors)
        ranks = {
            name: entry.shape[0] // (experts if re.search(r"\.experts\.(base_layer\.)?lora", name) else 1)
            for name, entry in self.tensors.items()
            if name.endswith("lora_A.weight") and entry.shape
        }
        self.rank = max(ranks.values(), default=0)
        self.expert_rank = max((rank for name, rank in ranks.items() if ".experts." in name), default=0)
        if not 0 < self.rank <= MAX_RANK:
            raise CheckpointError(f"{folder} has rank {self.rank}. Use a LoRA adapter of rank 1 to {MAX_RANK}.")

    def _scale(self, module: str, rank: int) -> float:
        try:
            patterns = (self.config.get("alpha_pattern") or {}).items()
            own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", f"model.{module}"))
            scale = float(next(own, self.config["lora_alpha"])) / rank ** (0.5 if self.config.get("use_rslora") else 1)
            if not math.isfinite(scale):
                raise ValueError("lora_alpha is not finite")
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise CheckpointError(f"{self.folder / 'adapter_config.json'} is damaged: {one_line(error)}.") from None
        return scale

    def _pair(self, prefix: str, outputs: int, inputs: int, copies: int) -> tuple[Entry, Entry] | None:
        names = [f"{prefix}lora_{side}.weight" for side in "AB"]
        a, b = map(self.tensors.get, names)
        if not (a and b):
            return None
        rows = max(a.shape[:1], default=0) // copies * copies
        if (a.shape, b.shape) != ((rows, inputs), (outputs, rows)) or not {a.dtype, b.dtype} <= set(FLOATS) or not rows:
            raise CheckpointError(
                f"In {self.folder}, {prefix}lora has shapes {list(a.shape)} and {list(b.shape)}, which do not fit "
                f"{inputs} inputs and {outputs} outputs. Use the model that this adapter was trained on."
            )
        self.unclaimed.difference_update(names)
        return a, b

    def find(self, module: str, outputs: int, inputs: int, interleaved: bool) -> Any:
        """A function that reads A [rank, inputs] and the scaled B [outputs, rank], or None."""
        if pair := self._pair(f"{module}.", outputs, inputs, 1):
            scale = self._scale(module, pair[0].shape[0])
            return lambda: (pair[0].tensor(), pair[1].tensor().float() * scale)
        if not (own := _EXPERT.fullmatch(f"{module}.")):
            return None
        # With both fused tensors targeted, PEFT wraps the first one's layer in the second one's.
        name, count, index = "down_proj" if own[3] == "down" else "gate_up_proj", self._experts, int(own[2])
        both = f"{own[1]}base_layer.lora_A.weight" in self.tensors
        if not both and name not in str(self.config.get("target_parameters")):
            return None
        prefix, sides = own[1] + "base_layer." * (both and own[3] != "down"), 1 + (own[3] != "down")
        if not (fused := self._pair(prefix, sides * outputs, inputs, count)):
            return None
        rank, second = fused[0].shape[0] // count, int(own[3] == "up")
        scale, a = self._scale(own[1] + name, rank), fused[0].rows(index * rank, rank)
        rows = slice(second, None, sides) if interleaved else slice(second * outputs, (second + 1) * outputs)
        return lambda: (a.tensor(), _whole(fused[1])[rows, index::count].float() * scale)


@functools.lru_cache(4)
def _whole(entry: Entry) -> torch.Tensor:
    """Each expert has a few columns of it."""
    return entry.tensor()


class Adapters:
    def __init__(self, paths: Mapping[str, str], experts: int) -> None:
        self._all = [_Adapter(Path(path).expanduser(), experts) for path in paths.values()]

    def attach(self, matrix: Matrix, interleaved: bool = False) -> Matrix:
        """All routed experts get updates if any does, since they must be of one size."""
        module, outputs, inputs = _canonical(f"{matrix.name}.")[:-1], matrix.stored.outputs, matrix.stored.inputs
        readers, routed = [a.find(module, outputs, inputs, interleaved) for a in self._all], ".experts." in module
        rank = max((adapter.expert_rank if routed else adapter.rank for adapter in self._all), default=0)
        if not (rank if routed else any(readers)):
            return matrix
        if module.endswith(("lm_head", "kv_b_proj", ".gate", ".router", ".router.layer", "shared_expert_gate")):
            raise CheckpointError(
                f"An adapter changes {module}. Use one that changes only attention, MLPs and experts."
            )

        def stacked(side: int) -> np.ndarray:
            out = torch.zeros(len(readers), rank, (inputs, outputs)[side], dtype=torch.bfloat16)
            for target, read in zip(out, readers, strict=True):
                if read:
                    part = read()[side].T if side else read()[side]
                    target[: len(part)] = part
            if not out.isfinite().all():
                raise CheckpointError(f"An adapter's update of {module} is not finite. Download it again.")
            return (out.permute(2, 0, 1) if side else out).view(torch.int16).numpy()

        lora_a = derived(lambda: stacked(0), "bfloat16", (len(readers), rank, inputs))
        return replace(
            matrix, lora_a=lora_a, lora_b=derived(lambda: stacked(1), "bfloat16", (outputs, len(readers), rank))
        )

    def close(self) -> None:
        for adapter in self._all:
            if left := sorted(adapter.unclaimed):
                raise CheckpointError(
                    f"{adapter.folder} has {quoted(left[0])}, which fits no attention, MLP or expert weight of this "
                    "model. Use the model that it was trained on, or merge it with PEFT."
                )
