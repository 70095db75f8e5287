"""The time that a token should take, from bytes and bandwidths, at a short context."""

from dataclasses import dataclass

import numpy as np

from hybrid_moe.placement.budget import Needs, Plan
from hybrid_moe.placement.profile import Picks, hit_rate

# From an H100 beside a Sapphire Rapids Xeon.
CPU_EFFICIENCY, _GPU_EFFICIENCY = 0.9, 0.8  # shares of a plain read that the kernels reach
_LAYER_SECONDS, _TOKEN_SECONDS = 30e-6, 550e-6  # small kernels and the hand-off; sampling and the launch


@dataclass(frozen=True)
class Rates:
    """Bytes a second."""

    cpu_experts: float
    dense: float  # with a GPU, a plain read of its memory


def seconds_per_token(needs: Needs, plan: Plan, top_k: int, picks: Picks | None, rates: Rates, gpu: bool) -> float:
    """Without `picks`, every expert is as likely as any other."""
    near = rates.dense * (_GPU_EFFICIENCY if gpu else 1)
    seconds = _TOKEN_SECONDS + needs.depth * _LAYER_SECONDS + needs.dense / near
    for layer, (experts, nbytes, _) in needs.layers.items():
        hits = hit_rate({layer: picks[layer] if picks else np.ones(experts)}, plan.on_gpu)
        seconds += top_k * nbytes * max(hits / near, (1 - hits) / rates.cpu_experts)
    return seconds
