"""The options of one generation, checked in the same way as keywords and as flags."""

from hybrid_moe.config import number, whole_number

DEFAULT_NEW_TOKENS = 512

RANGES = {"temperature": (0, 100), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (0.01, 100)}
MAX_SAMPLING_TOP_K, MAX_SEED = 1 << 30, 2**64 - 1
SAMPLING = {
    "max_new_tokens": whole_number(0, 1 << 40),
    "temperature": number(*RANGES["temperature"]),
    "top_k": whole_number(0, MAX_SAMPLING_TOP_K),
    "top_p": number(*RANGES["top_p"]),
    "seed": whole_number(0, MAX_SEED),
}
# What a checkpoint's generation_config.json may set, and what transformers takes where it does not.
DEFAULTS = {
    "temperature": (SAMPLING["temperature"], 1),
    "top_k": (SAMPLING["top_k"], 50),
    "top_p": (SAMPLING["top_p"], 1),
    "min_p": (number(*RANGES["min_p"]), 0),
    "repetition_penalty": (number(*RANGES["repetition_penalty"]), 1),
}
