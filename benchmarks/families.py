"""A token of the large families with all experts in RAM, against its bytes at the measured bandwidths, and `plan`.

Weights are random, in 4 bits, and routing is uniform. A model that is too large for the RAM can have fewer layers, or
fewer experts in each. With fewer experts a token reads the same bytes of them, and only the routers shrink.
Targets: at most 1.3 times the bytes' time, plus 1.5 ms; `plan` within 15%.
"""

import argparse
import gc
import statistics
from typing import Any

import torch

from hybrid_moe.backends.hardware import choose_hardware
from hybrid_moe.backends.timing import gpu_read
from hybrid_moe.config import read_config
from hybrid_moe.engine.runner import Runner
from hybrid_moe.loader.inspection import inspect_synthetic
from hybrid_moe.loader.load import open_synthetic
from hybrid_moe.placement.budget import MemoryNeeds
from hybrid_moe.tools import measuring
from hybrid_moe.tools.machine import Machine
from hybrid_moe.tools.planning import Outlook, outlook
from hybrid_moe.tools.shapes import synthetic_config

_ROUNDS = 3
_DECODED_TOKENS = 24
_EXPERT_COUNT_KEYS = "num_experts", "num_local_experts", "n_routed_experts"  # a family reads one of them


def report_prefill(runner: Runner, needs: MemoryNeeds, tokens: int) -> None:
    torch.cuda.reset_peak_memory_stats()
    allocated_before = torch.cuda.memory_allocated()
    seconds = measuring.time_prefill(runner, tokens, repeats=1)
    used_scratch = torch.cuda.max_memory_allocated() - allocated_before
    planned_scratch = min(tokens, runner.chunk) * needs.scratch_per_token
    print(
        f"  prefill of {tokens}: {tokens / seconds:.0f} tokens/s, "
        f"in {used_scratch / planned_scratch:.0%} of the planned scratch",
        flush=True,
    )


def cut_config(name: str) -> dict[str, Any]:
    """From SHAPE, SHAPE:LAYERS or SHAPE:LAYERS:EXPERTS, where an empty number cuts nothing."""
    shape, depth, experts = f"{name}::".split(":")[:3]
    raw = synthetic_config(shape, "int4", depth=int(depth or 0))
    return raw | dict.fromkeys(_EXPERT_COUNT_KEYS, int(experts)) if experts else raw


def report_decode(
    name: str, runner: Runner, needs: MemoryNeeds, forced: measuring.ForcedRouting, expected: Outlook
) -> None:
    """Decoding and the plain read take turns, since a shared host's bandwidth drifts. Each counts with its median."""
    decodes = []
    ram_bandwidths = []
    for _ in range(_ROUNDS):
        decodes.append(measuring.time_decode(runner, 16, _DECODED_TOKENS, forced))
        ram_bandwidths.append(measuring.plain_read(runner))
    decodes.sort(key=lambda each: each.seconds)
    decode = decodes[_ROUNDS // 2]
    ram_bandwidth = statistics.median(ram_bandwidths)
    ideal_seconds = decode.cpu_expert_bytes / ram_bandwidth + (needs.dense + 2 * needs.state) / gpu_read()
    target_seconds = 1.3 * ideal_seconds + 1.5e-3
    print(
        f"{name}: {1e3 * decode.seconds:.2f} ms ({1e3 * decodes[0].seconds:.2f} to {1e3 * decodes[-1].seconds:.2f}), "
        f"{1e3 * decode.cpu_expert_seconds:.2f} of them in CPU experts; "
        f"target {1e3 * target_seconds:.2f} at {ram_bandwidth / 1e9:.0f} GB/s; "
        f"plan {expected.tokens_per_second * decode.seconds - 1:+.0%} in speed",
        flush=True,
    )


def compare(name: str, prompt_tokens: int) -> None:
    config = read_config(num_gpu_experts=0)
    raw = cut_config(name)
    model = inspect_synthetic(config, raw)
    needs = model.model_weights.needs(choose_hardware(config))
    allocated_before = torch.cuda.memory_allocated()
    expected = outlook(config, model, Machine(measure_again=True))
    plan = expected.plan
    planned_bytes = needs.dense + needs.ring + plan.cache * needs.kv_per_token + plan.states * needs.state
    planned_bytes += needs.window_bytes(plan.window_pages)

    runner = open_synthetic(config, raw)
    held_bytes = torch.cuda.memory_allocated() - allocated_before
    report_decode(name, runner, needs, measuring.ForcedRouting(runner), expected)
    print(f"  plan {planned_bytes / held_bytes - 1:+.1%} in memory", flush=True)
    if prompt_tokens:
        report_prefill(runner, needs, prompt_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = ["qwen3-30b-a3b", "qwen3.5-35b-a3b", "gpt-oss-120b", "deepseek-v3:19"]
    parser.add_argument("shapes", nargs="*", default=shapes, help="each as SHAPE[:LAYERS[:EXPERTS]]")
    parser.add_argument("--prompt-tokens", type=int, default=4096, help="0 for no prefill")
    arguments = parser.parse_args()
    for name in arguments.shapes:
        compare(name, arguments.prompt_tokens)
        gc.collect()


if __name__ == "__main__":
    main()
