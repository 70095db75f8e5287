"""The MoE layer in plain PyTorch. Every backend is tested against these functions."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The int32 ids and float32 weights [tokens, top_k] of the largest softmax shares of logits [tokens, experts]."""
    weights, ids = logits.float().softmax(-1).topk(top_k)
    return ids.int(), weights / weights.sum(-1, keepdim=True) if renormalize else weights


def routed_experts(
    x: Tensor, ids: Tensor, weights: Tensor, matrices: Callable[[int], tuple[Tensor, Tensor, Tensor]]
) -> Tensor:
    """The weighted sum of each token's experts, in float32 or wider. An id of -1 adds nothing.

    x         [tokens, hidden]
    matrices  gives an expert's gate [inner, hidden], up [inner, hidden] and down [hidden, inner], in x's type
    """
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in ids[ids >= 0].unique().tolist():
        gate, up, down = matrices(expert)
        tokens, choices = torch.where(ids == expert)
        result = (silu(x[tokens] @ gate.T) * (x[tokens] @ up.T)) @ down.T
        out.index_add_(0, tokens, result.to(out.dtype) * weights[tokens, choices, None])
    return out
