"""The product of an expert's gate and up, as `layout.Activation` defines it."""

import dataclasses
from typing import Any

import numpy as np

from cpu_kernels import vectors as v
from cpu_kernels.intrinsics import filled, record
from cpu_kernels.jit import helper
from cpu_kernels.layout import Activation

_RECORD, activation_at = record("normal", "slope cubic gate_limit limit up_limit up_offset")
_ERFC = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429  # Abramowitz and Stegun, 7.1.26


def describe_activation(activation: Activation) -> np.ndarray:
    return filled(_RECORD, **dataclasses.asdict(activation))


@helper
def _gelu(x: Any) -> Any:
    zero = v.splat(0.0)
    size = v.maximum(zero - x, x)
    t, series = v.splat(1.0) / (v.splat(1.0) + v.splat(0.3275911 * 0.5**0.5) * size), zero
    for power in range(4, -1, -1):
        series = (series + v.splat(_ERFC[power])) * t
    return v.maximum(zero, x) - v.splat(0.5) * size * series * v.exp(v.splat(-0.5) * x * x)


@helper
def activate(kind: Any, gate: Any, up: Any) -> Any:
    gate = v.minimum(v.splat(kind.gate_limit), gate)
    if kind.normal:
        gate = _gelu(gate)
    else:
        gate = gate / (v.splat(1.0) + v.exp(gate * (v.splat(-kind.slope) - v.splat(kind.cubic) * gate * gate)))
    up = v.maximum(v.splat(-kind.up_limit), v.minimum(v.splat(kind.up_limit), up))
    return v.minimum(v.splat(kind.limit), gate) * (up + v.splat(kind.up_offset))
