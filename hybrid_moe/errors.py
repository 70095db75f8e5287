"""The errors that users see. Each message names the cause and a fix."""

import difflib
import reprlib
from collections.abc import Iterable


class HybridMoeError(Exception):
    """The base of all errors that hybrid-moe raises on purpose."""


class ConfigError(HybridMoeError, ValueError):
    """A setting or an argument is wrong, or does not fit this machine."""


class CheckpointError(HybridMoeError):
    """A checkpoint cannot be found, is damaged, or is of a kind that hybrid-moe does not run."""


_short = reprlib.Repr()
_short.maxstring, _short.maxlevel = 120, 2
quoted = _short.repr  # for users' values: bounded, with control characters escaped


def size(nbytes: float) -> str:
    return (
        f"{nbytes / 2**30:.1f} GiB"
        if abs(nbytes) >= 2**30
        else f"{nbytes / 2**20:.{0 if nbytes >= 10 << 20 else 1}f} MiB"
    )


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word[:200], choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(choices)}."


def one_line(error: BaseException | str) -> str:
    """What a library said, to quote inside our own message."""
    return (
        " ".join("".join(c if c.isprintable() else " " for c in str(error)[:400]).split()).rstrip(".")
        or type(error).__name__
    )
