"""The product of an expert's gate and up, as `layout.Activation` defines it."""

import dataclasses

import numpy as np
from numba import types

from cpu_kernels.emit import Emitter, Value, operation
from cpu_kernels.intrinsics import filled, record
from cpu_kernels.layout import Activation
from cpu_kernels.vectors import FLOATS, LANES, VECTOR, emit_exp, emit_maximum, emit_minimum

_ACTIVATION, _ = record("normal", "slope cubic gate_limit limit up_limit up_offset gate_cap up_cap")
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)  # Abramowitz and Stegun, 7.1.26


def describe_activation(activation: Activation) -> np.ndarray:
    """The record whose address `activate` takes."""
    return filled(_ACTIVATION, **dataclasses.asdict(activation))


def _gelu(e: Emitter, x: Value) -> Value:
    zero = FLOATS(0.0)
    magnitude = emit_maximum(e, e.fsub(zero, x), x)
    t = e.fdiv(FLOATS(1.0), e.fadd(FLOATS(1.0), e.fmul(FLOATS(0.3275911 * 0.5**0.5), magnitude)))
    series = zero
    for coefficient in reversed(_ERFC):
        series = e.fmul(e.fadd(series, FLOATS(coefficient)), t)
    gaussian = emit_exp(e, e.fmul(e.fmul(FLOATS(-0.5), x), x))
    tail = e.fmul(e.fmul(e.fmul(FLOATS(0.5), magnitude), series), gaussian)
    return e.fsub(emit_maximum(e, zero, x), tail)


def _soft_cap(e: Emitter, x: Value, cap: Value) -> Value:
    """cap * tanh(x / cap)"""
    growth = emit_exp(e, e.fdiv(e.fadd(x, x), cap))
    return e.fsub(cap, e.fdiv(e.fadd(cap, cap), e.fadd(FLOATS(1.0), growth)))


def _swish(e: Emitter, factor: Value, x: Value, slope: Value, cubic: Value) -> Value:
    """factor * sigmoid(slope * x + cubic * x^3)"""
    exponent = e.fmul(x, e.fsub(e.fneg(slope), e.fmul(e.fmul(cubic, x), x)))
    return e.fdiv(factor, e.fadd(FLOATS(1.0), emit_exp(e, exponent)))


def emit_activate(e: Emitter, activation: Value, gate: Value, up: Value) -> Value:
    """For the address of a record from `describe_activation`, and vectors of 16 floats."""
    settings = e.read_record(_ACTIVATION, activation)
    gate = emit_minimum(e, e.splat(settings.gate_limit, LANES), gate)
    activated = e.variable(gate)
    capped_up = e.variable(up)
    with e.if_then(e.fcmp_ordered("!=", settings.gate_cap, settings.gate_cap.type(0)), likely=False):
        e.store(_soft_cap(e, gate, e.splat(settings.gate_cap, LANES)), activated)
        e.store(_soft_cap(e, up, e.splat(settings.up_cap, LANES)), capped_up)
    with e.if_else(e.is_set(settings.normal), likely=False) as (normal, sigmoid):
        with normal:
            e.store(_gelu(e, gate), activated)
        with sigmoid:
            slope = e.splat(settings.slope, LANES)
            e.store(_swish(e, e.load(activated), gate, slope, e.splat(settings.cubic, LANES)), activated)
    gate = emit_minimum(e, e.splat(settings.limit, LANES), e.load(activated))
    up_limit = e.splat(settings.up_limit, LANES)
    up = emit_maximum(e, e.fneg(up_limit), emit_minimum(e, up_limit, e.load(capped_up)))
    return e.fmul(gate, e.fadd(up, e.splat(settings.up_offset, LANES)))


activate = operation(VECTOR(types.int64, VECTOR, VECTOR), emit_activate)
