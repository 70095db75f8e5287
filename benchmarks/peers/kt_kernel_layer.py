"""Times kt-kernel's CPU experts, for `benchmarks.cpu_experts --kt`. Takes shape, format, tokens, threads, layers."""

import statistics
import sys
import time
from typing import Any

import torch
from kt_kernel import kt_kernel_ext as kt

from benchmarks.layers import SHAPES, Shape, calls_a_round, numbers, uniform_routing

# Its groups of 128 give no finite output, so ours face its int4 per channel, which has fewer bits and is faster.
KINDS = {
    "int4-g32": ("AMXInt4_KGroup_MOE", 32),
    "int4-g128": ("AMXInt4_MOE", 0),
    "int4-channel": ("AMXInt4_MOE", 0),
    "int8-channel": ("AMXInt8_MOE", 0),
    "bf16": ("AMXBF16_MOE", 0),
}


def random_weights(shape: Shape, group: int) -> dict[str, torch.Tensor]:
    found = {}
    sizes = {
        "gate": (shape.inner, shape.hidden),
        "up": (shape.inner, shape.hidden),
        "down": (shape.hidden, shape.inner),
    }
    for name, (rows, columns) in sizes.items():
        if group:
            found[f"{name}_projs"] = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
            found[f"{name}_scales"] = (torch.rand(rows, columns // group) * 0.004 + 0.002).bfloat16()
        else:
            found[f"{name}_proj"] = (torch.randn(rows, columns) * 0.02).bfloat16().repeat(shape.experts, 1, 1)
    return found


def build(pool: Any, shape: Shape, name: str, weights: dict[str, torch.Tensor], capacity: int) -> tuple[Any, ...]:
    """A layer, and the tensors that it points to."""
    (kind, group), on_gpu, order = (
        KINDS[name],
        torch.zeros(shape.experts, dtype=torch.bool),
        torch.arange(shape.experts),
    )
    config = kt.moe.MOEConfig(shape.experts, shape.top_k, shape.hidden, shape.inner, on_gpu.data_ptr())
    config.pool, config.max_len = pool.backend_, capacity
    for key, tensor in weights.items():
        setattr(config, key, [[tensor.data_ptr()] * shape.experts] if group else tensor.data_ptr())
    if group:
        config.quant_config.bits, config.quant_config.group_size, config.quant_config.zero_point = 4, group, False
    layer = getattr(kt.moe, kind)(config)
    pool.submit(layer.load_weights_task(order.data_ptr()))
    pool.sync()
    return layer, on_gpu, order


def main(shape: Shape, name: str, lengths: list[int], threads: int, count: int) -> None:
    torch.set_num_threads(1)
    workers, weights = kt.WorkerPoolConfig(), random_weights(shape, KINDS[name][1])
    workers.subpool_count, workers.subpool_numa_map, workers.subpool_thread_count = 1, [0], [threads]
    pool = kt.CPUInfer(workers)
    layers = [build(pool, shape, name, weights, max(lengths)) for _ in range(count)]
    for tokens in lengths:
        calls, rounds = calls_a_round(shape, tokens, threads), []
        x, size = torch.randn(tokens, shape.hidden).bfloat16(), torch.tensor([tokens], dtype=torch.int32)
        out, shares = torch.empty_like(x), torch.full((tokens, shape.top_k), 1 / shape.top_k)
        for turn in range(6):
            routes, tail = torch.from_numpy(uniform_routing(shape, calls, tokens, turn)).long(), (shares, x, out)
            tasks = [
                layers[(turn * calls + call) % count][0].forward_task(
                    size.data_ptr(), shape.top_k, ids.data_ptr(), *(tensor.data_ptr() for tensor in tail), False
                )
                for call, ids in enumerate(routes)
            ]
            start = time.perf_counter()
            for task in tasks:
                pool.submit(task)
            pool.sync()
            rounds.append((time.perf_counter() - start) / calls)
        assert out.isfinite().all() and out.any()
        print("seconds", statistics.median(rounds[1:]), flush=True)


if __name__ == "__main__":
    main(SHAPES[sys.argv[1]], sys.argv[2], numbers(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]))
