"""All that the decoder needs to know of a model. A family fills it in from its transformers config."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from cpu_kernels.matmul import MAX_INPUTS
from hybrid_moe.config import MAX_EXPERTS, MAX_LAYERS, MAX_TOP_K
from hybrid_moe.errors import CheckpointError, quoted

NO_WINDOW = 1 << 30
_FIX = "Use the checkpoint's own config.json."
_LIMITS = {
    "depth": MAX_LAYERS,
    "experts": MAX_EXPERTS,
    "top_k": MAX_TOP_K,
    "head_dim": 256,
    "heads": 1024,
    "kv_heads": 1024,
}
_LIMITS |= {
    "hidden": MAX_INPUTS,
    "inner": MAX_INPUTS,
    "vocabulary": 1 << 22,
    "context_limit": 1 << 30,
    "window": 1 << 30,
}


class Names(NamedTuple):
    """Where a layer keeps its MoE weights."""

    block: str = "mlp"
    router: str = "gate"
    projections: tuple[str, str, str] = "gate_proj", "up_proj", "down_proj"  # of experts stored one by one
    fused: tuple[str, str] = "experts.gate_up_proj", "experts.down_proj"


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What the engine needs to know of any model."""

    family: str
    depth: int
    experts: int
    top_k: int
    vocabulary: int
    context_limit: int
    dense_layers: frozenset[int] = frozenset()  # have no routed experts

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            if type(value := getattr(self, name, 1)) is not int or not 1 <= value <= limit:
                raise CheckpointError(f"config.json gives {name} = {quoted(value)}, outside 1 to {limit}. {_FIX}")
        if self.top_k > self.experts:
            raise CheckpointError(f"config.json picks {self.top_k} of only {self.experts} experts. {_FIX}")


@dataclass(frozen=True, kw_only=True)
class Spec(Outline):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    tied: bool
    inner: int
    attention_scale: float
    renormalize: bool = True
    names: Names = Names()  # noqa: RUF009 - a tuple
    window: int = NO_WINDOW
    qk_norm: bool = False
    attention_bias: bool = False
    dense_inner: int = 0  # of the one MLP of a dense layer
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads or self.heads // self.kv_heads > 64 or self.head_dim % 2:
            raise CheckpointError(
                f"{self.heads} heads of size {self.head_dim} on {self.kv_heads} key-value heads cannot run: a "
                "key-value "
                f"head serves 1 to 64 whole heads, of an even size. {_FIX}"
            )
        scales = self.epsilon, self.attention_scale, self.embedding_scale, self.residual_scale, self.logits_scale
        if not all(math.isfinite(scale) for scale in scales):
            raise CheckpointError(f"config.json has a multiplier or an epsilon that is not finite. {_FIX}")
        if len(self.dense_layers) == self.depth:
            raise CheckpointError("This is a dense model: none of its layers has experts. Use an MoE checkpoint.")


def common_fields(config: Any) -> dict[str, Any]:
    """The fields of a Spec that all families' configs give in the same way."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return {
        "depth": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads or config.num_attention_heads,
        "head_dim": head_dim,
        "vocabulary": config.vocab_size,
        "context_limit": config.max_position_embeddings,
        "epsilon": config.rms_norm_eps,
        "tied": config.tie_word_embeddings,
        "experts": config.num_local_experts,
        "top_k": config.num_experts_per_tok,
        "inner": config.intermediate_size,
        "attention_scale": abs(head_dim) ** -0.5,
    }
