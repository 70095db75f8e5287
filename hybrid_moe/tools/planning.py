"""Where a model would go and how fast it would run, without loading it."""

from dataclasses import dataclass, replace

from hybrid_moe.config import Config
from hybrid_moe.errors import ConfigError
from hybrid_moe.loader.inspection import CheckpointInfo, inspect_checkpoint
from hybrid_moe.loader.profile_file import chosen_profile
from hybrid_moe.loader.rank_plan import RankPlan, plan_rank
from hybrid_moe.loader.report import describe, describe_pictures
from hybrid_moe.models.decoder_weights import DecoderWeights
from hybrid_moe.placement import speed
from hybrid_moe.placement.budget import Plan
from hybrid_moe.placement.profile import Picks
from hybrid_moe.placement.ranks import RankInfo
from hybrid_moe.placement.speed import CpuRates, GpuRates, Workload
from hybrid_moe.tools.machine import Machine, Target
from hybrid_moe.tools.rates import expert_parameters

_PROMPT_TOKENS = 512, 8192  # an agent's turn, and a long prompt


@dataclass(frozen=True)
class Outlook:
    """What `plan` prints."""

    placement: list[str]  # as start-up would print it
    plan: Plan  # of rank 0
    gpu: bool
    tokens_per_second: float  # of decode, if the expert cache gains nothing
    cached_tokens_per_second: float | None  # if picks repeat as in real text. None with no expert cache
    prefill_seconds: dict[int, float]  # by the prompt's tokens. Empty for several ranks
    basis: list[str]  # what these figures rest on


def _rank_infos(config: Config, hosts: int) -> list[RankInfo | None]:
    if config.ranks % hosts:
        raise ConfigError(f"{config.ranks} ranks cannot be shared evenly among {hosts} hosts. Change --hosts.")
    if config.ranks == 1:
        return [None]
    per_host = config.ranks // hosts
    return [
        RankInfo(rank, config.ranks, rank // per_host, hosts, local_rank=rank % per_host, local_ranks=per_host)
        for rank in range(config.ranks)
    ]


def plan_ranks(config: Config, model: CheckpointInfo, target: Target, hosts: int = 1) -> list[RankPlan]:
    """Each rank's plan. Raises the error that loading would, if the model does not fit."""
    profile = chosen_profile(config, model.model_weights.spec)
    rank_plans = []
    for rank_info in _rank_infos(config, hosts):
        rank_model = (
            inspect_checkpoint(config, rank_info=rank_info, estimate=True) if config.tensor_parallel > 1 else model
        )
        rank_plans.append(plan_rank(config, rank_model.model_weights, target.hardware, profile, rank_info, target.plan))
    return rank_plans


def _placement_lines(config: Config, model: CheckpointInfo, target: Target, rank_plans: list[RankPlan]) -> list[str]:
    graph = config.cuda_graph and config.expert_parallel == 1
    lines = []
    for rank, rank_plan in enumerate(rank_plans):
        title, *devices = describe(model.model_weights, target.hardware, target.gpu_label, rank_plan, graph)
        if rank == 0:
            lines.append(title)
        lines += [f"Rank {rank}: {line}" for line in devices] if config.ranks > 1 else devices
    encoder = model.picture_encoder(config.ranks)
    if encoder:
        lines.append(describe_pictures(encoder, rank_plans[0].plan))
    return lines


def _decode_seconds_on_ranks(
    config: Config,
    workload: Workload,
    hidden: int,
    rank_plans: list[RankPlan],
    picks: Picks | None,
    machine: Machine,
    cpu: CpuRates,
    gpu: GpuRates | None,
) -> float:
    """As one rank would take with the GPU experts of all and the RAM of every host, and then the messages."""
    needs = workload.needs
    on_any_gpu: dict[int, set[int]] = {layer: set() for layer in needs.layers}
    for rank_plan in rank_plans:
        for layer, experts in rank_plan.plan.on_gpu.items():
            if config.expert_parallel > 1:
                experts = tuple(rank_plan.ids[layer][place] for place in experts)
            on_any_gpu[layer].update(experts)
    plan = replace(rank_plans[0].plan, on_gpu={layer: tuple(experts) for layer, experts in on_any_gpu.items()})
    all_hosts = replace(cpu, expert_bytes=cpu.expert_bytes * speed.hosts_at_once(workload.top_k, machine.hosts))
    seconds = speed.decode_seconds(workload, speed.placed_hit_rates(needs, plan, picks), all_hosts, gpu)
    link = speed.Network(machine.link_latency, machine.link_bandwidth)
    if config.expert_parallel > 1:
        return seconds + speed.expert_parallel_seconds(needs, hidden, config.ranks, link)
    graph = config.cuda_graph and gpu is not None
    return seconds + speed.tensor_parallel_seconds(needs.depth, hidden, config.ranks, link, graph)


def outlook(config: Config, model: CheckpointInfo, machine: Machine) -> Outlook:
    """Raises the error that loading would, if the model does not fit."""
    weights = model.model_weights
    top_k = weights.spec.top_k
    target = Target(machine, config)
    rank_plans = plan_ranks(config, model, target, machine.hosts)
    plan = rank_plans[0].plan
    placement = _placement_lines(config, model, target, rank_plans)

    layout = weights.layouts[0]
    dense_format = weights.dense[0].kept if weights.dense else layout.up_format
    cpu, cpu_basis = target.cpu_rates(layout, dense_format, top_k)
    gpu, gpu_basis = target.gpu_rates()
    basis = cpu_basis + gpu_basis
    profile = chosen_profile(config, weights.spec)
    picks = profile.picks if profile and profile.counted else None
    if plan.gpu_experts:
        basis.append("experts are picked as in the profile" if picks else "all experts are picked equally often")
    if not isinstance(weights, DecoderWeights):
        basis.append("Python takes no time; on this slower path it takes some, so these are upper bounds")

    workload = Workload(
        needs=replace(rank_plans[0].needs, layers=weights.sizes),
        top_k=top_k,
        expert_parameters=expert_parameters(layout),
        dense_parameters=sum(matrix.stored.outputs * matrix.stored.inputs for matrix in weights.dense),
        streams=weights.spec.streams if isinstance(weights, DecoderWeights) else 1,
        prefetches=isinstance(weights, DecoderWeights) and config.ranks == 1,
    )
    if config.ranks > 1:
        basis.append(f"a message between ranks takes {1e6 * machine.link_latency:g} µs")
        basis.append(f"their link carries {machine.link_bandwidth / 1e9:g} GB/s")
        seconds = _decode_seconds_on_ranks(config, workload, layout.hidden, rank_plans, picks, machine, cpu, gpu)
        return Outlook(placement, plan, gpu is not None, 1 / seconds, None, {}, basis)

    hit_rates = speed.placed_hit_rates(workload.needs, plan, picks)
    decode_speed = 1 / speed.decode_seconds(workload, hit_rates, cpu, gpu)
    cached_speed = None
    if plan.cached:
        cached_speed = 1 / speed.decode_seconds(workload, speed.cached_hit_rates(workload, plan, hit_rates), cpu, gpu)
    prompts = sorted({min(tokens, plan.context) for tokens in _PROMPT_TOKENS})
    prefill = {tokens: speed.prefill_seconds(workload, plan, tokens, cpu, gpu) for tokens in prompts}
    return Outlook(placement, plan, gpu is not None, decode_speed, cached_speed, prefill, basis)
