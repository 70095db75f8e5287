"""From a config to a running model. All that can fail quickly comes before the download and the load."""

import logging
import os
import time
from typing import Any, cast

import torch

from hybrid_moe.config import Config, read_config
from hybrid_moe.engine.adapted import AdaptedRunner
from hybrid_moe.engine.model import Model
from hybrid_moe.engine.paged import PagedRunner
from hybrid_moe.engine.profile_file import check_origin, chosen_profile
from hybrid_moe.engine.report import describe
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.session import Session
from hybrid_moe.engine.survey import Survey, survey, survey_synthetic
from hybrid_moe.engine.text import Prompt, required
from hybrid_moe.errors import ConfigError, size
from hybrid_moe.logs import show_logs
from hybrid_moe.models.adapter.modules import load_adapted
from hybrid_moe.models.cpu_ops import CpuOps
from hybrid_moe.models.decoder import Decoder
from hybrid_moe.models.native import Native
from hybrid_moe.models.ops import Ops, Piece
from hybrid_moe.models.spec import Spec
from hybrid_moe.models.torch_ops import TorchOps
from hybrid_moe.moe.backend import Backend
from hybrid_moe.moe.hardware import Hardware, choose_hardware
from hybrid_moe.moe.start import start_backend
from hybrid_moe.placement.budget import adapt
from hybrid_moe.placement.profile import follow

log = logging.getLogger(__name__)


def _ops(config: Config, hardware: Hardware, backend: Backend, spec: Spec) -> Ops:
    if hardware.backend == "triton":
        from hybrid_moe.models.triton_ops import TritonOps  # a CPU install has no Triton

        return TritonOps(backend, spec, config.kv_cache_dtype == "fp8")
    return (
        CpuOps(backend, spec) if hardware.backend == "cpu" else TorchOps(backend, spec, config.kv_cache_dtype == "fp8")
    )


@torch.inference_mode(False)  # buffers made in that mode could not be written outside it
def _start(config: Config, hardware: Hardware, model: Survey) -> Runner:
    design = model.design
    hardware.check(design.layouts, design.stored)
    needs, profile = design.needs(hardware), chosen_profile(config, design.spec)
    plan = adapt(config, needs, follow(profile, config, needs, hardware.plan(config, needs)))
    graph = config.cuda_graph and hardware.gpu and hardware.backend == "triton"
    card = torch.cuda.get_device_name(hardware.device) if hardware.gpu else "played by the CPU"
    for line in describe(design, hardware, card, needs, plan, graph):
        log.info("%s", line)
    if config.kv_cache_dtype == "fp8" and (hardware.backend == "cpu" or not isinstance(design, Native)):
        log.warning("kv_cache_dtype: fp8 applies to our own decoder on a GPU, so this cache keeps its usual type")
    if model.source:
        model.source.download()
    if profile:
        check_origin(config.profile, profile, design)

    start, backend = time.perf_counter(), start_backend(hardware, hardware.start_pool(), design.stored)
    backend.miss_share = config.miss_share
    if config.lora:
        backend.expect_adapters(max(plan.chunk, 128))  # start-up times that many rows
    try:
        if isinstance(design, Native):
            ops = _ops(config, hardware, backend, design.architecture.spec)
            decoder = Decoder(design.architecture, design.blueprint, plan, ops, backend)
            loaded = time.perf_counter()
            backend.prepare(list(decoder.splits.values()), design.spec.top_k, plan.chunk)
            runner: Runner = PagedRunner(decoder, plan, config.max_batch, graph and backend.needs_no_host)
            if hardware.gpu:
                runner.run([Piece([0] * min(plan.context, plan.chunk, 3), 0, [0], 1)])  # compiles for a short prompt
        else:
            (theirs, splits), loaded = load_adapted(design, plan, backend), time.perf_counter()
            backend.prepare(list(splits.values()), design.spec.top_k, plan.chunk)
            runner = AdaptedRunner(theirs, design.spec, backend, splits, plan)
    except torch.OutOfMemoryError:
        raise ConfigError(
            "The GPU ran out of memory. Close other programs on it, or lower num_gpu_experts or max_context."
        ) from None
    weights = needs.dense + needs.embedding + plan.cpu_experts + plan.gpu_experts
    log.info("Loaded %s in %.1f s; ready in %.1f s", size(weights), loaded - start, time.perf_counter() - start)
    return runner


def open_survey(config: Config, model: Survey, first_prompt: Prompt | None = None) -> Session:
    """A `first_prompt` is only encoded, so that a fault in it shows before the long load."""
    hardware, text = choose_hardware(config), model.text
    if first_prompt is not None:
        required(text).encode(first_prompt)
    return Session(_start(config, hardware, model), text, list(config.lora))


def open_model(config: Config, first_prompt: Prompt | None = None) -> Session:
    return open_survey(config, survey(config), first_prompt)


def open_synthetic(config: Config, raw: dict[str, Any]) -> PagedRunner:
    return cast(PagedRunner, _start(config, choose_hardware(config), survey_synthetic(config, raw)))


def load(
    model: str | os.PathLike[str] | None = None, *, config: str | os.PathLike[str] | None = None, **settings: Any
) -> Model:
    """Open a checkpoint folder or a Hub id.

    `config` is the path of a YAML file. Each of its keys is also a keyword here, and a keyword wins.
    """
    show_logs()
    return Model(open_model(read_config(config, model=model, **settings)))
