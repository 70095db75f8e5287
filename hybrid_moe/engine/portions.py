"""What each rank holds, and where: for loading, and for `plan`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from hybrid_moe.checkpoint.matrix import Expert
from hybrid_moe.checkpoint.slicing import slice_expert
from hybrid_moe.config import Config, Share
from hybrid_moe.errors import ConfigError
from hybrid_moe.models.design import Design
from hybrid_moe.models.native import Native
from hybrid_moe.moe.hardware import Hardware
from hybrid_moe.placement.budget import Layer, Needs, Plan, adapt, check_ram, resolved_shares
from hybrid_moe.placement.profile import Profile, follow
from hybrid_moe.placement.ranks import Seat, balance

Planner = Callable[[Config, Needs], Plan]


@dataclass(frozen=True)
class Portion:
    """All by layer."""

    needs: Needs
    plan: Plan
    experts: dict[int, list[Expert]]  # whole ones, which the plan places
    ids: dict[int, list[int]] = field(default_factory=dict)  # theirs in the model, if they are not all
    held: dict[int, list[list[int]]] = field(default_factory=dict)  # expert parallel: those of each rank
    slices: dict[int, dict[int, Expert]] = field(default_factory=dict)  # tensor parallel: of GPU experts, by id


def _own_share(share: Share, own: list[int], seat: Seat) -> Share:
    """A count is of the whole layer."""
    if isinstance(share, tuple):
        return tuple(index for index, expert in enumerate(own) if expert in share)
    return min(len(own), (share + seat.ranks - 1 - seat.rank) // seat.ranks) if isinstance(share, int) else share


def _expert_parallel(
    config: Config, design: Design, needs: Needs, profile: Profile | None, seat: Seat, planner: Planner
) -> Portion:
    resolved_shares(config, needs)  # for its errors
    picks = profile.picks if profile else dict.fromkeys(design.experts, np.ones(design.spec.experts))
    held = {layer: balance(counts, seat.ranks, config.redundant_experts) for layer, counts in picks.items()}
    ids = {layer: ranks[seat.rank] for layer, ranks in held.items()}
    shares = {i: _own_share(config.layers.get(i, config.num_gpu_experts), own, seat) for i, own in ids.items()}
    needs = replace(needs, layers={i: needs.layers[i]._replace(experts=len(own)) for i, own in ids.items()})
    needs = replace(needs, dense=0, embedding=0, kv_per_token=0, state=0) if seat.rank else needs
    experts = {layer: [design.experts[layer][expert] for expert in own] for layer, own in ids.items()}
    return Portion(needs, planner(replace(config, layers=shares), needs), experts, ids, held)


def _tensor_parallel(
    config: Config, design: Design, needs: Needs, profile: Profile | None, seat: Seat, planner: Planner
) -> Portion:
    """Every rank must be given the same memory, so that all choose the same experts."""
    parts = {
        i: [slice_expert(own[0], r, seat.ranks).layout.nbytes for r in range(seat.ranks)]
        for i, own in design.experts.items()
    }
    needs = replace(needs, layers={i: Layer(design.spec.experts, max(sizes)) for i, sizes in parts.items()})
    plan = follow(profile, config, needs, planner(config, needs))
    slices = {
        i: {e: slice_expert(design.experts[i][e], seat.rank, seat.ranks) for e in own} for i, own in plan.on_gpu.items()
    }
    left = {layer: sorted(set(range(design.spec.experts)) - set(own)) for layer, own in plan.on_gpu.items()}
    ids = {layer: own[seat.host :: seat.hosts] * (seat.local_rank == 0) for layer, own in left.items()}
    nbytes = sum(len(own) * design.experts[layer][0].layout.nbytes for layer, own in ids.items())
    check_ram(config, nbytes, plan.cpu_experts + int(min(plan.spare_ram, 1 << 60)), "more GPU experts")
    experts = {layer: [design.experts[layer][expert] for expert in own] for layer, own in ids.items()}
    return Portion(needs, replace(plan, cpu_experts=nbytes, spare_ram=math.inf), experts, ids, slices=slices)


def portion(
    config: Config, design: Design, hardware: Hardware, profile: Profile | None, seat: Seat | None, planner: Planner
) -> Portion:
    needs = design.needs(hardware)
    if seat is None:
        plan = adapt(config, needs, follow(profile, config, needs, planner(config, needs)))
        return Portion(needs, plan, {layer: list(experts) for layer, experts in design.experts.items()})
    if not isinstance(design, Native):
        raise ConfigError(
            f"{design.spec.family} takes the slower path, which runs on one rank. Use no parallel setting."
        )
    if config.placement == "adaptive":
        raise ConfigError("placement: adaptive runs on one rank. Use auto, static or profile.")
    return (_expert_parallel if config.expert_parallel > 1 else _tensor_parallel)(
        config, design, needs, profile, seat, planner
    )
