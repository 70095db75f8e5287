"""Nemotron-3."""

import math
from dataclasses import dataclass
from typing import Any

from cpu_kernels.routing import Routing
from hybrid_moe.backends.batch import Batch
from hybrid_moe.checkpoint.activations import RELU
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.models.family import Family, layers_where
from hybrid_moe.models.parts.attention import AttentionSpec, AttentionWeights, head_dim_of
from hybrid_moe.models.parts.base import Mixer, Mlp, PartWeights
from hybrid_moe.models.parts.block import BlockWeights
from hybrid_moe.models.parts.context import LoadContext
from hybrid_moe.models.parts.mamba import MambaSpec, MambaWeights
from hybrid_moe.models.parts.mlp import DenseMlpWeights
from hybrid_moe.models.parts.moe import MoeNames, MoeSpec, SparseMoe, SparseMoeWeights
from hybrid_moe.models.parts.mtp import MtpNames
from hybrid_moe.models.parts.norm import Norm, NormWeights
from hybrid_moe.models.parts.output import FinalNormWeights, Output
from hybrid_moe.models.parts.residual import ResidualStream
from hybrid_moe.models.parts.rope import Rope
from hybrid_moe.models.reader import WeightReader
from hybrid_moe.models.spec import DecoderSpec, UnsupportedError

_PROJECTIONS = None, "up_proj", "down_proj"  # an MLP is down(relu(up x)²)
_NAMES = MoeNames(
    "mixer", correction="gate.e_score_correction_bias", projections=_PROJECTIONS, shared_projections=_PROJECTIONS
)
_NO_ROTATION = Rope((0.0,))


@dataclass(frozen=True)
class _Block:
    """A layer has a mixer or an MLP, after a norm. An MTP head has both."""

    mixer: tuple[Norm, Mixer] | None
    mlp: tuple[Norm, Mlp] | None

    @property
    def moe(self) -> SparseMoe | None:
        return self.mlp[1] if self.mlp and isinstance(self.mlp[1], SparseMoe) else None

    def __call__(self, stream: ResidualStream, batch: Batch) -> None:
        if self.mixer:
            norm, mixer = self.mixer
            stream.add(mixer(stream.normalized(norm), batch))
        if self.mlp:
            norm, mlp = self.mlp
            stream.add(*mlp(stream.normalized(norm), batch))


class _BlockWeights(BlockWeights):
    def __init__(
        self,
        mixer: tuple[NormWeights, PartWeights[Mixer]] | None = None,
        mlp: tuple[NormWeights, PartWeights[Mlp]] | None = None,
    ) -> None:
        super().__init__(*(normed[1] for normed in (mixer, mlp) if normed))
        self._mixer = mixer
        self._mlp = mlp

    def load(self, context: LoadContext) -> _Block:
        mixer = (self._mixer[0].load(context), self._mixer[1].load(context)) if self._mixer else None
        mlp = (self._mlp[0].load(context), self._mlp[1].load(context)) if self._mlp else None
        return _Block(mixer, mlp)


def _check_config(config: Any) -> None:
    if config.mlp_hidden_act != "relu2" or config.mamba_hidden_act != "silu":
        raise UnsupportedError("its activations")
    if config.mlp_bias or config.use_bias or tuple(config.time_step_limit) != (0, math.inf):
        raise UnsupportedError("Nemotron's biases, or limits on the time step")


class NemotronH(Family):
    """Each layer is one of Mamba-2, attention without RoPE, and experts that have no gate."""

    has_extra_layers = True

    def __init__(self, config: Any) -> None:
        _check_config(config)
        self.layer_types = list(config.layers_block_type)
        spec = DecoderSpec(
            family="Nemotron-3",
            depth=len(self.layer_types),
            experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            vocabulary=config.vocab_size,
            context_limit=config.max_position_embeddings,
            dense_layers=layers_where(config, lambda index: self.layer_types[index] != "moe"),
            hidden=config.hidden_size,
            epsilon=config.layer_norm_epsilon,
            tied=config.tie_word_embeddings,
        )
        super().__init__(spec)
        self.mamba = MambaSpec(
            heads=config.mamba_num_heads,
            head_dim=config.mamba_head_dim,
            groups=config.n_groups,
            state_size=config.ssm_state_size,
            taps=config.conv_kernel,
            convolution_bias=config.use_conv_bias,
        )
        head_dim = head_dim_of(config)
        self.attention = AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            rope=_NO_ROTATION,
            scale=head_dim**-0.5,
        )
        routing = Routing(
            top_k=spec.top_k,
            renormalize=config.norm_topk_prob,
            sigmoid=True,
            groups=config.n_group,
            top_groups=config.topk_group,
            scale=config.routed_scaling_factor,
        )
        self.moe = MoeSpec(
            experts=spec.experts,
            intermediate=config.moe_intermediate_size,
            routing=routing,
            names=_NAMES,
            activation=RELU,
            shared_intermediate=config.moe_shared_expert_intermediate_size,
            latent=config.moe_latent_size or 0,
        )
        self.dense_intermediate = config.intermediate_size

    def embedding_names(self, inventory: Inventory) -> tuple[str, str]:
        _, head = super().embedding_names(inventory)
        return f"{inventory.nest}embeddings", head

    def _experts(self, reader: WeightReader, layer: str, index: int) -> tuple[NormWeights, SparseMoeWeights]:
        if reader.inventory.has(f"{layer}.mixer.experts.up_proj"):
            raise UnsupportedError("Nemotron's experts in one tensor")
        return reader.norm(f"{layer}.norm"), SparseMoeWeights(reader, layer, index, self.moe)

    def block(self, reader: WeightReader, layer: str, index: int) -> BlockWeights:
        kind = self.layer_types[index] if index < self.spec.depth else "mtp"
        if kind == "moe":
            return _BlockWeights(mlp=self._experts(reader, layer, index))
        norm = reader.norm(f"{layer}.norm")
        module = f"{layer}.mixer"
        if kind == "mlp":
            mlp = DenseMlpWeights(reader, module, index, self.dense_intermediate, RELU, names=_PROJECTIONS)
            return _BlockWeights(mlp=(norm, mlp))
        if kind == "linear_attention":
            return _BlockWeights((norm, MambaWeights(reader, module, self.mamba)))
        experts = self._experts(reader, f"{layer.removesuffix('0')}1", index) if kind == "mtp" else None
        return _BlockWeights((norm, AttentionWeights(reader, module, self.attention)), experts)

    def output(self, reader: WeightReader, nest: str) -> PartWeights[Output]:
        return FinalNormWeights(reader, f"{nest}norm_f")

    def mtp_names(self, nest: str) -> MtpNames:
        """Its attention is layer 0, and its experts are layer 1."""
        layers = f"{nest.removesuffix('backbone.').removesuffix('model.')}mtp.layers"
        return MtpNames(
            block=f"{layers}.0",
            embedding_norm=f"{layers}.0.enorm",
            hidden_norm=f"{layers}.0.hnorm",
            merge=f"{layers}.0.eh_proj",
            output_norm=f"{layers}.1.final_layernorm",
        )
