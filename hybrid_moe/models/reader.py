"""Takes a decoder's weights from the shard headers, in the formats that were asked for. Nothing is read yet."""

from typing import NamedTuple

from cpu_kernels.layout import Format
from hybrid_moe.checkpoint.inventory import Inventory, MlpNames
from hybrid_moe.checkpoint.matrix import Expert, Matrix
from hybrid_moe.checkpoint.shards import derived
from hybrid_moe.checkpoint.slicing import slice_expert
from hybrid_moe.models.parts.norm import NormWeights
from hybrid_moe.models.parts.rope import Rope
from hybrid_moe.models.spec import DecoderSpec
from hybrid_moe.placement.ranks import RankInfo

MLP_NAMES = "gate_proj", "up_proj", "down_proj"


class WeightFormats(NamedTuple):
    """What floats are quantized to as they load. None keeps them as they are stored."""

    experts: Format | None = None
    dense: Format | None = None
    head: Format | None = None


class WeightReader:
    """What a part describes its weights with. With tensor parallel, the part keeps the slices of `rank_info`."""

    def __init__(
        self,
        inventory: Inventory,
        spec: DecoderSpec,
        formats: WeightFormats,
        rank_info: RankInfo,
        zero_centred_norms: bool = False,
    ) -> None:
        self.inventory = inventory
        self.spec = spec
        self.hidden = spec.hidden
        self.formats = formats
        self.rank_info = rank_info
        self._zero_centred_norms = zero_centred_norms
        self.dense: list[Matrix] = []  # all that `quantize_dense` applies to, whole
        self.ropes: set[Rope] = set()  # all whose tables must be counted
        self.token_input_width = 0

    def matrix(self, module: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
        matrix = self.inventory.matrix(module, outputs, inputs, biased).quantized(self.formats.dense)
        self.dense.append(matrix)
        return matrix

    def sensitive_matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        """One that `quantize_dense` leaves in 8 bits, as it does the output layer."""
        return self.inventory.matrix(module, outputs, inputs).quantized(self.formats.head)

    def token_columns(self, width: int) -> slice:
        """Reserve columns of `Batch.token_inputs`."""
        self.token_input_width += width
        return slice(self.token_input_width - width, self.token_input_width)

    def mlp(self, module: str, intermediate: int, names: MlpNames = MLP_NAMES) -> Expert:
        """This rank's slice of a dense MLP."""
        mlp = self.inventory.mlp(module, names, self.hidden, intermediate).quantized(self.formats.dense)
        self.dense += mlp.matrices
        return slice_expert(mlp, self.rank_info.rank, self.rank_info.ranks) if self.rank_info.ranks > 1 else mlp

    def norm(self, module: str, width: int | None = None, epsilon: float | None = None) -> NormWeights:
        """An RMS norm, by default of the hidden size and with the config's epsilon."""
        stored = self.inventory.take(f"{module}.weight", (width or self.hidden,))
        weight = stored
        if self._zero_centred_norms:
            weight = derived(lambda: (stored.tensor().float() + 1).numpy(), "float32", stored.shape)
        return NormWeights(weight, self.spec.epsilon if epsilon is None else epsilon)
