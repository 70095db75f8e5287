"""Chooses the reader for a checkpoint's `quantization_config`."""

import re
from typing import Any

from hybrid_moe.checkpoint.compressed_tensors import CompressedTensors
from hybrid_moe.checkpoint.fp8 import Fp8, fp8_block
from hybrid_moe.checkpoint.gptq import Gptq
from hybrid_moe.checkpoint.scheme import Scheme, refusal
from hybrid_moe.errors import CheckpointError, one_line, quoted


def read_scheme(config: Any, converting: bool = False) -> Scheme:
    """No kernel runs FP8, so it is read only for `converting` it."""
    if not config:
        return Scheme()
    try:
        method = str(config.get("quant_method")).lower()
        if block := fp8_block(method, config):
            if converting:
                return Fp8(block)
            raise CheckpointError(
                "This checkpoint uses FP8, which does not run as it is. Use its 16-bit version, or convert it with "
                "`hybrid-moe quantize`."
            )
        if method not in ("compressed-tensors", "gptq"):
            raise refusal(f"the quantization method {quoted(config.get('quant_method'))}")
        return Gptq(config) if method == "gptq" else CompressedTensors(config)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(f"The quantization_config in config.json is damaged: {one_line(error)}.") from None
