"""The product of an expert's gate and up, as `layout.Activation` defines it."""

import dataclasses
import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from cpu_kernels.emit import I32, Emitter, Value, Vec
from cpu_kernels.intrinsics import filled, record
from cpu_kernels.layout import SWIGLU, Activation
from cpu_kernels.vectors import FLOATS, LANES, emit_exp, emit_maximum, emit_minimum

_ACTIVATION, _ = record("swiglu normal", "slope cubic gate_limit limit up_limit up_offset gate_cap up_cap")
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)  # Abramowitz and Stegun, 7.1.26
_EXP2 = (0.99992807, 0.69326099, 0.24261112, 0.05517167)  # the cubic nearest to 2^x between -0.5 and 0.5
_ROUNDER = 1.5 * 2**23


def describe_activation(activation: Activation) -> np.ndarray:
    """The record whose address `emit_activate` takes."""
    return filled(_ACTIVATION, swiglu=activation == SWIGLU, **dataclasses.asdict(activation))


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


def _rough_exp2(e: Emitter, x: Value) -> Value:
    """2^x to 1e-4 relative, for x held between -64 and 64."""
    words = Vec(I32, LANES)
    clamped = emit_minimum(e, FLOATS(64.0), emit_maximum(e, FLOATS(-64.0), x))
    biased = e.fadd(clamped, FLOATS(_ROUNDER))  # its low bits hold the nearest integer
    nearest = e.fsub(e.invoke(f"llvm.arithmetic.fence.v{LANES}f32", FLOATS, biased), FLOATS(_ROUNDER))
    fraction = e.fsub(clamped, e.invoke(f"llvm.arithmetic.fence.v{LANES}f32", FLOATS, nearest))
    series = FLOATS(_EXP2[-1])
    for coefficient in reversed(_EXP2[:-1]):
        series = e.madd(series, fraction, FLOATS(coefficient))
    return e.bitcast(e.add(e.bitcast(series, words), e.shl(e.bitcast(biased, words), words(23))), FLOATS)


def _times_sigmoid(e: Emitter, factor: Value, x: Value, rough: bool) -> Value:
    power = _rough_exp2(e, e.fmul(x, FLOATS(-1 / math.log(2)))) if rough else emit_exp(e, e.fneg(x))
    return e.fdiv(factor, e.fadd(FLOATS(1.0), power))


def _any_product(e: Emitter, settings: SimpleNamespace, gate: Value, up: Value, rough: bool) -> Value:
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
            slope = e.madd(e.fmul(e.splat(settings.cubic, LANES), gate), gate, e.splat(settings.slope, LANES))
            e.store(_times_sigmoid(e, e.load(activated), e.fmul(gate, slope), rough), activated)
    gate = emit_minimum(e, e.splat(settings.limit, LANES), e.load(activated))
    up_limit = e.splat(settings.up_limit, LANES)
    up = emit_maximum(e, e.fneg(up_limit), emit_minimum(e, up_limit, e.load(capped_up)))
    return e.fmul(gate, e.fadd(up, e.splat(settings.up_offset, LANES)))


def emit_activate(
    e: Emitter, activation: Value, gates: Sequence[Value], ups: Sequence[Value], rough: bool = False
) -> list[Value]:
    """For the address of a record from `describe_activation`, and vectors of 16 floats.

    A `rough` sigmoid is right to 1e-4, which is enough after a matmul in 8 or 16 bits.
    """
    settings = e.read_record(_ACTIVATION, activation)
    products = [e.variable(gate) for gate in gates]
    with e.if_else(e.is_set(settings.swiglu), likely=True) as (swiglu, other):
        with swiglu:
            for product, gate, up in zip(products, gates, ups, strict=True):
                e.store(_times_sigmoid(e, e.fmul(gate, up), gate, rough), product)
        with other:
            for product, gate, up in zip(products, gates, ups, strict=True):
                e.store(_any_product(e, settings, gate, up, rough), product)
    return [e.load(product) for product in products]
