"""One GGUF file of Qwen3-30B-A3B's shape in hybrid-moe, llama.cpp and ik_llama.cpp, with all experts in RAM.

The weights are random and routing is uniform. Each peer runs with two sets of flags, and its best figures count.
Targets for Q4_K_M: 1.8 times the better peer's decode and its prefill of 512, and CPU experts at 80% of a plain read.
For Q4_0: 1.8 times its prefill of 64, and twice its prefill of 512 and its decode.
For the grid types: decode ahead of both.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import hybrid_moe
from benchmarks.layers import numbers
from benchmarks.peers import llama_cpp
from benchmarks.random_gguf import MIXES, write_random_qwen3
from cpu_kernels import topology
from hybrid_moe.tools import measuring
from hybrid_moe.tools.shapes import synthetic_config

_STEPS = 32
_LEAST_PICKED = 115  # of 128 experts, where uniform routing gives 126
_LONGEST_ON_CPU = 64  # longer prompts are faster with experts streamed to the GPU


class PeerRun(NamedTuple):
    name: str
    flags: str
    repacks: bool  # the experts, for the CPU. That speeds decode, and keeps prefill from streaming them


class Speeds(NamedTuple):
    """Tokens a second."""

    prefill: dict[int, float]
    decode: float

    def __str__(self) -> str:
        prefills = [f"prefill of {length} {speed:,.0f}" for length, speed in self.prefill.items()]
        return ", ".join([f"decode {self.decode:.1f}", *prefills])


_LLAMA_CPP = "-ncmoe 48 -fa on -lm none"
_IK = "-ngl 99 --n-cpu-moe 48 -fa 1 -mmp 0"
PEER_RUNS = [
    PeerRun("ik_llama.cpp", f"{_IK} -rtr 1 -thp 1", repacks=True),
    PeerRun("llama.cpp", f"{_LLAMA_CPP} -b 8192 -ub 8192", repacks=False),
    PeerRun("ik_llama.cpp", f"{_IK} -b 8192 -ub 8192", repacks=False),
    PeerRun("llama.cpp", f"{_LLAMA_CPP} --no-host 1", repacks=True),
]


def check_routing(model: hybrid_moe.Model) -> None:
    """Our routing is forced to be uniform, and a peer's is the file's own, so that must be uniform too."""
    ids = torch.randint(model._session.runner.spec.vocabulary, (1, 64), generator=torch.Generator().manual_seed(0))
    picked = [len(of_layer.unique()) for of_layer in model.routed_experts(ids)[0].unbind(1)]
    print(f"64 random tokens pick {min(picked)} to {max(picked)} experts in a layer", flush=True)
    if min(picked) < _LEAST_PICKED:
        raise SystemExit("This file's routing is not uniform. Delete it, and it is written again.")


def time_ours(path: Path, lengths: list[int]) -> Speeds:
    model = hybrid_moe.load(path, num_gpu_experts=0, speculation="off")
    check_routing(model)
    runner = model._session.runner
    forced = measuring.ForcedRouting(runner)
    prefill = {length: length / measuring.time_prefill(runner, length, repeats=2) for length in lengths}
    foreseen = min(measuring.time_decode(runner, 16, _STEPS, forced).seconds for _ in range(3))
    forced.predicted = 0
    unforeseen = min((measuring.time_decode(runner, 16, _STEPS, forced) for _ in range(3)), key=lambda run: run.seconds)
    expert_read = unforeseen.cpu_expert_bytes / unforeseen.cpu_expert_seconds
    plain_read = measuring.plain_read(runner)
    print(
        f"hybrid-moe with no pick foreseen: decode {1 / unforeseen.seconds:.1f}, with CPU experts at "
        f"{expert_read / 1e9:.0f} GB/s, {expert_read / plain_read:.0%} of a plain read",
        flush=True,
    )
    return Speeds(prefill, 1 / foreseen)


def time_peer(run: PeerRun, program: str, path: Path, lengths: list[int]) -> Speeds:
    cores = topology.usable_cores()
    threads = str(max(1, cores - 1))
    if run.repacks:
        threads += f",{cores}"
        lengths = [length for length in lengths if length <= _LONGEST_ON_CPU]
    flags = [*run.flags.split(), "-t", threads, "-r", 2]
    return Speeds(*llama_cpp.speeds(path, lengths, _STEPS, *flags, program=program))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="written if absent: 19 GB for Q4_K_M")
    parser.add_argument("--mix", default="Q4_K_M", choices=MIXES)
    parser.add_argument("--layers", default=48, type=int)
    parser.add_argument("--lengths", default="64,512,8192", type=numbers, help="of prompts; 0 for none")
    parser.add_argument("--llama-cpp", help="its llama-bench")
    parser.add_argument("--ik-llama-cpp", help="its llama-bench")
    arguments = parser.parse_args()
    lengths = [length for length in arguments.lengths if length]
    if not arguments.file.exists():
        raw = synthetic_config("qwen3-30b-a3b", "bf16", depth=arguments.layers)
        write_random_qwen3(arguments.file, raw, arguments.mix)

    # In a process of its own, so that its workers and its pinned memory are gone before the peers start.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        ours = process.submit(time_ours, arguments.file, lengths).result()
    print(f"hybrid-moe, with {measuring.PREDICTED:.0%} of picks foreseen: {ours}", flush=True)
    programs = {"llama.cpp": arguments.llama_cpp, "ik_llama.cpp": arguments.ik_llama_cpp}
    peers = []
    for run in PEER_RUNS:
        if not programs[run.name]:
            continue
        try:
            peers.append(time_peer(run, programs[run.name], arguments.file, lengths))
            print(f"{run.name} {run.flags}: {peers[-1]}", flush=True)
        except RuntimeError as error:
            print(f"{run.name} {run.flags} gave no result: {error}", flush=True)
    if peers:
        print(f"Decode: {ours.decode / max(peer.decode for peer in peers):.2f} times the best of these")
    for length in lengths:
        speeds = [peer.prefill[length] for peer in peers if length in peer.prefill]
        if speeds:
            print(f"Prefill of {length}: {ours.prefill[length] / max(speeds):.2f} times")


if __name__ == "__main__":
    main()
