"""Milliseconds to the first token of a conversation's next turn, on a cached prefix.

Random int4 weights in groups of 32, and uniform routing whose prediction is forced to be right 85% of the time.
Targets for Qwen3-30B-A3B's shape in 11 GiB: 40, 105 and 135 ms for 8, 64 and 512 tokens, and two decode steps for 2.
"""

import argparse
import statistics
import time

import numpy as np

from benchmarks.layers import numbers
from hybrid_moe.config import read_config
from hybrid_moe.engine.decoder_runner import DecoderRunner
from hybrid_moe.engine.request import Request
from hybrid_moe.engine.scheduler import Scheduler
from hybrid_moe.loader.load import open_synthetic
from hybrid_moe.tools import measuring
from hybrid_moe.tools.shapes import SHAPES, synthetic_config

REPEATS = 5


def time_turns(
    runner: DecoderRunner, forced: measuring.ForcedRouting, cached: int, lengths: list[int]
) -> dict[int, float]:
    """The median seconds for each length. Each turn has new picks, or the expert cache would learn them."""
    rng = np.random.default_rng(0)
    scheduler = Scheduler(runner)
    history = rng.integers(runner.spec.vocabulary, size=cached).tolist()
    scheduler.complete([Request(history.copy(), 1)])
    medians = {}
    for length in lengths:
        seconds = []
        for _ in range(measuring.untimed_passes(runner, length) + REPEATS):
            forced.apply(forced.draw(length))
            request = Request(history + rng.integers(runner.spec.vocabulary, size=length).tolist(), 1)
            start = time.perf_counter()
            scheduler.complete([request])
            seconds.append(time.perf_counter() - start)
            assert (request.reused or 0) >= cached, f"only {request.reused} tokens were reused"
        medians[length] = statistics.median(seconds[-REPEATS:])
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3-30b-a3b", choices=SHAPES)
    parser.add_argument("--gpu-memory", default="11GiB")
    parser.add_argument("--cached", default=16000, type=int)
    parser.add_argument("--lengths", default="2,8,32,64,512,2048", type=numbers)
    parser.add_argument("--threads", default="auto")
    parser.add_argument("--isa", default="auto")
    arguments = parser.parse_args()
    config = read_config(gpu_memory=arguments.gpu_memory, cpu_threads=arguments.threads, cpu_isa=arguments.isa)
    runner = open_synthetic(config, synthetic_config(arguments.shape, "int4", 32))
    forced = measuring.ForcedRouting(runner)
    for length, seconds in time_turns(runner, forced, arguments.cached, arguments.lengths).items():
        print(f"A turn of {length} tokens: {1e3 * seconds:.1f} ms")
    print(f"A decode step: {1e3 * measuring.time_decode(runner, arguments.cached, 64, forced).seconds:.1f} ms")
    print(f"A plain read of RAM: {measuring.plain_read(runner) / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
