"""Random weights in every packed format, with the float values that they stand for."""

import numpy as np
import torch

from cpu_kernels.layout import ExpertLayout, Format
from cpu_kernels.packing import pack

FORMATS = [
    Format("int4", 32),
    Format("int4", 128),
    Format("int4", 0, "float32"),
    Format("int8", 128, "float16"),
    Format("int8", 32),
    Format("int8"),
    Format("bfloat16"),
    Format("float16"),
    Format("float32"),
]


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


def random_matrix(rng, layout, target=None, every=1):
    """Packed bytes, and the same matrix in float64."""
    form, shape = layout.format, (layout.outputs, layout.inputs)
    target = np.zeros(layout.nbytes, np.uint8) if target is None else target
    if not form.quantized:
        values = (torch.randn(shape, generator=rng) / layout.inputs**0.5).to(getattr(torch, form.element))
        pack(layout, as_bytes(values), None, target, every=every)
        return target, values.double()
    half = 2 ** (form.bits - 1)
    codes = torch.randint(2 * half, shape, generator=rng, dtype=torch.uint8)
    signs = torch.randint(2, (layout.outputs, layout.groups), generator=rng) * 2 - 1
    scales = (torch.rand(signs.shape, generator=rng) + 1) * signs / half / layout.inputs**0.5
    scales = scales.to(getattr(torch, form.scale))
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if form.bits == 4 else codes
    pack(layout, as_bytes(stored), as_bytes(scales), target, every=every)
    spread = scales.double().repeat_interleave(32 * layout.group_blocks, dim=1)[:, : layout.inputs]
    return target, (codes.double() - half) * spread


def random_experts(rng, count, hidden, inner, form):
    """The layout, packed experts [count, bytes], and gate, up and down weights in float64."""
    layout = ExpertLayout(hidden, inner, form, form)
    packed, matrices = np.zeros((count, layout.nbytes), np.uint8), []
    for blob in packed:
        _, gate = random_matrix(rng, layout.up, blob, every=2)
        _, up = random_matrix(rng, layout.up, blob[layout.up.panel_bytes :], every=2)
        _, down = random_matrix(rng, layout.down, blob[layout.down_offset :])
        matrices.append((gate, up, down))
    return layout, packed, [torch.stack(stack) for stack in zip(*matrices, strict=True)]


def random_batch(rng, tokens, hidden, experts, top_k):
    ids = torch.rand(tokens, experts, generator=rng).topk(top_k).indices.int()
    return torch.randn(tokens, hidden, generator=rng), ids, torch.rand(tokens, top_k, generator=rng) + 0.1


def row_error(found, expected):
    """Of the worst row, since a mean would hide one wrong token. NaN stays NaN and fails any comparison."""
    found, expected = torch.as_tensor(found).cpu().double(), expected.cpu().double()
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max().item()
