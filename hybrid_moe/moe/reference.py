"""The MoE layer in plain PyTorch. Every backend is tested against these functions."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from cpu_kernels.layout import BLOCK, PANEL, ExpertLayout, Layout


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


def unpack(layout: Layout, panels: Tensor, dtype: torch.dtype) -> Tensor:
    """The weights [outputs, inputs] of packed uint8 panels [layout.panels, layout.panel_bytes]."""
    form, words = layout.format, panels[:, layout.scale_bytes :].view(torch.int32).unflatten(1, (-1, PANEL))
    words = words.transpose(1, 2).reshape(-1, layout.blocks * form.bits).contiguous()
    if form.quantized:
        word, bit = torch.tensor([form.position(index) for index in range(BLOCK)], device=panels.device).T
        codes = words.unflatten(1, (-1, form.bits))[:, :, word] >> bit.int() & 2**form.bits - 1
        scales = panels[:, : layout.scale_bytes].view(getattr(torch, form.scale)).unflatten(1, (-1, PANEL))
        scales = scales.transpose(1, 2).flatten(0, 1).repeat_interleave(layout.group_blocks, 1)[:, : layout.blocks]
        values = ((codes - 2 ** (form.bits - 1)) * scales[:, :, None].float()).flatten(1)
    else:
        values = words.view(getattr(torch, form.element))
    return values[: layout.outputs, : layout.inputs].to(dtype)


def unpack_expert(layout: ExpertLayout, packed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    gate, up = packed[: layout.down_offset].view(layout.up.panels, 2, -1).unbind(1)
    down = packed[layout.down_offset :].view(layout.down.panels, -1)
    return unpack(layout.up, gate, dtype), unpack(layout.up, up, dtype), unpack(layout.down, down, dtype)
