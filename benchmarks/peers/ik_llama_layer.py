"""Times ik_llama.cpp's CPU experts through its libggml, for `benchmarks.cpu_experts --ik`.

The graph is the one that it builds for a layer with its fused operations on. Weights are in huge pages (`-thp`), and
each length takes the best of repacking them (`-rtr`) or not, and of merging up with gate (`-muge`) or not.
"""

import argparse
import ctypes
import itertools
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.layers import SHAPES, Shape, calls_a_round, median_seconds, numbers, random_blocks, uniform_routing
from cpu_kernels.memory import allocate

_SILU = 10  # of ggml_unary_op


class InitParams(ctypes.Structure):
    """ggml_init_params."""

    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Plan(ctypes.Structure):
    """ggml_cplan, with room for the fields that are left as they are."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("other_fields", c_int64 * 16))


def open_library(path: str) -> ctypes.CDLL:
    ggml = ctypes.CDLL(path)
    signatures = {
        "ggml_init": [InitParams],
        "ggml_free": [c_void_p],
        "ggml_new_tensor_3d": [c_void_p, c_int, c_int64, c_int64, c_int64],
        "ggml_get_data": [c_void_p],
        "iqk_repack_tensor": [c_void_p],
        "ggml_moe_up_gate": [c_void_p] * 5 + [c_int],
        "ggml_mul_mat_id": [c_void_p] * 4,
        "ggml_mul_multi_add": [c_void_p] * 3,
        "ggml_new_graph": [c_void_p],
        "ggml_build_forward_expand": [c_void_p] * 2,
        "ggml_graph_plan": [c_void_p, c_int],
        "ggml_graph_compute": [c_void_p] * 2,
    }
    for name, arguments in signatures.items():
        getattr(ggml, name).argtypes = arguments
        getattr(ggml, name).restype = Plan if name == "ggml_graph_plan" else c_void_p
    return ggml


class Context:
    """A ggml context in huge pages."""

    def __init__(self, ggml: ctypes.CDLL, nbytes: int) -> None:
        self.ggml = ggml
        self.memory = allocate(nbytes + (8 << 20))
        self.handle = ggml.ggml_init(InitParams(self.memory.nbytes, self.memory.ctypes.data, False))

    def view(self, tensor: int, nbytes: int) -> np.ndarray:
        start = self.ggml.ggml_get_data(tensor) - self.memory.ctypes.data
        return self.memory[start : start + nbytes]

    def tensor(self, kind: Type, values: np.ndarray) -> int:
        """From an array of three dimensions."""
        tensor = self.ggml.ggml_new_tensor_3d(self.handle, kind, *values.shape[::-1])
        self.view(tensor, values.nbytes)[:] = values.reshape(-1).view(np.uint8)
        return tensor

    def random_experts(self, kind: Type, experts: int, outputs: int, inputs: int, repack: bool) -> int:
        """Copies of one matrix."""
        blocks = random_blocks(kind.name, outputs, inputs)
        tensor = self.ggml.ggml_new_tensor_3d(self.handle, kind, inputs, outputs, experts)
        self.view(tensor, experts * blocks.nbytes).reshape(experts, -1)[:] = blocks.reshape(-1)
        if repack:
            self.ggml.iqk_repack_tensor(tensor)
        return tensor

    def close(self) -> None:
        self.ggml.ggml_free(self.handle)


class Layer(NamedTuple):
    """Tensors. `gate` is None where `up` holds both."""

    up: int
    gate: int | None
    down: int


def random_layer(weights: Context, shape: Shape, kind: Type, repack: bool, merge: bool) -> Layer:
    up_outputs = 2 * shape.intermediate if merge else shape.intermediate
    up = weights.random_experts(kind, shape.experts, up_outputs, shape.hidden, repack)
    gate = None if merge else weights.random_experts(kind, shape.experts, up_outputs, shape.hidden, repack)
    return Layer(up, gate, weights.random_experts(kind, shape.experts, shape.hidden, shape.intermediate, repack))


def time_layers(ggml: ctypes.CDLL, layers: list[Layer], shape: Shape, tokens: int, threads: int) -> float:
    """The median seconds of one call. Each layer has a graph, and the ids change between calls."""
    picks = tokens * shape.top_k
    graph_bytes = 4 * (picks * (shape.intermediate + shape.hidden) + tokens * shape.hidden) + (1 << 20)
    context = Context(ggml, (len(layers) + 1) * graph_bytes)
    x = context.tensor(Type.F32, np.random.default_rng(0).standard_normal((tokens, 1, shape.hidden), np.float32))
    pick_weights = context.tensor(Type.F32, np.full((tokens, shape.top_k, 1), 1 / shape.top_k, np.float32))
    ids = context.tensor(Type.I32, np.zeros((1, tokens, shape.top_k), np.int32))
    ids_view = context.view(ids, 4 * picks).view(np.int32)
    graphs = []
    outputs = []
    for layer in layers:
        activated = ggml.ggml_moe_up_gate(context.handle, layer.up, layer.gate, x, ids, _SILU)
        results = ggml.ggml_mul_mat_id(context.handle, layer.down, activated, ids)
        outputs.append(ggml.ggml_mul_multi_add(context.handle, results, pick_weights))
        graphs.append(ggml.ggml_new_graph(context.handle))
        ggml.ggml_build_forward_expand(graphs[-1], outputs[-1])
    plan = ggml.ggml_graph_plan(graphs[0], threads)
    work = allocate(plan.work_size)
    plan.work_data = work.ctypes.data
    calls = calls_a_round(shape, tokens, threads)
    next_graph = itertools.cycle(graphs)

    def prepare(seed: int) -> Callable[[], None]:
        routes = uniform_routing(shape, calls, tokens, seed)

        def run() -> None:
            for route in routes:
                ids_view[:] = route.reshape(-1)
                ggml.ggml_graph_compute(next(next_graph), ctypes.byref(plan))

        return run

    seconds = median_seconds(prepare) / calls
    values = context.view(outputs[0], 4 * tokens * shape.hidden).view(np.float32)  # the last layer may not have run
    assert np.isfinite(values).all() and values.any()
    context.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("format", help="a GGUF type")
    parser.add_argument("tokens", type=numbers)
    parser.add_argument("threads", type=int)
    parser.add_argument("layers", type=int)
    parser.add_argument("library")
    arguments = parser.parse_args()
    ggml = open_library(arguments.library)
    shape = SHAPES[arguments.shape]
    kind = Type[arguments.format]
    layer_bytes = 3 * shape.experts * random_blocks(kind.name, shape.intermediate, shape.hidden).nbytes
    timings = []
    for repack, merge in itertools.product((False, True), repeat=2):
        weights = Context(ggml, arguments.layers * layer_bytes)
        layers = [random_layer(weights, shape, kind, repack, merge) for _ in range(arguments.layers)]
        timings.append([time_layers(ggml, layers, shape, tokens, arguments.threads) for tokens in arguments.tokens])
        print(f"rtr={repack} muge={merge}:", *(f"{seconds * 1e6:.0f}" for seconds in timings[-1]), "us")
        weights.close()
    for seconds in np.min(timings, axis=0):
        print("seconds", seconds)


if __name__ == "__main__":
    main()
