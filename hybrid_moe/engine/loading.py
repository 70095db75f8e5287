"""From a config to a running model. All that can fail quickly comes before the download and the load."""

import logging
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from hybrid_moe.checkpoint.compressed_tensors import Schemes
from hybrid_moe.checkpoint.inventory import Inventory
from hybrid_moe.checkpoint.shards import read_json
from hybrid_moe.checkpoint.source import locate
from hybrid_moe.checkpoint.synthetic import SyntheticInventory
from hybrid_moe.config import Config, read_config
from hybrid_moe.engine.model import Model
from hybrid_moe.engine.report import describe
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.session import Session
from hybrid_moe.engine.text import Prompt, read_text, required
from hybrid_moe.errors import ConfigError, size
from hybrid_moe.logs import show_logs
from hybrid_moe.models.architecture import Architecture, read_architecture
from hybrid_moe.models.blueprint import read_blueprint
from hybrid_moe.models.cpu_ops import CpuOps
from hybrid_moe.models.decoder import Decoder
from hybrid_moe.models.needs import estimate_needs
from hybrid_moe.models.ops import Ops
from hybrid_moe.models.spec import Spec
from hybrid_moe.models.torch_ops import TorchOps
from hybrid_moe.moe.backend import Backend
from hybrid_moe.moe.hardware import Hardware, choose_hardware
from hybrid_moe.moe.start import start_backend

log = logging.getLogger(__name__)


def _ops(hardware: Hardware, backend: Backend, spec: Spec) -> Ops:
    if hardware.backend == "triton":
        from hybrid_moe.models.triton_ops import TritonOps  # a CPU install has no Triton

        return TritonOps(backend, spec)
    return CpuOps(backend, spec) if hardware.backend == "cpu" else TorchOps(backend, spec)


@torch.inference_mode(False)  # buffers made in that mode could not be written outside it
def _start(
    config: Config, hardware: Hardware, architecture: Architecture, found: Inventory, download: Callable[[], None]
) -> Runner:
    spec = architecture.spec
    blueprint = read_blueprint(found, spec, config)
    needs = estimate_needs(spec, blueprint, hardware)
    plan = hardware.plan(config, needs)
    graph = config.cuda_graph and hardware.gpu and hardware.backend == "triton"
    for line in describe(spec, blueprint, hardware, needs, plan, graph):
        log.info("%s", line)
    download()

    start, backend = time.perf_counter(), start_backend(hardware, hardware.start_pool(), blueprint.embedding.dtype)
    try:
        decoder = Decoder(architecture, blueprint, plan, _ops(hardware, backend, spec), backend)
        loaded = time.perf_counter()
        backend.prepare([layer.experts for layer in decoder.layers], spec.top_k, plan.chunk)
        runner = Runner(decoder, plan, graph and backend.needs_no_host)
        if hardware.gpu:
            runner.prefill([0] * min(plan.context, 3))  # compiles what a short prompt needs
            runner.tokens.clear()
    except torch.OutOfMemoryError:
        raise ConfigError(
            "The GPU ran out of memory. Close other programs on it, or lower num_gpu_experts or max_context."
        ) from None
    weights = needs.dense + needs.embedding + plan.cpu_experts + plan.gpu_experts
    log.info("Loaded %s in %.1f s; ready in %.1f s", size(weights), loaded - start, time.perf_counter() - start)
    return runner


def open_model(config: Config, first_prompt: Prompt | None = None) -> Session:
    """A `first_prompt` is only encoded, so that a fault in it shows before the long load."""
    if not config.model:
        raise ConfigError("No model was given. Give a checkpoint's folder or Hub id, or set `model` in the config.")
    hardware, source = choose_hardware(config), locate(config.model)
    raw = read_json(source.path / "config.json")
    architecture, schemes = read_architecture(raw), Schemes(raw.get("quantization_config"))
    found, text = Inventory(source.tensors(), schemes), read_text(source.path, raw)
    if first_prompt is not None:
        required(text).encode(first_prompt)
    return Session(_start(config, hardware, architecture, found, source.download), text)


def open_synthetic(config: Config, raw: dict[str, Any]) -> Runner:
    """A model with random weights, from the contents of a config.json."""
    found = SyntheticInventory(Schemes(raw.get("quantization_config")))
    return _start(config, choose_hardware(config), read_architecture(raw), found, lambda: None)


def load(
    model: str | os.PathLike[str] | None = None, *, config: str | os.PathLike[str] | None = None, **settings: Any
) -> Model:
    """Open a checkpoint folder or a Hub id.

    `config` is the path of a YAML file. Each of its keys is also a keyword here, and a keyword wins.
    """
    show_logs()
    return Model(open_model(read_config(config, model=model, **settings)))
