"""The last step of a load: starts a backend, and reads a rank's weights into the memory that its plan gives them."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from hybrid_moe.backends.base import Backend, BackendOptions
from hybrid_moe.backends.hardware import Hardware
from hybrid_moe.backends.start import start_backend
from hybrid_moe.checkpoint.loading import load_all
from hybrid_moe.config import Config
from hybrid_moe.engine.decoder_runner import DecoderRunner
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.warm_up import warm_up
from hybrid_moe.errors import ConfigError, size
from hybrid_moe.loader.rank_plan import RankPlan
from hybrid_moe.models.decoder import Decoder
from hybrid_moe.models.decoder_weights import DecoderWeights
from hybrid_moe.models.parts.context import Capacity, LoadContext, RoutedExperts, StartExperts
from hybrid_moe.models.spec import ModelSpec
from hybrid_moe.models.weights import ModelWeights
from hybrid_moe.offload.layer_experts import LayerExperts
from hybrid_moe.parallel.experts import Dispatcher, Sliced
from hybrid_moe.parallel.world import World
from hybrid_moe.placement.budget import Plan

if TYPE_CHECKING:
    from hybrid_moe.models.hf.weights import HfWeights

log = logging.getLogger(__name__)

_CALIBRATION_ROWS = 128  # the most that start-up times the CPU experts on


class RunSettings(NamedTuple):
    """The settings that matter once the memory has been planned."""

    max_batch: int
    graphs: bool  # whether CUDA graphs are wanted, and the hardware and the ranks allow them
    miss_share: float | str
    has_adapters: bool
    speculates: bool


def run_settings(config: Config, hardware: Hardware, world: World | None = None) -> RunSettings:
    # Dispatch to other ranks, and Gloo, need the host within a step.
    ranks_allow = world is None or (world.nccl and config.expert_parallel == 1)
    graphs = config.cuda_graph and hardware.gpu and hardware.backend == "triton" and ranks_allow
    return RunSettings(config.max_batch, graphs, config.miss_share, bool(config.lora), config.speculation != "off")


@contextlib.contextmanager
def loading(rank_plan: RankPlan) -> Iterator[None]:
    """Goes around a build and its first passes."""
    start = time.perf_counter()
    try:
        with torch.inference_mode(False):  # buffers made in that mode could not be written outside it
            yield
    except torch.OutOfMemoryError:
        raise ConfigError(
            "The GPU ran out of memory. Close other programs on it, or lower num_gpu_experts or max_context."
        ) from None
    needs = rank_plan.needs
    nbytes = needs.dense + needs.embedding + rank_plan.plan.cpu_experts + rank_plan.plan.gpu_experts
    log.info("Loaded %s, and ready in %.1f s", size(nbytes), time.perf_counter() - start)


def _start_backend(hardware: Hardware, stored: str, plan: Plan, settings: RunSettings, alone: bool) -> Backend:
    adapter_tokens = max(plan.chunk, _CALIBRATION_ROWS) if settings.has_adapters else 0
    options = BackendOptions(miss_share=settings.miss_share, adapter_tokens=adapter_tokens, replayable=alone)
    return start_backend(hardware, hardware.start_pool(), stored, options)


def _whole_experts(backend: Backend, rank_plan: RankPlan, top_k: int) -> RoutedExperts:
    """With tensor parallel these are all in RAM, since the GPU's are slices."""
    experts = {index: held for index, held in rank_plan.experts.items() if held}
    plan = replace(rank_plan.plan, on_gpu=dict.fromkeys(experts, ())) if rank_plan.slices else rank_plan.plan
    layers = backend.store.place(experts, plan, top_k)
    starts = {index: functools.partial(backend.start, layer) for index, layer in layers.items()}
    loaders = [loader for index, layer in layers.items() for loader in layer.loaders(experts[index])]
    return RoutedExperts(layers, starts, loaders)


def _routed_experts(backend: Backend, rank_plan: RankPlan, spec: ModelSpec, world: World | None) -> RoutedExperts:
    whole = _whole_experts(backend, rank_plan, spec.top_k)
    if world is None:
        return whole
    starts: dict[int, StartExperts] = {}
    loaders = list(whole.loaders)
    for index, holders in rank_plan.held.items():
        starts[index] = Dispatcher(world, backend, index, whole.layer_experts[index], holders, spec.experts)
    for index, slices in rank_plan.slices.items():
        parts = [(whole.layer_experts[index], rank_plan.ids[index])] if index in whole.layer_experts else []
        if slices:
            experts = list(slices.values())
            on_gpu = backend.store.fixed(experts, range(len(experts)))
            parts.append((on_gpu, list(slices)))
            loaders += on_gpu.loaders(experts)
        starts[index] = Sliced(backend, spec.experts, parts)
    return RoutedExperts(whole.layer_experts, starts, loaders)


def build_experts(
    weights: ModelWeights, rank_plan: RankPlan, hardware: Hardware, settings: RunSettings
) -> tuple[Backend, dict[int, LayerExperts]]:
    """For a rank of expert parallel other than the first, which holds nothing else."""
    backend = _start_backend(hardware, weights.stored, rank_plan.plan, settings, alone=False)
    experts = _whole_experts(backend, rank_plan, weights.spec.top_k)
    load_all(experts.loaders, backend.pool.threads + 1)
    backend.prepare(list(experts.layer_experts.values()), weights.spec.top_k, rank_plan.plan.chunk)
    return backend, dict(experts.layer_experts)


def _build_slower_path(weights: "HfWeights", plan: Plan, backend: Backend) -> Callable[[], Runner]:
    # These import the model code of transformers, which takes seconds.
    from hybrid_moe.engine.hf_runner import HfRunner
    from hybrid_moe.models.hf.modules import load_hf_model

    model, layer_experts = load_hf_model(weights, plan, backend)
    backend.prepare(list(layer_experts.values()), weights.spec.top_k, plan.chunk)
    return lambda: HfRunner(model, weights.spec, backend, layer_experts, plan)


def build(
    weights: "DecoderWeights | HfWeights",
    rank_plan: RankPlan,
    hardware: Hardware,
    settings: RunSettings,
    world: World | None = None,
) -> Callable[[], Runner]:
    """Load the weights. The result makes the first passes, in which all ranks take part."""
    plan = rank_plan.plan
    backend = _start_backend(hardware, weights.stored, plan, settings, alone=world is None)
    if not isinstance(weights, DecoderWeights):
        return _build_slower_path(weights, plan, backend)

    capacity = Capacity(
        plan.context,
        plan.chunk,
        plan.pages,
        plan.states,
        plan.window_pages + 1,
        plan.window_stride,
        plan.window_scratch,
    )
    routed = _routed_experts(backend, rank_plan, weights.spec, world)
    decoder = Decoder(weights, LoadContext(backend, capacity, routed, world if rank_plan.slices else None))
    predictors = decoder.predictors() if world is None else {}  # a rank's share of the experts has ids of its own
    backend.prepare(list(decoder.layer_experts.values()), weights.spec.top_k, plan.chunk, predictors)

    def start() -> Runner:
        runner = DecoderRunner(decoder, plan, settings.max_batch, settings.graphs and backend.needs_no_host)
        warm_up(runner, settings.speculates)
        return runner

    return start
