"""Qwen3-30B-A3B's shape with all experts in RAM: prefill at every length, where a token's time goes, and batches.

Every matrix has 4 bits in groups of 32. Weights are random and routing is uniform. `gguf_on_gpu` has the peers.
Targets: at most 1.8 ms of a token outside the CPU's experts, and 16 streams at 85% of the bandwidth bound.
"""

import argparse
import statistics
import time

from benchmarks.layers import numbers
from hybrid_moe.backends.batch import SequenceChunk, StateSlots
from hybrid_moe.config import read_config
from hybrid_moe.engine.decoder_runner import DecoderRunner
from hybrid_moe.loader.load import open_synthetic
from hybrid_moe.tools import measuring
from hybrid_moe.tools.shapes import synthetic_config

RAW = synthetic_config("qwen3-30b-a3b", "int4", 32)
RAW["quantization_config"]["ignore"].remove("lm_head")
_BATCH_STEPS = 6  # of which the first records its graph


def report_token(runner: DecoderRunner, forced: measuring.ForcedRouting) -> None:
    decode = min((measuring.time_decode(runner, 16, 48, forced) for _ in range(3)), key=lambda run: run.seconds)
    fixed_seconds = decode.seconds - decode.cpu_expert_seconds
    print(f"One token: {1e3 * decode.seconds:.2f} ms, of which {1e3 * fixed_seconds:.2f} outside the CPU's experts")


def report_batch(runner: DecoderRunner, forced: measuring.ForcedRouting, streams: int, plain_read: float) -> None:
    """The bound is a plain read of each expert that a step picks, once."""
    seconds = []
    shares = []
    for picks in forced.draw(streams * _BATCH_STEPS).split(streams, dim=2):
        forced.apply(picks)
        picked = sum(len(of_layer.unique()) for of_layer in picks[0])
        start = time.perf_counter()
        runner.step([SequenceChunk([1], 16, [row], 1, StateSlots(row)) for row in range(streams)])
        runner.wait()
        seconds.append(time.perf_counter() - start)
        shares.append(picked * runner.layer_experts[0].layout.nbytes / plain_read / seconds[-1])
    step_seconds = statistics.median(seconds[1:])
    print(f"{streams} streams: {1e3 * step_seconds:.1f} ms a step, {statistics.median(shares[1:]):.0%} of the bound")


def report(runner: DecoderRunner, forced: measuring.ForcedRouting, lengths: list[int]) -> None:
    for length in lengths:
        forced.apply(forced.draw(min(length, runner.chunk)))
        print(f"Prefill of {length}: {length / measuring.time_prefill(runner, length, repeats=2):,.0f} tokens/s")
    report_token(runner, forced)
    plain_read = measuring.plain_read(runner)
    print(f"A plain read of RAM: {plain_read / 1e9:.0f} GB/s")
    for streams in (4, 16):
        report_batch(runner, forced, streams, plain_read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", default=",".join(str(2**power) for power in range(4, 16)), type=numbers)
    arguments = parser.parse_args()
    runner = open_synthetic(read_config(num_gpu_experts=0), RAW)
    report(runner, measuring.ForcedRouting(runner), arguments.lengths)


if __name__ == "__main__":
    main()
