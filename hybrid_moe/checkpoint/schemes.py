"""Chooses the reader for a checkpoint's `quantization_config`."""

import re
from pathlib import Path
from typing import Any

from hybrid_moe.checkpoint.compressed_tensors import CompressedTensors
from hybrid_moe.checkpoint.gptq import Awq, Gptq
from hybrid_moe.checkpoint.scheme import Scheme, refusal
from hybrid_moe.checkpoint.shards import read_json
from hybrid_moe.checkpoint.small_floats import Fp8, ModelOpt, Mxfp4
from hybrid_moe.checkpoint.source import SCHEME_FILES
from hybrid_moe.errors import CheckpointError, one_line, quoted

_READERS: dict[str, Any] = {
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": lambda config: Mxfp4(),
}


def described_scheme(raw: dict[str, Any], folder: Path) -> Any:
    """From config.json, or from the file of its own in which an older writer put it."""
    text = raw.get("text_config")
    if found := raw.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config")):
        return found
    for name, method in SCHEME_FILES.items():
        if (folder / name).exists():
            found = read_json(folder / name)
            return {"quant_method": method} | (inner if isinstance(inner := found.get("quantization"), dict) else found)
    return None


def read_scheme(config: Any) -> Scheme:
    if not config:
        return Scheme()
    try:
        method = str(config.get("quant_method", "modelopt" if "quant_algo" in config else None)).lower()
        if method not in _READERS:
            raise refusal(f"the quantization method {quoted(config.get('quant_method'))}")
        return _READERS[method](config)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(f"The quantization_config in config.json is damaged: {one_line(error)}.") from None
