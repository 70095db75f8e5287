"""Chooses among the GGUF files of a folder or a repository, and finds the parts of a split set."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from hybrid_moe.errors import CheckpointError, quoted

MAX_PARTS = 1024

_DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)
_MMPROJ_TAGS = ("BF16", "F16", "F32", "Q8_0")  # best first: towers are trained in bfloat16
_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> list[str]:
    """The names of all files in the set that this one belongs to."""
    part = _PART.fullmatch(name)
    if not part:
        return [name]
    count = int(part["count"])
    if not 1 <= count <= MAX_PARTS:
        raise CheckpointError(f"{quoted(name)} is one of {count} parts, and the limit is {MAX_PARTS}. Check its name.")
    return [f"{part['stem']}-{number:05}-of-{count:05}{part['suffix']}" for number in range(1, count + 1)]


def _stem(name: str) -> str:
    part = _PART.fullmatch(name)
    return part["stem"] if part else name[: -len(".gguf")]


def _comparable(text: str) -> str:
    return text.lower().replace("-", "_")


def _with_tag(stems: Iterable[str], tag: str) -> list[str]:
    """Those that end in it, or else those that have it as a word. `Q4_K_M` also finds unsloth's `UD-Q4_K_M`."""
    word = re.escape(_comparable(tag))
    for pattern in (rf"(^|(?<!_ud)[_./]){word}$", rf"[_./]{word}$", rf"(^|[_./]){word}[_./]"):
        matching = [stem for stem in stems if re.search(pattern, _comparable(stem))]
        if matching:
            return matching
    return []


def choose_mmproj(names: Iterable[str]) -> str | None:
    """The vision tower among a repository's files, if it has one."""
    towers = (name for name in names if is_gguf(name) and "mmproj" in PurePosixPath(name).name.lower())
    by_stem = {_stem(name): name for name in sorted(towers)}
    preferred = [stem for tag in _MMPROJ_TAGS for stem in _with_tag(list(by_stem), tag)]
    return next((by_stem[stem] for stem in (*preferred, *by_stem)), None)


def choose_file(names: Iterable[str], tag: str, origin: str) -> str:
    """A file of the set that a tag names: a quantization such as Q4_K_M, or a file's name."""
    models = (name for name in names if is_gguf(name) and not _NO_MODEL.search(PurePosixPath(name).name))
    by_stem = {_stem(name): name for name in models}
    if not by_stem:
        raise CheckpointError(
            f"{origin} has no GGUF file of a model. Check the name, or leave out the `:` and the tag."
        )
    if not tag and len(by_stem) == 1:
        return next(iter(by_stem.values()))
    wanted = _stem(tag) if is_gguf(tag) else tag or _DEFAULT_TAG
    matching = _with_tag(list(by_stem), wanted)
    if len(matching) == 1:
        return by_stem[matching[0]]
    choices = ", ".join(quoted(stem) for stem in (matching or sorted(by_stem))[:_LISTED])
    raise CheckpointError(
        f"{origin} has {'several GGUF files' if matching else 'no GGUF file'} for {quoted(wanted)}. After a `:`, give "
        f"the end of one of these names: {choices}."
    )
