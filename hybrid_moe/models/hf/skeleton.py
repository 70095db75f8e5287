"""Builds a transformers model without weights, and finds its experts. No code from the checkpoint runs."""

import copy
import importlib
import itertools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationMixin

from cpu_kernels.layout import Activation
from hybrid_moe.backends.reference import activate
from hybrid_moe.checkpoint.activations import NAMES, RELU, named_activation
from hybrid_moe.checkpoint.model_config import family_refusal, whole_config
from hybrid_moe.config import MAX_EXPERTS
from hybrid_moe.errors import CheckpointError, one_line
from hybrid_moe.models.hf.rewiring import rewire

_TOP_K_KEYS = "num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"
_LAYER = re.compile(r"(?P<decoder>.*?)\.(?:layers|blocks)\.(?P<index>\d+)\.")
_PROBES = -900.0, -9, -2, -1, 0.3, 2, 9, 900  # on both sides of every clamp


class _UnsupportedError(Exception):
    """Carries the reason for which the slower path cannot run a family."""


class Block(NamedTuple):
    """One layer's experts."""

    module: str
    experts: int
    hidden: int
    intermediate: int
    transposed: bool  # fused weights are [inputs, outputs]
    interleaved: bool
    biased: bool
    gated: bool  # if not, the one input matrix serves as both gate and up: relu(x) * x is relu(x) squared
    activation: Activation


class Skeleton(NamedTuple):
    """A model on the meta device, and what was found in it."""

    config: Any  # of the text decoder
    model: Any
    decoder: str  # the name of the module that holds `layers`
    blocks: dict[int, Block]  # by layer
    top_k: int

    @property
    def input_embeddings(self) -> str:
        table = self.model.get_input_embeddings()
        return next(name for name, module in self.model.named_modules() if module is table)

    @property
    def depth(self) -> int:
        decoder = self.model.get_submodule(self.decoder)
        return len(decoder.layers if hasattr(decoder, "layers") else decoder.blocks)

    @property
    def head(self) -> str:
        """The name of the output layer, or "" if it has none of its own."""
        return next((name for name, _ in self.model.named_modules() if name.endswith("lm_head")), "")


def is_llama4(experts: nn.Module) -> bool:
    """Its experts are outside transformers' experts interface."""
    return type(experts).__name__ == "Llama4TextExperts"


def drop_towers(model: nn.Module, decoder: str) -> None:
    """Leave a multimodal wrapper only its text decoder and its output layer."""
    parent = model
    for child_on_path in decoder.split("."):
        for name, child in list(parent.named_children()):
            if name not in (child_on_path, "lm_head") and next(child.parameters(), None) is not None:
                setattr(parent, name, None)
        parent = getattr(parent, child_on_path)


def _their_activation(experts: Any, gate: Tensor, up: Tensor) -> Tensor:
    if is_llama4(experts):
        return experts.act_fn(gate) * up
    if not experts.has_gate:
        return experts.act_fn(gate)
    return experts._apply_gate(torch.cat([gate, up], 1))


def _activation(experts: Any) -> Activation:
    """Whichever of ours gives the same values. Limits and slopes are among the numbers in its modules."""
    probes = torch.tensor(_PROBES, dtype=torch.float32, device="cpu")
    gate, up = torch.cartesian_prod(probes, probes).T[:, :, None]
    if not getattr(experts, "has_gate", True):
        up = gate
    expected = _their_activation(experts, gate, up)
    attributes = (value for module in experts.modules() for value in vars(module).values())
    numbers = [7.0, *(float(value) for value in attributes if type(value) in (int, float) and value > 0)]
    candidates = [named_activation(*arguments) for arguments in itertools.product(NAMES, numbers, numbers)]
    candidates += [Activation(gate_cap=first, up_cap=second) for first, second in itertools.product(numbers, numbers)]
    for candidate in [*candidates, RELU]:
        if not expected.is_meta and torch.allclose(expected, activate(candidate, gate, up), atol=1e-5):
            return candidate
    raise _UnsupportedError("its experts' activation is no kind of SwiGLU, GELU or ReLU")


