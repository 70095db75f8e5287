"""Where a model would go and how fast it would run, on this machine or on one that is only described."""

from dataclasses import dataclass, replace

import torch

from cpu_kernels import topology
from hybrid_moe.config import Config
from hybrid_moe.engine import rates
from hybrid_moe.engine.profile_file import chosen_profile
from hybrid_moe.engine.report import describe
from hybrid_moe.engine.survey import Survey
from hybrid_moe.errors import ConfigError, size
from hybrid_moe.models.native import Native
from hybrid_moe.moe.hardware import Hardware, with_workers
from hybrid_moe.moe.support import why_no_gpu
from hybrid_moe.placement.budget import Plan, adapt, plan_for_cpu, plan_for_gpu
from hybrid_moe.placement.profile import follow
from hybrid_moe.placement.speed import CPU_EFFICIENCY, Rates, seconds_per_token

_USUAL_GPU_BANDWIDTH = 900e9  # of a 24 GB consumer card


@dataclass(frozen=True)
class Machine:
    """What is None is taken from this one. Bandwidths are of plain reads, in bytes a second."""

    ram: int | None = None
    ram_bandwidth: float | None = None
    gpu_bandwidth: float | None = None
    measure_again: bool = False


@dataclass(frozen=True)
class Outlook:
    placement: list[str]  # as start-up would print it
    plan: Plan
    gpu: bool
    tokens_per_second: float
    basis: list[str]  # what that figure rests on


def _rates(model: Survey, hardware: Hardware, machine: Machine, present: bool) -> tuple[Rates, list[str]]:
    design, top_k, again = model.design, model.design.spec.top_k, machine.measure_again
    layout = design.experts[min(design.experts)][0].layout
    form = design.dense[0].kept if design.dense else layout.up_format
    if machine.ram_bandwidth:
        experts = dense = CPU_EFFICIENCY * machine.ram_bandwidth
        basis = [f"RAM reads at {machine.ram_bandwidth / 1e9:g} GB/s, as given, and the CPU keeps up with it"]
    else:
        experts = dense = rates.cpu_rate(hardware, layout, top_k, again)
        basis = [f"CPU experts read {experts / 1e9:.1f} GB/s, as measured here"]
        if not hardware.gpu:
            dense = rates.cpu_rate(hardware, replace(layout, up_format=form, down_format=form), top_k, again)
    if hardware.gpu:
        dense = machine.gpu_bandwidth or (rates.gpu_rate(again) if present else _USUAL_GPU_BANDWIDTH)
        own = "as measured here" if present else "which is a guess: give --gpu-bandwidth"
        basis.append(f"GPU memory reads at {dense / 1e9:.0f} GB/s, {'as given' if machine.gpu_bandwidth else own}")
    return Rates(experts, dense), basis


def outlook(config: Config, model: Survey, machine: Machine) -> Outlook:
    """Raises the error that loading would, if the model does not fit."""
    present, stated = config.device != "cpu" and why_no_gpu() is None, isinstance(config.gpu_memory, int)
    gpu, spec = present or (stated and config.device != "cpu"), model.design.spec
    if not gpu and (config.device == "cuda" or (machine.gpu_bandwidth and config.device != "cpu")):
        raise ConfigError("There is no GPU here, so its size is not known. State it, as in --gpu-memory 24GiB.")
    hardware = with_workers(config, torch.device("cuda" if gpu else "cpu"), "triton" if gpu else "cpu")
    needs, profile = model.design.needs(hardware), chosen_profile(config, spec)
    ram, card = machine.ram or topology.available_ram(), ""
    if gpu:
        budget = int(config.gpu_memory) if stated else torch.cuda.mem_get_info()[0]
        card = f"within {size(budget)}" if stated else torch.cuda.get_device_name()
        plan = plan_for_gpu(config, needs, budget, ram)
    else:
        plan = plan_for_cpu(config, needs, ram, stand_in=False)
    plan = adapt(config, needs, follow(profile, config, needs, plan))
    picks = profile.picks if profile and profile.counted else None
    speeds, basis = _rates(model, hardware, machine, present)
    if plan.gpu_experts:
        basis.append("experts are picked as in the profile" if picks else "all experts are picked equally often")
    if plan.cached:
        basis.append("picks never repeat; in real text they do, and the expert cache makes it faster than this")
    if not isinstance(model.design, Native):
        basis.append("Python took no time; on this slower path it takes some, so this is an upper bound")
    speed = 1 / seconds_per_token(needs, plan, spec.top_k, picks, speeds, gpu)
    return Outlook(describe(model.design, hardware, card, needs, plan, config.cuda_graph), plan, gpu, speed, basis)
