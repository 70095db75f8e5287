"""The MoE layer in plain PyTorch. Every backend is tested against these functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from cpu_kernels.layout import BLOCK, PANEL, SWIGLU, Activation, ExpertLayout, Layout
from cpu_kernels.routing import Routing
from hybrid_moe.checkpoint.matrix import dequantize, scale_type
from hybrid_moe.checkpoint.unpacking import unpack_composite

Weights = tuple[Tensor, Tensor | None]  # [outputs, inputs], and the bias


def route(logits: Tensor, routing: Routing, correction: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The int32 ids and float32 weights [tokens, top_k], from logits [tokens, experts]."""
    probabilities = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(-1)
    if routing.root_softplus:
        probabilities = torch.nn.functional.softplus(logits.float()).sqrt()
    scores = probabilities if correction is None else probabilities + correction
    by_group = scores.unflatten(1, (routing.groups, -1))
    if routing.top_groups < routing.groups:
        group_scores = by_group.topk(2 if routing.sigmoid else 1).values.sum(2)
        group_ranks = group_scores.argsort(descending=True).argsort()
        by_group = by_group.masked_fill(group_ranks[:, :, None] >= routing.top_groups, -torch.inf)
    ids = by_group.flatten(1).topk(routing.top_k).indices
    weights = probabilities.gather(1, ids)
    total = weights.sum(-1, keepdim=True) + 1e-20 if routing.renormalize else 1
    return ids.int(), weights * routing.scale / total


def activate(kind: Activation, gate: Tensor, up: Tensor) -> Tensor:
    largest = torch.finfo(gate.dtype).max
    gate = gate.clamp(max=min(largest, kind.gate_limit))
    opening = torch.special.ndtr(gate) if kind.normal else torch.sigmoid(gate * (kind.slope + kind.cubic * gate * gate))
    if kind.gate_cap:
        gate = kind.gate_cap * torch.tanh(gate / kind.gate_cap)
        up = kind.up_cap * torch.tanh(up / kind.up_cap)
    activated = (gate * opening).clamp(max=min(largest, kind.limit))
    up_limit = min(largest, kind.up_limit)
    return activated * (up.clamp(-up_limit, up_limit) + kind.up_offset)


def routed_experts(
    x: Tensor, ids: Tensor, weights: Tensor, matrices: Callable[[int], Sequence[Any]], activation: Activation = SWIGLU
) -> Tensor:
    """The weighted sum of each token's experts, in float32 or wider. An id of -1 adds nothing.

    x         [tokens, hidden]
    matrices  gives an expert's gate and up [intermediate, hidden] and down [hidden, intermediate], in x's type. Each
              is a tensor, or a pair of it and its bias
    """
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in ids[ids >= 0].unique().tolist():
        gate, up, down = (part if isinstance(part, tuple) else (part,) for part in matrices(expert))
        tokens, choices = torch.where(ids == expert)
        gates = linear(x[tokens], *gate).to(out.dtype)
        ups = linear(x[tokens], *up).to(out.dtype)
        intermediate = activate(activation, gates, ups).to(x.dtype)
        results = linear(intermediate, *down).to(out.dtype)
        out.index_add_(0, tokens, results * weights[tokens, choices, None])
    return out


def _by_output(panels: Tensor, dtype: torch.dtype) -> Tensor:
    """[outputs, items] from uint8 [panels, ...] that holds items of 32 outputs each."""
    return panels.contiguous().view(dtype).view(len(panels), -1, PANEL).transpose(1, 2).flatten(0, 1).contiguous()


def unpack_codes(layout: Layout, panels: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, float32 scales and zero points, as `dequantize` takes them, from uint8 [panels, layout.panel_bytes]."""
    form = layout.format
    words = _by_output(panels[:, layout.words_offset : layout.factors_offset], torch.int32)
    word, bit = torch.tensor([form.position(index) for index in range(BLOCK)], device=panels.device).T
    codes = (words.unflatten(1, (-1, form.bits))[:, :, word] >> bit.int() & 2**form.bits - 1).flatten(1).byte()
    groups = panels[:, : layout.groups * form.group_bytes].unflatten(1, (layout.groups, -1))
    scales = _by_output(groups[:, :, : PANEL * form.scale_bytes], scale_type(form)).float()
    if form.factored:
        scales *= _by_output(panels[:, layout.factors_offset : layout.biases_offset], torch.float32)
    return codes, scales, _by_output(groups[:, :, -PANEL:], torch.uint8) if form.zeros else None


def _unpack(layout: Layout, panels: Tensor, order: Tensor, dtype: torch.dtype) -> Weights:
    if layout.format.composite:
        values = unpack_composite(layout, panels)
    elif layout.format.quantized:
        values = dequantize(layout.format, *unpack_codes(layout, panels))
    else:
        values = _by_output(panels[:, : layout.factors_offset], torch.int32).view(getattr(torch, layout.format.element))
    columns = order[: layout.order_bytes].view(torch.int32).argsort() if layout.format.ordered else slice(layout.inputs)
    bias = _by_output(panels[:, layout.biases_offset :], torch.float32)[: layout.outputs, 0] if layout.biased else None
    return values[: layout.outputs, columns].to(dtype), None if bias is None else bias.to(dtype)


def unpack_matrix(layout: Layout, packed: Tensor, dtype: torch.dtype) -> Weights:
    return _unpack(layout, packed[: layout.order_offset].view(layout.panels, -1), packed[layout.order_offset :], dtype)


def unpack_update(packed: Tensor, rank: int, outputs: int, inputs: int) -> Tensor:
    """B times A, in float32."""
    values = packed.view(torch.bfloat16).float()
    padded_inputs = inputs + -inputs % BLOCK
    lora_a = values[: rank * padded_inputs].view(rank, -1)[:, :inputs]
    lora_b = values[rank * padded_inputs :].view(rank, -1)[:, :outputs].T
    return lora_b @ lora_a


def unpack_expert(layout: ExpertLayout, packed: Tensor, dtype: torch.dtype, adapter: int = -1) -> list[Weights]:
    pairs = packed[: layout.down_offset].view(layout.up.panels, layout.pair_bytes)
    up = _unpack(layout.up, pairs[:, layout.gate_panel_bytes :], packed[layout.up_order_offset :], dtype)
    gate = up
    if layout.gated:
        gate = _unpack(layout.gate, pairs[:, : layout.gate_panel_bytes], packed[layout.order_offset :], dtype)
    down = unpack_matrix(layout.down, packed[layout.down_offset :], dtype)
    if adapter < 0:
        return [gate, up, down]
    updates = packed[layout.updates_offset :].view(layout.adapters, 3, -1)[adapter]
    return [
        (weight + unpack_update(update, layout.rank, *weight.shape).to(dtype), bias)
        for (weight, bias), update in zip((gate, up, down), updates, strict=True)
    ]