def _block(name: str, experts: Any) -> Block:
    if getattr(experts, "zero_expert_num", 0):  # our kernels would be given their ids
        raise _UnsupportedError("some of its experts are identities, which a newer transformers keeps apart")
    biased = getattr(experts, "has_bias", False)
    tensors = [*experts.parameters(recurse=False), *experts.buffers(recurse=False)]
    if len(tensors) != (4 if biased else 2):
        raise _UnsupportedError("its experts have weights beside their matrices")
    transposed = is_llama4(experts) or experts.is_transposed
    count, rows, columns = experts.down_proj.shape
    return Block(
        module=name,
        experts=count,
        hidden=columns if transposed else rows,
        intermediate=rows if transposed else columns,
        transposed=transposed,
        interleaved=not getattr(experts, "is_concatenated", True),
        biased=biased,
        gated=getattr(experts, "has_gate", True),
        activation=_activation(experts),
    )


def _find_experts(model: nn.Module) -> tuple[str, dict[int, Block]]:
    """The name of the decoder, and its blocks. A vision tower's experts or a prediction layer's are not among them."""
    by_decoder: dict[str, dict[int, Block]] = {}
    for name, module in model.named_modules():
        layer = _LAYER.match(name)
        if layer and (is_llama4(module) or hasattr(module, "is_concatenated")) and not re.search("vis|audio|mtp", name):
            blocks = by_decoder.setdefault(layer["decoder"], {})
            if int(layer["index"]) in blocks:
                raise _UnsupportedError("a layer has more than one set of experts")
            blocks[int(layer["index"])] = _block(name, module)
    if not by_decoder:
        raise _UnsupportedError("it has no experts, or they are outside the experts interface of transformers")
    decoder, blocks = next(iter(by_decoder.items()))
    if len({(block.experts, block.hidden) for block in blocks.values()}) > 1:
        raise _UnsupportedError("its layers differ in their number of experts")
    return decoder, blocks


def _top_k(config: Any) -> int:
    top_k = next(filter(None, (getattr(config, key, None) for key in _TOP_K_KEYS)), None)
    if isinstance(top_k, list) and len(set(top_k)) == 1:
        top_k = top_k[0]
    if not isinstance(top_k, int):
        raise _UnsupportedError("its config gives no single number of experts for a token")
    return top_k


def _generating_classes(config: Any) -> list[Any]:
    """Those in the module of this config's family. The auto mappings lack some."""
    module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    classes = (value for name, value in vars(module).items() if name.endswith(("CausalLM", "ConditionalGeneration")))
    return [cls for cls in classes if issubclass(cls, GenerationMixin) and cls.__module__ == module.__name__]


def _instantiate(config: Any) -> Any:
    """A causal language model, or else the multimodal wrapper that holds this decoder."""
    if not hasattr(config, "text_config") and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    classes = _generating_classes(config)
    exact = [cls for cls in classes if cls.config_class is type(config)]
    if exact:
        return exact[-1](config)
    for cls in classes:
        if cls.config_class.sub_configs.get("text_config") is type(config):
            tied = getattr(config, "tie_word_embeddings", False)
            return cls(cls.config_class(text_config=config, tie_word_embeddings=tied))
    raise _UnsupportedError("transformers has no text decoder for it")


def _build(raw: dict[str, Any]) -> Skeleton:
    config = whole_config(raw)
    text_config = getattr(config, "text_config", config)
    expert_counts = [
        value for key, value in vars(text_config).items() if key.endswith("experts") and type(value) is int
    ]
    if max(expert_counts, default=0) > MAX_EXPERTS:
        raise _UnsupportedError(f"it has over {MAX_EXPERTS} experts")
    if getattr(config, "is_encoder_decoder", False):
        raise _UnsupportedError("it has an encoder")
    with torch.device("meta"):
        model = _instantiate(copy.deepcopy(config))
    rewire(model)
    decoder, blocks = _find_experts(model)
    if "." in decoder:
        drop_towers(model, decoder)
    return Skeleton(text_config, model, decoder, blocks, _top_k(getattr(text_config, "ffn_config", text_config)))


def build_skeleton(raw: dict[str, Any]) -> Skeleton:
    """From the contents of config.json."""
    try:
        return _build(raw)
    except CheckpointError:
        raise
    except _UnsupportedError as reason:
        raise family_refusal(raw["model_type"], str(reason)) from None
    except Exception as error:  # transformers validates with exception types of several libraries
        fault = f"it lacks {one_line(error)}" if isinstance(error, KeyError) else one_line(error)
        raise family_refusal(raw["model_type"], f"this version of transformers cannot build it ({fault})") from None
