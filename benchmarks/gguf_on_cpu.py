"""With no GPU: GGUF files of the real Granite model in hybrid-moe and in llama.cpp, whose tools must be on the PATH.

Targets for each file: decode and prefill ahead of llama.cpp's native build, and a KL divergence from transformers in
float32 within 5% of llama.cpp's or lower. Both programs must also make the same token ids of the text.
"""

import argparse
import functools
from pathlib import Path

import torch
from torch import Tensor

import hybrid_moe
from benchmarks.accuracy import GRANITE, divergence, reference
from benchmarks.peers import llama_cpp
from cpu_kernels import topology
from hybrid_moe.model import Model
from hybrid_moe.tools import measuring

_PROMPT = 512
_STEPS = 32


@functools.cache
def _expected(ids: tuple[int, ...]) -> Tensor:
    return reference(GRANITE, torch.tensor(ids))


def compare_accuracy(model: Model, path: Path, text: Path, tokens: int, threads: int) -> str:
    ids, peer_rows = llama_cpp.log_shares(path, text, tokens, threads)
    same_ids = model._session.text.encode(text.read_text("utf-8"))[:tokens] == ids.tolist()
    compared = slice(-1 - len(peer_rows), -1)
    expected = _expected(tuple(ids.tolist()))[compared]
    ours = divergence(expected, model(ids[None])[0, compared].log_softmax(-1))
    theirs = divergence(expected, peer_rows)
    return f"KL divergence {ours:.4f}, llama.cpp {theirs:.4f}: {ours / theirs:.2f}x; same ids: {same_ids}"


def compare_speed(model: Model, path: Path, threads: int, rounds: int) -> str:
    """The programs take turns, and each one's best counts. llama.cpp's repacked weights are not always its fastest."""
    runner = model._session.runner
    speeds = []
    for _ in range(rounds):
        our_prefill = _PROMPT / measuring.time_prefill(runner, _PROMPT, repeats=1)
        our_decode = 1 / min(measuring.time_decode(runner, 1, _STEPS, None).seconds for _ in range(2))
        prefills, decode = llama_cpp.speeds(path, [_PROMPT], _STEPS, "-t", threads, "-r", 1, "--repack", "0,1")
        speeds.append((our_prefill, prefills[_PROMPT], our_decode, decode))
    our_prefill, prefill, our_decode, decode = map(max, zip(*speeds, strict=True))
    return (
        f"prefill {our_prefill:.0f} tokens/s, llama.cpp {prefill:.0f}: {our_prefill / prefill:.2f}x; "
        f"decode {our_decode:.1f}, llama.cpp {decode:.1f}: {our_decode / decode:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help=f"of {GRANITE}")
    parser.add_argument("--text", type=Path, help="for the divergence: at least twice --tokens long")
    parser.add_argument("--tokens", default=1024, type=int, help="the second half of them is compared")
    parser.add_argument("--threads", default=topology.usable_cores(), type=int)
    parser.add_argument("--rounds", default=2, type=int, help="of timing; 0 for none")
    arguments = parser.parse_args()
    for path in arguments.files:
        model = hybrid_moe.load(path, device="cpu", cpu_threads=arguments.threads, speculation="off")
        if arguments.text:
            accuracy = compare_accuracy(model, path, arguments.text, arguments.tokens, arguments.threads)
            print(f"{path.stem}: {accuracy}", flush=True)
        if arguments.rounds:
            print(f"{path.stem}: {compare_speed(model, path, arguments.threads, arguments.rounds)}", flush=True)


if __name__ == "__main__":
    main()
