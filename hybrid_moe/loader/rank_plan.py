"""The second step of a load, and all of `plan`: what each rank holds, and on which device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from hybrid_moe.backends.hardware import Hardware
from hybrid_moe.checkpoint.matrix import Expert
from hybrid_moe.checkpoint.slicing import slice_expert
from hybrid_moe.config import Config, GpuExpertSetting
from hybrid_moe.errors import ConfigError
from hybrid_moe.models.decoder_weights import DecoderWeights
from hybrid_moe.models.weights import ModelWeights
from hybrid_moe.placement.budget import LayerSize, MemoryNeeds, Plan, adapt, check_ram, resolved_shares
from hybrid_moe.placement.profile import Profile, follow
from hybrid_moe.placement.ranks import RankInfo, balance

Planner = Callable[[Config, MemoryNeeds], Plan]  # shares out the memory of this machine, or of one that is described


@dataclass(frozen=True)
class RankPlan:
    """One rank's part of a model. Each dict is by layer."""

    needs: MemoryNeeds
    plan: Plan
    experts: dict[int, list[Expert]]  # whole ones, which the plan places
    ids: dict[int, list[int]] = field(default_factory=dict)  # the model's ids of those, with several ranks
    held: dict[int, list[list[int]]] = field(default_factory=dict)  # expert parallel: the ids of each rank
    slices: dict[int, dict[int, Expert]] = field(default_factory=dict)  # tensor parallel: of GPU experts, by id


def _experts_with_ids(weights: ModelWeights, ids: dict[int, list[int]]) -> dict[int, list[Expert]]:
    return {layer: [weights.experts[layer][expert] for expert in ids[layer]] for layer in ids}


def _local_setting(setting: GpuExpertSetting, ids: list[int], rank_info: RankInfo) -> GpuExpertSetting:
    """A layer's `num_gpu_experts` or `gpu_experts`, for a rank that holds only `ids`. A count is of all ranks."""
    if isinstance(setting, tuple):
        return tuple(index for index, expert in enumerate(ids) if expert in setting)
    if isinstance(setting, int):
        dealt_to_this_rank = len(range(rank_info.rank, setting, rank_info.ranks))
        return min(len(ids), dealt_to_this_rank)
    return setting


def _expert_parallel(
    config: Config,
    weights: ModelWeights,
    needs: MemoryNeeds,
    profile: Profile | None,
    rank_info: RankInfo,
    planner: Planner,
) -> RankPlan:
    resolved_shares(config, needs)  # for its errors
    picks = profile.picks if profile else dict.fromkeys(weights.experts, np.ones(weights.spec.experts))
    held = {layer: balance(counts, rank_info.ranks, config.redundant_experts) for layer, counts in picks.items()}
    ids = {layer: by_rank[rank_info.rank] for layer, by_rank in held.items()}
    settings = {
        layer: _local_setting(config.layers.get(layer, config.num_gpu_experts), ids[layer], rank_info) for layer in ids
    }
    needs = replace(needs, layers={layer: needs.layers[layer]._replace(experts=len(ids[layer])) for layer in ids})
    if rank_info.rank:  # it holds nothing but experts
        needs = replace(needs, dense=0, embedding=0, kv_per_token=0, state=0, window=0, window_per_token=0)
    plan = planner(replace(config, layers=settings), needs)
    return RankPlan(needs, plan, _experts_with_ids(weights, ids), ids, held)


def _tensor_parallel(
    config: Config,
    weights: ModelWeights,
    needs: MemoryNeeds,
    profile: Profile | None,
    rank_info: RankInfo,
    planner: Planner,
) -> RankPlan:
    """Every rank must be given the same memory, so that all choose the same experts."""
    sizes = {}
    for layer, experts in weights.experts.items():
        largest = max(slice_expert(experts[0], rank, rank_info.ranks).layout.nbytes for rank in range(rank_info.ranks))
        sizes[layer] = LayerSize(weights.spec.experts, largest)
    needs = replace(needs, layers=sizes)
    plan = follow(profile, config, needs, planner(config, needs))

    slices = {}
    ids = {}
    for layer, on_gpu in plan.on_gpu.items():
        experts = weights.experts[layer]
        slices[layer] = {expert: slice_expert(experts[expert], rank_info.rank, rank_info.ranks) for expert in on_gpu}
        # The experts in RAM stay whole, and are dealt to the first rank of each host.
        in_ram = sorted(set(range(weights.spec.experts)) - set(on_gpu))
        ids[layer] = in_ram[rank_info.host :: rank_info.hosts] if rank_info.local_rank == 0 else []

    nbytes = sum(len(ids[layer]) * weights.experts[layer][0].layout.nbytes for layer in ids)
    room = plan.cpu_experts + int(min(plan.spare_ram, 1 << 60))  # which may be infinite
    check_ram(config, nbytes, room, "more GPU experts")
    plan = replace(plan, cpu_experts=nbytes, spare_ram=math.inf)
    return RankPlan(needs, plan, _experts_with_ids(weights, ids), ids, slices=slices)


def plan_rank(
    config: Config,
    weights: ModelWeights,
    hardware: Hardware,
    profile: Profile | None,
    rank_info: RankInfo | None,
    planner: Planner,
) -> RankPlan:
    """`rank_info` is None for a model on one rank."""
    needs = weights.needs(hardware)
    if rank_info is None:
        plan = planner(config, needs)
        plan = follow(profile, config, needs, plan)
        plan = adapt(config, needs, plan)
        return RankPlan(needs, plan, {layer: list(experts) for layer, experts in weights.experts.items()})
    if not isinstance(weights, DecoderWeights):
        raise ConfigError(
            f"{weights.spec.family} takes the slower path, which runs on one rank. Use no parallel setting."
        )
    if config.placement == "adaptive":
        raise ConfigError("placement: adaptive runs on one rank. Use auto, static or profile.")
    if config.expert_parallel > 1:
        return _expert_parallel(config, weights, needs, profile, rank_info, planner)
    return _tensor_parallel(config, weights, needs, profile, rank_info, planner)
