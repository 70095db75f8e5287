"""Divides a checkpoint on the slower path: which tensors go to our kernels, and which to transformers."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from hybrid_moe.backends.hardware import Hardware
from hybrid_moe.checkpoint.embedding import Embedding
from hybrid_moe.checkpoint.inventory import HARMLESS, Inventory
from hybrid_moe.checkpoint.matrix import Expert, Matrix, Projection, float_matrix, load_formats, uniform
from hybrid_moe.checkpoint.scheme import FLOATS
from hybrid_moe.checkpoint.shards import Entry
from hybrid_moe.checkpoint.synthetic import EstimatedInventory
from hybrid_moe.config import Config
from hybrid_moe.errors import CheckpointError, quoted
from hybrid_moe.models.hf.experts import take_experts
from hybrid_moe.models.hf.names import TensorNames
from hybrid_moe.models.hf.rewiring import StandIn
from hybrid_moe.models.hf.skeleton import Block, Skeleton
from hybrid_moe.models.spec import ModelSpec
from hybrid_moe.models.weights import ModelWeights
from hybrid_moe.placement.budget import MemoryNeeds

_PLAIN_TYPES = [*FLOATS, "int32", "int64"]
_NO_KV_CACHE = re.compile("linear|mamba|conv|moe|mlp")  # kinds of layer

_source_code: Callable[[Any], str] = functools.cache(inspect.getsource)


def _imagine_tensors(skeleton: Skeleton, inventory: Inventory) -> None:
    """Give an estimated inventory the tensors of this model, under the names that it has in memory."""
    experts = {block.module for block in skeleton.blocks.values()}
    for name, parameter in skeleton.model.named_parameters():
        if name.rpartition(".")[0] not in experts:
            inventory.take(name, tuple(parameter.shape))
    for block in skeleton.blocks.values():
        inventory.take(f"{block.module}.0.up_proj.weight", (block.intermediate, block.hidden))


def _read_without_nan(entry: Entry, name: str) -> Tensor:
    """Infinity may be meant, as a bound."""
    tensor = entry.tensor()
    if tensor.isnan().any():
        raise CheckpointError(f"The values of {name} are not all finite. Download the checkpoint again.")
    return tensor


class HfWeights(ModelWeights):
    """The weights of a model that transformers runs.

    linears     what our kernels run, by the module that each replaces
    embeddings  the tables that stay in RAM, likewise
    rest        readers of all other tensors, by the names that transformers expects in a checkpoint
    """

    def __init__(self, skeleton: Skeleton, inventory: Inventory, config: Config) -> None:
        if isinstance(inventory, EstimatedInventory):
            _imagine_tensors(skeleton, inventory)
        self.skeleton = skeleton
        self._inventory = inventory
        self._names = TensorNames(skeleton, inventory)
        self._expert_format, self._dense_format, self._head_format = load_formats(config)
        # Each parameter that is loaded just as it is stored, and the name under which it is stored.
        self._stored_as = {target.name: name for name, target in self._names.targets.items() if not target.converter}

        first_block = skeleton.blocks[min(skeleton.blocks)]
        depth = skeleton.depth
        self.spec = ModelSpec(
            family=re.sub("For(CausalLM|ConditionalGeneration)$", "", type(skeleton.model).__name__),
            depth=depth,
            experts=first_block.experts,
            top_k=skeleton.top_k,
            vocabulary=getattr(skeleton.config, "unpadded_vocab_size", None) or skeleton.config.vocab_size,
            context_limit=getattr(skeleton.config, "max_position_embeddings", None) or 1 << 20,
            dense_layers=frozenset(range(depth)) - skeleton.blocks.keys(),
        )
        self.experts = {index: self._take_experts(index, block) for index, block in skeleton.blocks.items()}
        self.router = self._find_router(first_block)

        self.head = skeleton.head
        self.linears: dict[str, Projection] = {}
        self.embeddings: dict[str, Embedding] = {}
        self.rest: dict[str, Callable[[], Tensor]] = {}
        self.stored = "bfloat16"
        for name, module in skeleton.model.named_modules():
            if type(module) is nn.Linear:
                self._take_linear(name, module)
            elif isinstance(module, nn.Embedding):
                self._take_embedding(name, module)
        self._take_rest()
        self.dense = [projection.matrices[0] for name, projection in self.linears.items() if name != self.head]

    def _take_experts(self, index: int, block: Block) -> tuple[Expert, ...]:
        module = self.skeleton.model.get_submodule(block.module)
        if isinstance(module, StandIn) and not self._inventory.has_under(f"{block.module}.0"):  # as `quantize` writes
            stored = module.take(self._inventory, block.module)
        else:
            stored = take_experts(self._inventory, self._names.targets, block, self.skeleton.config.model_type)
        experts = [replace(expert, activation=block.activation).quantized(self._expert_format) for expert in stored]
        return uniform(experts, index)

    def _find_router(self, block: Block) -> Matrix | None:
        layer = re.split(r"(?<=\d\.)", block.module)[0]
        for parameter, name in sorted(self._stored_as.items()):
            entry = self._inventory.tensors.get(name)
            is_named_so = parameter.startswith(layer) and re.search("gate|router", parameter)
            if is_named_so and entry and entry.shape == (block.experts, block.hidden) and entry.dtype in FLOATS:
                return float_matrix(entry)
        return None

    def _weight_is_read(self, name: str) -> bool:
        """Whether a module's parents read its weight, instead of only calling it."""
        *path, child = name.split(".")
        parents = (self.skeleton.model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1))
        access = re.compile(rf"self\.([\w.]+\.)?{child}\.weight")
        return any(access.search(_source_code(type(parent))) for parent in parents)

    def _stored_module(self, name: str) -> str | None:
        """None if it is absent, or transformers assembles it from other tensors."""
        stored = self._stored_as.get(f"{name}.weight", "")
        return stored.removesuffix(".weight") if stored.endswith(".weight") else None

    def _take_linear(self, name: str, module: nn.Linear) -> None:
        stored = self._stored_module(name)
        if stored is None:
            return
        biased = module.bias is not None
        if biased and self._stored_as.get(f"{name}.bias") != f"{stored}.bias":
            return
        matrix = self._inventory.matrix(stored, module.out_features, module.in_features, biased)
        is_router = module.out_features <= self.spec.experts  # which stay exact
        if not is_router and not self._weight_is_read(name):
            kept_format = self._head_format if name == self.head else self._dense_format
            self.linears[name] = Projection((matrix.quantized(kept_format),))
            return
        if matrix.lora_a:
            raise CheckpointError(f"An adapter changes {name}, which this family cannot take. Merge it with PEFT.")
        self.rest[self._names.for_transformers(f"{stored}.weight")] = matrix.floats
        if matrix.bias:
            self.rest[self._names.for_transformers(f"{stored}.bias")] = matrix.bias.tensor

    def _take_embedding(self, name: str, module: nn.Embedding) -> None:
        model = self.skeleton.model
        stored = self._stored_module(name)
        if stored is None:
            return
        is_input = module is model.get_input_embeddings()
        if is_input:
            self.stored = self._inventory.tensors[f"{stored}.weight"].dtype
        if type(module) is not nn.Embedding or self._weight_is_read(name):
            return
        embedding = self._inventory.embedding(stored, *module.weight.shape)
        self.embeddings[name] = embedding

        head = model.get_submodule(self.head) if self.head else None
        if is_input and head is not None and head.weight is module.weight and not self._stored_module(self.head):
            if type(head) is nn.Linear and head.bias is None and not self._weight_is_read(self.head):
                self.linears[self.head] = Projection((embedding.matrix.quantized(self._head_format),))
            else:
                self.rest[f"{self.head}.weight"] = embedding.matrix.floats

    def _is_left_out(self, name: str) -> bool:
        """Whether a tensor is of a tower, or of an extra prediction layer."""
        if self._inventory.is_extra(name, self.skeleton.config.num_hidden_layers) or HARMLESS.match(name):
            return True
        target = self._names.targets.get(name)
        if target and target.name.startswith((f"{self.skeleton.decoder}.", f"{self.head}.")):
            return False
        return not self._inventory.in_decoder(name) or (target is not None and "." in self.skeleton.decoder)

    def _take_rest(self) -> None:
        inventory = self._inventory
        for name in sorted(inventory.unclaimed):  # FP8 in modules that are no plain Linear
            entry = inventory.tensors[name]
            is_fp8 = name.endswith(".weight") and entry.dtype == "float8_e4m3fn" and len(entry.shape) == 2
            if is_fp8 and not self._is_left_out(name):
                outputs, inputs = entry.shape
                matrix = inventory.matrix(name.removesuffix(".weight"), outputs, inputs)
                self.rest[self._names.for_transformers(name)] = matrix.floats
        for name in sorted(inventory.unclaimed):
            if self._is_left_out(name):
                continue
            if re.search(r"\.experts\.\d", name):
                raise CheckpointError(f"The checkpoint has {quoted(name)}, which its config does not imply.")
            entry = inventory.tensors[name]
            inventory.take(name, entry.shape, _PLAIN_TYPES)
            self.rest[self._names.for_transformers(name)] = functools.partial(_read_without_nan, entry, name)

    def _values_in_transformers(self) -> int:
        """Of the parameters that we do not replace."""
        ours = {*self.linears, *self.embeddings, *(block.module for block in self.skeleton.blocks.values())}
        parameters = self.skeleton.model.named_parameters()
        return sum(parameter.numel() for name, parameter in parameters if name.rpartition(".")[0] not in ours)

    def _cached_values(self) -> int:
        """For one token. An upper bound, since some layers have a window or compress their keys."""
        config = self.skeleton.config
        caches_latents = any(hasattr(module, "expand_kv") for module in self.skeleton.model.modules())
        layer_types = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
        total = 0
        expanded = 0
        for index, layer_type in enumerate(layer_types):
            if _NO_KV_CACHE.search(layer_type):
                continue
            layer = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
            heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
            head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
            expanded = heads * (getattr(layer, "qk_head_dim", head_dim) + (getattr(layer, "v_head_dim", 0) or head_dim))
            total += layer.kv_lora_rank + layer.qk_rope_head_dim if caches_latents else expanded
            total += getattr(layer, "index_head_dim", None) or 0
        return total + expanded if caches_latents else total  # MLA expands one layer's latents at a time

    def needs(self, hardware: Hardware) -> MemoryNeeds:
        value_bytes = hardware.activations(self.stored).itemsize
        layout = self.experts[min(self.experts)][0].layout
        dense = sum(projection.nbytes for projection in self.linears.values())
        dense += value_bytes * self._values_in_transformers()
        embeddings = sum(embedding.nbytes for embedding in self.embeddings.values())
        scratch = value_bytes * self.spec.top_k * (layout.hidden + layout.intermediate) + 8 * layout.hidden
        # A prompt may have to run in one pass, so its activations count with the cache.
        widest = max((matrix.layout.outputs for matrix in self.dense), default=0)
        kv = value_bytes * (self._cached_values() + 4 * widest + 12 * layout.hidden)
        return self._needs(dense, embeddings, kv, scratch)
