"""Loads a rank's portion of a model."""

import functools
from collections.abc import Callable
from dataclasses import replace

from hybrid_moe.checkpoint.loading import Loader, load_all
from hybrid_moe.config import Config
from hybrid_moe.distributed.world import World
from hybrid_moe.engine.adapted import AdaptedRunner
from hybrid_moe.engine.paged import PagedRunner
from hybrid_moe.engine.portions import Portion
from hybrid_moe.engine.runner import Runner
from hybrid_moe.models.adapter.design import Adapted
from hybrid_moe.models.adapter.modules import load_adapted
from hybrid_moe.models.cpu_ops import CpuOps
from hybrid_moe.models.decoder import Decoder, Routed
from hybrid_moe.models.design import Design
from hybrid_moe.models.native import Native
from hybrid_moe.models.ops import Ops, Piece
from hybrid_moe.models.spec import Spec
from hybrid_moe.models.torch_ops import TorchOps
from hybrid_moe.moe.backend import Backend
from hybrid_moe.moe.hardware import Hardware
from hybrid_moe.moe.split import Split
from hybrid_moe.moe.spread import Dispatcher, Sliced
from hybrid_moe.moe.start import start_backend


def graphs(config: Config, hardware: Hardware, world: World | None) -> bool:
    """Dispatch to other ranks, and Gloo, need the host within a step."""
    alone = world is None or (world.nccl and config.expert_parallel == 1)
    return config.cuda_graph and hardware.gpu and hardware.backend == "triton" and alone


def _backend(config: Config, hardware: Hardware, design: Design, own: Portion) -> Backend:
    backend = start_backend(hardware, hardware.start_pool(), design.stored)
    backend.miss_share = config.miss_share
    if config.lora:
        backend.expect_adapters(max(own.plan.chunk, 128))  # start-up times that many rows
    return backend


def _ops(config: Config, hardware: Hardware, backend: Backend, spec: Spec) -> Ops:
    fp8_cache = config.kv_cache_dtype == "fp8"
    if hardware.backend == "triton":
        from hybrid_moe.models.triton_ops import TritonOps  # a CPU install has no Triton

        return TritonOps(backend, spec, fp8_cache)
    return CpuOps(backend, spec) if hardware.backend == "cpu" else TorchOps(backend, spec, fp8_cache)


def _place(backend: Backend, own: Portion, top_k: int) -> tuple[dict[int, Split], list[Loader]]:
    """The whole experts."""
    experts = {layer: held for layer, held in own.experts.items() if held}
    plan = replace(own.plan, on_gpu=dict.fromkeys(experts, ())) if own.slices else own.plan
    splits = backend.place(experts, plan, top_k)
    return splits, [call for layer, split in splits.items() for call in split.loaders(experts[layer])]


def build_experts(config: Config, hardware: Hardware, design: Design, own: Portion) -> tuple[Backend, dict[int, Split]]:
    backend = _backend(config, hardware, design, own)
    splits, loaders = _place(backend, own, design.spec.top_k)
    load_all(loaders, backend.pool.threads + 1)
    backend.prepare(list(splits.values()), design.spec.top_k, own.plan.chunk)
    return backend, splits


def _routed(backend: Backend, own: Portion, spec: Spec, world: World | None) -> Routed:
    splits, loaders = _place(backend, own, spec.top_k)
    if world is None:
        return Routed(splits, {i: functools.partial(backend.start, split) for i, split in splits.items()}, loaders)
    if own.held:
        starts = {i: Dispatcher(world, backend, i, split, own.held[i], spec.experts) for i, split in splits.items()}
        return Routed(splits, starts, loaders)
    sliced = {}
    for layer, slices in own.slices.items():
        parts = [(splits[layer], own.ids[layer])] if layer in splits else []
        if experts := list(slices.values()):
            parts.append((backend.fixed(experts, range(len(experts))), list(slices)))
            loaders += parts[-1][0].loaders(experts)
        sliced[layer] = Sliced(backend, spec.experts, parts)
    return Routed(splits, sliced, loaders)


def build(
    config: Config, hardware: Hardware, design: Design, own: Portion, world: World | None = None
) -> Callable[[], Runner]:
    """Load the weights. The result makes the first passes, in which all ranks take part."""
    backend, plan = _backend(config, hardware, design, own), own.plan
    if isinstance(design, Adapted):
        theirs, splits = load_adapted(design, plan, backend)
        backend.prepare(list(splits.values()), design.spec.top_k, plan.chunk)
        return lambda: AdaptedRunner(theirs, design.spec, backend, splits, plan)
    assert isinstance(design, Native)
    ops = _ops(config, hardware, backend, design.architecture.spec)
    ops.world, backend.replayable = world if own.slices else None, world is None
    decoder = Decoder(design.architecture, design.blueprint, plan, ops, backend, _routed(backend, own, ops.spec, world))
    backend.prepare(list(decoder.splits.values()), design.spec.top_k, plan.chunk)

    def start() -> Runner:
        runner = PagedRunner(decoder, plan, config.max_batch, graphs(config, hardware, world) and backend.needs_no_host)
        if hardware.gpu or world:
            runner.run([Piece([0] * min(plan.context, plan.chunk, 3), 0, [0], 1)])  # compiles for a short prompt
        return runner

    return start
