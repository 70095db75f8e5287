"""From a config to a running model. All that can fail quickly comes before the download and the load."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch

from hybrid_moe.config import Config, read_config
from hybrid_moe.distributed.world import World
from hybrid_moe.engine import building, ranks
from hybrid_moe.engine.model import Model
from hybrid_moe.engine.paged import PagedRunner
from hybrid_moe.engine.portions import Portion, portion
from hybrid_moe.engine.profile_file import check_origin, chosen_profile
from hybrid_moe.engine.report import describe
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.session import Session
from hybrid_moe.engine.survey import Survey, survey, survey_synthetic
from hybrid_moe.engine.text import Prompt, required
from hybrid_moe.errors import ConfigError, size
from hybrid_moe.logs import show_logs
from hybrid_moe.models.native import Native
from hybrid_moe.moe.hardware import Hardware, choose_hardware
from hybrid_moe.moe.spread import serve_experts
from hybrid_moe.placement.profile import Profile

log = logging.getLogger(__name__)


def _arrange(
    config: Config,
    hardware: Hardware,
    model: Survey,
    profile: Profile | None,
    world: World | None = None,
    free: int | None = None,
) -> Portion:
    design, seat = model.design, world.seat if world else None
    hardware.check(design.layouts, design.stored)
    own = portion(config, design, hardware, profile, seat, functools.partial(hardware.plan, seat=seat, free=free))
    card = torch.cuda.get_device_name(hardware.device) if hardware.gpu else "played by the CPU"
    for line in describe(design, hardware, card, own, building.graphs(config, hardware, world)):
        log.info("%s%s", f"Rank {world.rank}: " if world else "", line)
    if config.kv_cache_dtype == "fp8" and (hardware.backend == "cpu" or not isinstance(design, Native)):
        log.warning("kv_cache_dtype: fp8 applies to our own decoder on a GPU, so this cache keeps its usual type")
    if model.source:
        model.source.download()
    if profile:
        check_origin(config.profile, profile, design)
    return own


@contextlib.contextmanager
def _loading(own: Portion) -> Iterator[None]:
    start = time.perf_counter()
    try:
        with torch.inference_mode(False):  # buffers made in that mode could not be written outside it
            yield
    except torch.OutOfMemoryError:
        raise ConfigError(
            "The GPU ran out of memory. Close other programs on it, or lower num_gpu_experts or max_context."
        ) from None
    weights = own.needs.dense + own.needs.embedding + own.plan.cpu_experts + own.plan.gpu_experts
    log.info("Loaded %s, and ready in %.1f s", size(weights), time.perf_counter() - start)


def _start(config: Config, model: Survey) -> Runner:
    hardware = choose_hardware(config)
    with _loading(own := _arrange(config, hardware, model, chosen_profile(config, model.design.spec))):
        return building.build(config, hardware, model.design, own)()


@contextlib.contextmanager
def _on_cpus(cpus: set[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def start_rank(config: Config, world: World, model: Survey | None = None) -> tuple[Runner | None, ranks.Party]:
    """Only rank 0 gets a runner. `model` is the whole one."""
    sliced, seat = config.expert_parallel == 1, world.seat
    with _on_cpus(ranks.own_cpus(config, seat)):
        hardware = world.together(lambda: choose_hardware(config))
        own_model = world.together(lambda: survey(config, seat=seat) if sliced or not model else model)
        # Tensor parallel ranks must choose alike, and ranks that share a GPU must all look before any fills it.
        frees = world.exchange(hardware.free_memory() // seat.on_its_gpu)
        free = min(frees) if sliced else frees[seat.rank]
        profile = world.together(lambda: chosen_profile(config, own_model.design.spec))
        own = world.together(lambda: _arrange(config, hardware, own_model, profile, world, free))
        ranks.check_alike(world, config, own_model, profile)
        plans = world.exchange([own.plan.context, own.plan.cache, own.plan.chunk, list(own.plan.on_gpu.values())])
        if sliced and any(plan[3] != plans[0][3] for plan in plans):
            world.leave()
            raise ConfigError("The ranks have room for different GPU experts. Give all one num_gpu_experts.")
        context, cache = plans[0][:2] if not sliced else (min(plan[i] for plan in plans) for i in range(2))
        own = replace(own, plan=replace(own.plan, context=context, cache=cache, chunk=min(plan[2] for plan in plans)))
        with _loading(own):
            if seat.rank and not sliced:
                backend, splits = world.together(
                    lambda: building.build_experts(config, hardware, own_model.design, own)
                )
                top_k = own_model.design.spec.top_k
                return None, ranks.Party(world, False, lambda: serve_experts(world, backend, splits, top_k))
            runner = cast(
                PagedRunner, world.together(lambda: building.build(config, hardware, own_model.design, own, world))()
            )
    if seat.rank:
        return None, ranks.Party(world, True, lambda: ranks.obey(world, runner))
    runner.announce = ranks.announcer(world) if sliced else runner.announce
    return runner, ranks.Party(world, sliced, None)


def _open(config: Config, model: Survey, first_prompt: Prompt | None) -> tuple[Session | None, ranks.Party | None]:
    """The tokenizer is read first, and a `first_prompt` encoded, so that their faults show before the long load."""
    text = model.text
    if first_prompt is not None:
        required(text).encode(first_prompt)
    if config.ranks > 1:
        runner, party = start_rank(config, ranks.join(config), model)
    else:
        runner, party = _start(config, model), None
    return Session(runner, text, list(config.lora), party) if runner else None, party


def open_survey(config: Config, model: Survey, first_prompt: Prompt | None = None) -> Session:
    """For a command, which goes on in rank 0 alone. The other ranks work here until it ends, and then exit."""
    session, party = _open(config, model, first_prompt)
    if session is None:
        assert party is not None
        party.follow()
        raise SystemExit(0)
    return session


def open_model(config: Config, first_prompt: Prompt | None = None) -> Session:
    return open_survey(config, survey(config), first_prompt)


def open_synthetic(config: Config, raw: dict[str, Any]) -> PagedRunner:
    if config.ranks > 1:
        raise ConfigError("Random weights run on one rank. Give a model, or no parallel setting.")
    return cast(PagedRunner, _start(config, survey_synthetic(config, raw)))


def load(
    model: str | os.PathLike[str] | None = None, *, config: str | os.PathLike[str] | None = None, **settings: Any
) -> Model:
    """Open a checkpoint folder or a Hub id.

    `config` is the path of a YAML file. Each of its keys is also a keyword here, and a keyword wins.
    """
    show_logs()
    chosen = read_config(config, model=model, **settings)
    return Model(*_open(chosen, survey(chosen), None))
