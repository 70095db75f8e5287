"""The options of one generation, checked in the same way as keywords and as flags."""

import contextlib
from typing import Any

from hybrid_moe.config import Parser, whole_number
from hybrid_moe.errors import ConfigError, quoted

DEFAULT_NEW_TOKENS = 512


def number(low: float, high: float) -> Parser:
    def parse(key: str, value: Any) -> float:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and low <= float(value) <= high:
                return float(value)
        raise ConfigError(f"{key}: {quoted(value)} is not allowed. Use a number from {low} to {high}.")

    return parse


SAMPLING = {
    "max_new_tokens": whole_number(0, 1 << 40),
    "temperature": number(0, 100),
    "top_k": whole_number(0, 1 << 30),
    "top_p": number(0, 1),
    "seed": whole_number(0, 2**64 - 1),
}
# What a checkpoint's generation_config.json may set, and what transformers takes where it does not.
DEFAULTS = {
    "temperature": (SAMPLING["temperature"], 1),
    "top_k": (SAMPLING["top_k"], 50),
    "top_p": (SAMPLING["top_p"], 1),
    "min_p": (number(0, 1), 0),
    "repetition_penalty": (number(0.01, 100), 1),
}
