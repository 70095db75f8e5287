"""Two long prompts take turns in a KV cache that holds one. Weights are random, in 4 bits.

Target: a prompt of 16k tokens comes back from RAM ten times faster than it is computed.
"""

import argparse
import gc
import time

import numpy as np

from hybrid_moe.config import read_config
from hybrid_moe.engine.request import Request
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.scheduler import Scheduler
from hybrid_moe.loader.load import open_synthetic
from hybrid_moe.tools.shapes import synthetic_config


def first_token_seconds(scheduler: Scheduler, prompt: list[int]) -> float:
    start = time.perf_counter()
    scheduler.complete([Request(prompt.copy(), 1, lambda logits: 0)])
    return time.perf_counter() - start


def report_turns(name: str, runner: Runner, tokens: int) -> None:
    scheduler = Scheduler(runner)
    prompts = np.random.default_rng(0).integers(runner.spec.vocabulary, size=(2, tokens)).tolist()
    computed = min(first_token_seconds(scheduler, prompt) for prompt in prompts)
    copied = [first_token_seconds(scheduler, prompt) for prompt in prompts * 2]
    print(
        f"{name}: {tokens} tokens computed in {computed:.2f} s, and back from RAM in {1e3 * copied[0]:.0f} ms the "
        f"first time and {1e3 * max(copied[1:]):.0f} ms at most after that",
        flush=True,
    )


def compare(name: str, tokens: int, gpu_experts: int) -> None:
    shape, _, depth = name.partition(":")
    config = read_config(num_gpu_experts=gpu_experts, max_context=tokens + 64, max_batch=1)
    runner = open_synthetic(config, synthetic_config(shape, "int4", depth=int(depth or 0)))
    report_turns(name, runner, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["qwen3-30b-a3b"], help="each with :N for fewer layers")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--gpu-experts", type=int, default=0, help="in each layer")
    arguments = parser.parse_args()
    for name in arguments.shapes:
        compare(name, arguments.tokens, arguments.gpu_experts)
        gc.collect()


if __name__ == "__main__":
    main()
