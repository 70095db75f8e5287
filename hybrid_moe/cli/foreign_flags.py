"""Tells people who type a flag of llama.cpp or vLLM what to use here."""

import re
from collections.abc import Collection

_PLACEMENT = "Attention and as many experts as fit go on the GPU by default. --num-gpu-experts N sets N in each layer."

_LLAMA_CPP = {
    "-m -hf -hfr --hf-repo -hff --hf-file": "Give the path or the Hub id right after the command, or as --model.",
    "-mm": "Use --mmproj.",
    "--no-mmproj": "Use --mmproj none.",
    "-c --ctx-size": "Use --max-context.",
    "-ngl --gpu-layers --n-gpu-layers": f"{_PLACEMENT} --device cpu leaves the GPU unused.",
    "-cmoe --cpu-moe": "Use --num-gpu-experts 0, or leave it out to fill the GPU with experts.",
    "-ncmoe --n-cpu-moe -ot --override-tensor": f"{_PLACEMENT} --layers makes exceptions.",
    "--moe-cache-mib": "The expert cache takes what is left of --gpu-memory.",
    "-fitt --fit-target": "Use --gpu-memory with a size, such as 11GiB.",
    "-t --threads -tb --threads-batch": "Use --cpu-threads.",
    "--numa": "Use --numa-nodes.",
    "-dev": "Use --device.",
    "-mg --main-gpu": "Choose the GPU with the environment variable CUDA_VISIBLE_DEVICES.",
    "-sm --split-mode -ts --tensor-split": "Use --tensor-parallel or --expert-parallel.",
    "-b --batch-size -ub --ubatch-size": "Use --chunked-prefill-size.",
    "-np --parallel": "Use --max-batch.",
    "-ctk --cache-type-k -ctv --cache-type-v": "Use --kv-cache-dtype fp8.",
    "-cram --cache-ram": "Use --prompt-cache-ram.",
    "--spec-type": "Use --speculation.",
    "-md --model-draft --spec-draft-model": "Leave it out: drafts come from the context or the model's own MTP head.",
    "--draft --draft-n --draft-max --spec-draft-n-max": "Use --draft-tokens.",
    "--rope-scale --yarn-orig-ctx": "Use --rope-scaling.",
    "-fa --flash-attn --jinja -cb --cont-batching --metrics": "Leave it out: that is always on.",
    "-fit --fit -kvu --kv-unified --no-context-shift": "Leave it out: that is always so.",
    "--reasoning-format": "Leave it out: reasoning always comes apart from the answer.",
    "-rea --reasoning --reasoning-budget": "Use --thinking on or off, or --reasoning-effort.",
    "--no-mmap --mlock -lm --load-mode": "Leave it out: weights are always read into memory.",
    "-p": "Use --prompt.",
    "-f --file": "Use --prompt-file.",
    "-sys --system-prompt": "Use --system.",
    "-r --reverse-prompt": "Use --stop.",
    "-n --predict --n-predict": "Use --max-new-tokens.",
    "-s": "Use --seed.",
    "--temp": "Use --temperature.",
    "--repeat-penalty": "Use --repetition-penalty.",
    "-cnv --conversation -i --interactive": "Use the command `hybrid-moe chat`.",
    "-a --alias": "Use --served-model-name.",
    "--chat-template-file": "Use --chat-template.",
    "--cors-origins": "Use --allow-origin.",
}
_VLLM = {
    "--max-model-len": "Use --max-context.",
    "--max-num-seqs": "Use --max-batch.",
    "--max-num-batched-tokens": "Use --chunked-prefill-size.",
    "--gpu-memory-utilization": "Use --gpu-memory with a size, such as 11GiB.",
    "-tp --tensor-parallel-size": "Use --tensor-parallel.",
    "--enforce-eager": "Use --cuda-graph false.",
    "--trust-remote-code": "Leave it out: no code from a checkpoint is ever run.",
    "--tool-call-parser --reasoning-parser --enable-auto-tool-choice": "Leave it out: the chat template decides that.",
}


def translate(flag: str, known_flags: Collection[str]) -> str | None:
    """The message for another program's flag. None if it is none, or is also one of the command's `known_flags`."""
    if flag in known_flags:
        return None
    for program, table in (("llama.cpp", _LLAMA_CPP), ("vLLM", _VLLM)):
        for spellings, advice in table.items():
            if flag not in spellings.split():
                continue
            ours = re.search(r"--[a-z-]+", advice)
            if ours and ours[0] not in known_flags:
                advice = f"Ours is {ours[0]}, which this command does not take."
            return f"{flag} is {program}'s flag. {advice}"
    return None
