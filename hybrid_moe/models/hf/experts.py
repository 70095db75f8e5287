"""Finds a layer's experts in a checkpoint, under whatever names its family publishes them."""

import re

from hybrid_moe.checkpoint.inventory import Fusion, Inventory
from hybrid_moe.checkpoint.matrix import Expert
from hybrid_moe.checkpoint.model_config import family_refusal
from hybrid_moe.checkpoint.scheme import Stack
from hybrid_moe.errors import CheckpointError
from hybrid_moe.models.hf.names import Target
from hybrid_moe.models.hf.skeleton import Block

_FIRST_EXPERT = re.compile(r"(?P<prefix>.*\.experts)\.0\.(?P<part>\w+)\.weight")
_PART_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_QUANTIZED_STACK = re.compile(r"_(blocks|scales|scale_inv|activation_scale|bias)$")
_AFTER_PARENT = re.compile(r"\.(?:experts\.|\w+(?:\.weight)?$)")  # what follows the module that holds a stack
_KNOWN_OPERATIONS = {"Concatenate", "MergeModulelist", "Transpose", "Interleave"}
_KNOWN_OPERATIONS |= {"Inkling2LoopDequantizeExperts"}  # which leaves floats as they are


def _one_by_one(inventory: Inventory, block: Block, first: re.Match[str]) -> list[Expert]:
    gate, up, down = next((names for names in _PART_NAMES if first["part"] in names), _PART_NAMES[0])
    names = gate if block.gated else None, up, down
    prefix = first["prefix"]
    return [
        inventory.mlp(f"{prefix}.{index}", names, block.hidden, block.intermediate) for index in range(block.experts)
    ]


def _operations(target: Target) -> set[str]:
    return {type(operation).__name__ for operation in target.converter.operations} if target.converter else set()


def take_experts(inventory: Inventory, targets: dict[str, Target], block: Block, model_type: str) -> list[Expert]:
    """`targets` are the checkpoint's tensors, with the parameters that transformers would load them into."""
    sources = {name: target for name, target in targets.items() if target.name.startswith(f"{block.module}.")}
    operations = set().union(*map(_operations, sources.values()))
    if not operations <= _KNOWN_OPERATIONS:
        raise family_refusal(model_type, "its experts are stored in a form that only transformers can convert")
    first_expert = next(filter(None, map(_FIRST_EXPERT.fullmatch, sources)), None)
    if first_expert:
        return _one_by_one(inventory, block, first_expert)

    def stacks_of(parameter: str) -> list[str]:
        wanted = f"{block.module}.{parameter}"
        names = [name for name, target in sources.items() if _QUANTIZED_STACK.sub("", target.name) == wanted]
        return sorted({_QUANTIZED_STACK.sub("", name) for name in names})

    inputs = stacks_of("gate_up_proj" if block.gated else "up_proj")
    downs = stacks_of("down_proj")
    if len(downs) != 1 or not 1 <= len(inputs) <= 2:
        raise CheckpointError(f"The checkpoint lacks the experts of {block.module}. Use its own config.json.")
    parent = _AFTER_PARENT.split(downs[0])[0]
    if len(inputs) == 2 or not block.gated:  # sorted, so gate comes before up
        up = Stack(inputs[-1], block.experts, block.intermediate, block.hidden, block.transposed)
        return inventory.stacked(parent, inputs[0] if block.gated else None, up, downs[0])
    fusion = Fusion(
        gate_up=inputs[0].removeprefix(f"{parent}."),
        down=downs[0].removeprefix(f"{parent}."),
        turned=block.transposed,
        interleaved=block.interleaved or "Interleave" in operations,
        biased=block.biased,
    )
    return inventory.fused(parent, fusion, block.experts, block.hidden, block.intermediate)
