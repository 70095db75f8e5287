"""Runs llama.cpp's own tools, which must be on the PATH."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch


def speeds(
    model: Path, prompts: list[int], new_tokens: int, *flags: object, program: str = "llama-bench", **variables: str
) -> tuple[dict[int, float], float]:
    """Tokens a second for each prompt length, and for decode: the best among the combinations that `flags` list."""
    lengths = ",".join(map(str, prompts or [0]))
    command = [program, "-m", model, "-p", lengths, "-n", new_tokens, "-o", "json", *flags]
    result = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{program} ended with status {result.returncode}: {result.stderr[-500:]}")
    best = {0: 0.0}
    for row in json.loads(result.stdout[result.stdout.index("[\n") :]):  # ik_llama.cpp prints notes first
        best[row["n_prompt"]] = max(best.get(row["n_prompt"], 0), *row["samples_ts"])
    return {length: best[length] for length in prompts}, best[0]


def log_shares(model: Path, text: Path, tokens: int, threads: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first ids of a text, and log probabilities from its middle up to its last token but one.

    A build with BLAS multiplies batches of this size in float32, and not on the kernels that it decodes with.
    """
    with tempfile.NamedTemporaryFile() as file:
        flags = f"-c {tokens} -b {tokens} -ub 512 --chunks 1 -t {threads}"
        command = ["llama-perplexity", "-m", model, "-f", text, *flags.split()]
        subprocess.run([*map(str, command), "--kl-divergence-base", file.name], check=True, capture_output=True)
        data = np.fromfile(file.name, np.int32)
    context, vocabulary = data[2:4]
    rows = data[5 + context :].reshape(-1, (vocabulary + 1) // 2 + 2)  # a step, a floor, and 16 bits for each token
    step, floor = rows[:, :2].view(np.float32).T[:, :, None]
    found = floor + step * rows[:, 2:].view(np.uint16)[:, :vocabulary]
    return torch.from_numpy(data[5 : 5 + context]).long(), torch.from_numpy(found)
