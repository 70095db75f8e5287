"""Hands out the tensors that a config implies, and then reports what was missing and what nobody asked for."""

import bisect
import collections
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hybrid_moe.checkpoint.embedding import Embedding
from hybrid_moe.checkpoint.lora import Adapters
from hybrid_moe.checkpoint.matrix import Expert, Matrix, float_matrix
from hybrid_moe.checkpoint.row_table import RowTable
from hybrid_moe.checkpoint.scheme import FLOATS, Linear, Scheme, Stack
from hybrid_moe.checkpoint.shards import Entry, finite, transposed
from hybrid_moe.errors import CheckpointError, quoted

# Tensors that no forward pass needs: prediction layers, RoPE's frequencies, and the scales of a quantized KV cache.
HARMLESS = re.compile(r"mtp\.|.*\.(inv_freq|[kv]_(scale|zero_point))$")

_MOE_TENSOR = re.compile(r"(?P<nest>(?:[a-z_]+\.)*?)layers\.\d+\..*(?:expert|moe|mlp\.gate\.)")

MlpNames = tuple[str | None, str, str]  # of the gate if there is one, up and down


class Fusion(NamedTuple):
    """How two tensors hold all experts of a layer."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    turned: bool = False  # each matrix is transposed: [inputs, outputs]
    interleaved: bool = False  # gate and up rows take turns; otherwise gate comes first
    biased: bool = False


def _decoder_prefix(names: Iterable[str]) -> str:
    """What comes before `layers.` in the names of most MoE tensors. Multimodal wrappers nest the decoder freely."""
    matches = (_MOE_TENSOR.match(name) for name in names)
    counts = collections.Counter(match["nest"] for match in matches if match and "mtp" not in match["nest"])
    return counts.most_common(1)[0][0] if counts else "model."


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


class Inventory:
    """A checkpoint's tensors by their published names. Taking one checks its shape and type, and reads nothing.

    nest   the prefix of the decoder's modules, such as "model." or "model.language_model."
    outer  the prefix of `lm_head`
    """

    fix = "Download the checkpoint again, and use its own config.json."  # for tensors at odds with the config

    def __init__(self, tensors: dict[str, Entry], scheme: Scheme, adapters: Adapters | None = None) -> None:
        self.tensors = tensors
        self.scheme = scheme
        self.unclaimed = set(tensors)
        self.matrices: dict[str, Matrix] = {}  # all that were handed out, by module
        self.in_matrices: set[str] = set()  # the tensors that they came from
        self.in_row_tables: set[str] = set()
        self._adapters = adapters
        self._recently_taken: list[str] = []
        self._sorted_names = sorted(tensors)
        self.nest = self._find_nest()
        self.outer = self._find_outer()

    def _find_nest(self) -> str:
        return _decoder_prefix(self.tensors)

    def _find_outer(self) -> str:
        """The output layer is beside the decoder, or beside one of its parents."""
        parents = self.nest.split(".")[:-1]
        prefixes = ["".join(f"{parent}." for parent in parents[:depth]) for depth in reversed(range(len(parents) + 1))]
        return next((prefix for prefix in prefixes if self.has_under(f"{prefix}lm_head")), "")

    def is_extra(self, name: str, layers: int) -> bool:
        """Whether a tensor is of a prediction layer that follows these `layers`."""
        if name.startswith(("mtp.", "model.mtp.", f"{self.nest}mtp.")):
            return True
        layer = re.match(re.escape(self.nest) + r"layers\.(\d{1,9})\.", name)
        return bool(layer and int(layer[1]) >= layers)

    def in_decoder(self, name: str) -> bool:
        """And not in a vision or audio tower beside it."""
        if self.nest == "model.":
            return not name.startswith(("visual.", "vision_", "audio_", "multi_modal_projector."))
        return name.startswith((self.nest, f"{self.outer}lm_head."))

    def has(self, name: str) -> bool:
        return name in self.tensors

    def has_under(self, module: str) -> bool:
        """Whether any tensor belongs to this module."""
        index = bisect.bisect_left(self._sorted_names, f"{module}.")
        return index < len(self._sorted_names) and self._sorted_names[index].startswith(f"{module}.")

    def dtype(self, name: str) -> str | None:
        return self.tensors[name].dtype if name in self.tensors else None

    def skip(self, *names: str) -> None:
        """Claim those that are there, whatever they hold."""
        self.unclaimed.difference_update(names)
        self._recently_taken += names

    def _wrong_shape(self, name: str, shape: tuple[int, ...]) -> CheckpointError:
        stored = list(self.tensors[name].shape)
        return CheckpointError(f"{name} has shape {stored}, but the config implies {list(shape)}. {self.fix}")

    def take(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str] = FLOATS) -> Entry:
        """A vector of floats, such as a norm or a bias, is checked for NaN and infinity when it is read."""
        entry = self.tensors.get(name)
        if entry is None:
            raise CheckpointError(f"The checkpoint lacks {name}, which its config implies. {self.fix}")
        if entry.shape != shape:
            if _without_ones(entry.shape) != _without_ones(shape):  # writers differ on sides of one
                raise self._wrong_shape(name, shape)
            entry = replace(entry, shape=shape)
        if entry.dtype not in dtypes:
            raise CheckpointError(
                f"{name} has type {entry.dtype}, but the config implies {' or '.join(dtypes)}. {self.fix}"
            )
        self.skip(name)
        if len(shape) == 1 and shape[0] > 1 and entry.dtype in FLOATS:
            return finite(entry, name)
        return entry

    def embedding(self, module: str, vocabulary: int, hidden: int) -> Embedding:
        table = self.take(f"{module}.weight", (vocabulary, hidden))
        return Embedding(replace(float_matrix(table), name=f"{module}.weight"))

    def row_table(self, module: str, rows: int, width: int) -> RowTable:
        """One that is stored whole or as `shard_N`, in floats or in FP8 with one scale."""
        names = list(itertools.takewhile(self.has, (f"{module}.shard_{n}.weight" for n in itertools.count())))
        counts = [self.tensors[name].row_count for name in names]
        if names and sum(counts) != rows:
            raise CheckpointError(f"{module} has {sum(counts)} rows, but the config implies {rows}. {self.fix}")
        names = names or [f"{module}.weight"]
        stored_type = self.dtype(names[0]) or FLOATS[0]
        dtypes = [stored_type] if stored_type in FLOATS else ["float8_e4m3fn"]
        shards = [self.take(name, (count, width), dtypes) for name, count in zip(names, counts or [rows], strict=True)]
        scale = None if stored_type in FLOATS else self.take(f"{module}.weight_scale", (1,))
        self.in_row_tables.update(names)
        return RowTable(module, shards, scale)

    def _register(self, module: str, matrix: Matrix, interleaved: bool = False) -> Matrix:
        """Name a matrix, record it, and add the adapters' updates."""
        named = replace(matrix, name=module)
        self.matrices[module] = named
        self.in_matrices.update(self._recently_taken)
        return self._adapters.attach(named, interleaved) if self._adapters else named

    def _register_expert(
        self, prefix: str, gate: Matrix | None, up: Matrix, down: Matrix, interleaved: bool = False
    ) -> Expert:
        return Expert(
            self._register(f"{prefix}.gate_proj", gate, interleaved) if gate else None,
            self._register(f"{prefix}.up_proj", up, interleaved),
            self._register(f"{prefix}.down_proj", down, interleaved),
        )

    def _weights(self, linear: Linear) -> Matrix:
        weight = f"{linear.module}.weight"
        quantized = None if self.dtype(weight) in FLOATS else self.scheme.matrix(self, linear)
        return quantized or float_matrix(self.take(weight, (linear.outputs, linear.inputs)))

    def matrix(self, module: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
        """The weights of a linear layer, in whatever format they are stored."""
        self._recently_taken.clear()
        matrix = self._register(module, self._weights(Linear(module, outputs, inputs, biased)))
        if biased:
            return replace(matrix, bias=self.take(f"{module}.bias", (outputs,)))
        return matrix

    def mlp(self, prefix: str, names: MlpNames, hidden: int, intermediate: int) -> Expert:
        gate, up, down = names
        return Expert(
            self.matrix(f"{prefix}.{gate}", intermediate, hidden) if gate else None,
            self.matrix(f"{prefix}.{up}", intermediate, hidden),
            self.matrix(f"{prefix}.{down}", hidden, intermediate),
        )

    def _stack_weights(self, stack: Stack) -> list[Matrix]:
        quantized = None if self.dtype(stack.name) in FLOATS else self.scheme.stack(self, stack)
        if quantized:
            return quantized
        whole = self.take(stack.name, stack.shape)
        entries = [whole.item(expert) for expert in range(stack.experts)]
        return [float_matrix(transposed(entry) if stack.transposed else entry) for entry in entries]

    def _stack(self, stack: Stack, biased: bool) -> list[Matrix]:
        """One matrix of each expert, from a tensor that holds them all."""
        matrices = self._stack_weights(stack)
        if not biased:
            return matrices
        biases = self.take(f"{stack.name}_bias", (stack.experts, stack.outputs))
        return [replace(matrix, bias=biases.item(expert)) for expert, matrix in enumerate(matrices)]

    def _oriented(self, stacks: list[Stack]) -> list[Stack]:
        """transformers has turned some families' tensors round since they were published, so the shapes decide."""
        flipped = [stack._replace(transposed=not stack.transposed) for stack in stacks]
        stored_shapes = [self.tensors[stack.name].shape for stack in stacks if stack.name in self.tensors]
        return flipped if stored_shapes == [stack.shape for stack in flipped] else stacks

    def fused(self, block: str, fusion: Fusion, count: int, hidden: int, intermediate: int) -> list[Expert]:
        """A layer's experts, from one tensor of gate and up matrices and one of down matrices."""
        self._recently_taken.clear()
        stacks = [
            Stack(f"{block}.{fusion.gate_up}", count, 2 * intermediate, hidden, fusion.turned),
            Stack(f"{block}.{fusion.down}", count, hidden, intermediate, fusion.turned),
        ]
        gate_ups, downs = (self._stack(stack, fusion.biased) for stack in self._oriented(stacks))
        experts = []
        for index, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
            if fusion.interleaved:
                gate = gate_up.alternate(0)
                up = gate_up.alternate(1)
            else:
                gate = gate_up.rows(0, intermediate)
                up = gate_up.rows(intermediate, intermediate)
            experts.append(self._register_expert(f"{block}.experts.{index}", gate, up, down, fusion.interleaved))
        return experts

    def stacked(self, block: str, gate: str | None, up: Stack, down: str, biased: bool = False) -> list[Expert]:
        """A layer's experts, from a tensor each of any gate, up and down matrices. All sizes follow from `up`."""
        self._recently_taken.clear()
        gates = self._stack(up._replace(name=gate), biased) if gate else [None] * up.experts
        ups = self._stack(up, biased)
        downs = self._stack(up._replace(name=down, outputs=up.inputs, inputs=up.outputs), biased)
        matrices = zip(gates, ups, downs, strict=True)
        return [self._register_expert(f"{block}.experts.{index}", *three) for index, three in enumerate(matrices)]

    def end_to_end(self, block: str, names: Sequence[str], count: int, hidden: int, intermediate: int) -> list[Expert]:
        """A layer's experts, from floats [count * intermediate, hidden] each for gate, up and the transposed down."""
        self._recently_taken.clear()
        tensors = [self.take(f"{block}.{name}", (count * intermediate, hidden)) for name in names]
        experts = []
        for index in range(count):
            gate, up, down = (tensor.rows(index * intermediate, intermediate) for tensor in tensors)
            matrices = float_matrix(gate), float_matrix(up), float_matrix(transposed(down))
            experts.append(self._register_expert(f"{block}.{index}", *matrices))
        return experts

    def close(self, layers: int, extra_layers: bool) -> None:
        """Refuse tensors that were not taken, but for those that hold nothing a forward pass needs."""
        unused = [name for name in self.unclaimed if self.in_decoder(name) and not HARMLESS.match(name)]
        if extra_layers:
            unused = [name for name in unused if not self.is_extra(name, layers)]
        if unused:
            others = f" and {len(unused) - 1} more tensors" if len(unused) > 1 else ""
            raise CheckpointError(
                f"The checkpoint has {quoted(min(unused))}{others}, which its config of {layers} layers does not "
                f"imply. {self.fix}"
            )
