"""The options of one generation, checked in the same way as keywords and as flags."""

from hybrid_moe.config import number, whole_number

DEFAULT_NEW_TOKENS = 512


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
