"""Expert layers of real shapes, with random weights."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from cpu_kernels.experts import Experts
from cpu_kernels.layout import ExpertLayout, Format
from hybrid_moe.checkpoint.matrix import Expert
from hybrid_moe.checkpoint.synthetic import SyntheticInventory
from hybrid_moe.shapes import quantization_config


class Shape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int

    def operations(self, tokens: int) -> int:
        return 6 * tokens * self.top_k * self.hidden * self.inner


SHAPES = {
    "qwen3": Shape(2048, 768, 128, 8),
    "deepseek": Shape(7168, 2048, 256, 8),
    "gpt-oss": Shape(2880, 2880, 128, 4),
    "mixtral": Shape(4096, 14336, 8, 2),
    "granite": Shape(1024, 512, 32, 8),
}
FORMATS = {
    "int4-g32": Format("int4", 32),
    "int4-g64": Format("int4", 64),
    "int4-g128": Format("int4", 128),
    "int4-channel": Format("int4"),
    "int8-g128": Format("int8", 128),
    "int8-channel": Format("int8"),
    "bf16": Format("bfloat16"),
}


def random_matrices(shape: Shape, form: Format) -> Expert:
    found = SyntheticInventory(quantization_config(form.bits, form.group) if form.quantized else None)
    gate, up = (found.matrix(name, shape.inner, shape.hidden) for name in ("gate_proj", "up_proj"))
    return Expert(gate, up, found.matrix("down_proj", shape.hidden, shape.inner))


def random_expert(shape: Shape, form: Format) -> tuple[ExpertLayout, np.ndarray]:
    expert = random_matrices(shape, form)
    expert.pack(packed := np.zeros(expert.layout.nbytes, np.uint8))
    return expert.layout, packed


def fill(layers: list[Experts], packed: np.ndarray) -> None:
    """Make every expert a copy of one."""
    with ThreadPoolExecutor(layers[0].pool.threads) as threads:
        for layer in layers:
            list(threads.map(layer.store, range(len(layer.homes)), itertools.repeat(packed)))


def uniform_routing(shape: Shape, calls: int, tokens: int, seed: int = 0) -> np.ndarray:
    """int32 [calls, tokens, top_k]"""
    scores = np.random.default_rng(seed).random((calls, tokens, shape.experts), np.float32)
    return np.ascontiguousarray(scores.argsort()[:, :, : shape.top_k], np.int32)


def calls_a_round(shape: Shape, tokens: int, threads: int) -> int:
    """Enough CPU calls to time together, in well under a second."""
    return max(1, min(200, int(1e9 * threads / shape.operations(tokens))))


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]
