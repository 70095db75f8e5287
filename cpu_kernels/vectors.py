"""Sixteen floats as one value in Numba code. LLVM splits it on CPUs with narrower registers."""

import math
import operator
from typing import Any

from numba import types
from numba.extending import models, overload, register_model

from cpu_kernels.emit import F32, I16, I32, Emitter, Value, Vec, operation, procedure
from cpu_kernels.jit import helper

_FLOATS, _WORDS = Vec(F32, 16), Vec(I32, 16)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("float32x16")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, _FLOATS)


_vector, _address = Vector(), types.int64
_unary, _binary, _reduce = _vector(_vector), _vector(_vector, _vector), types.float32(_vector)


def _overload(python: Any, instruction: str) -> None:
    apply = operation(_binary, lambda e, a, b: getattr(e, instruction)(a, b))
    overload(python, strict=False)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _vector else None)


_overload(operator.add, "fadd")
_overload(operator.sub, "fsub")
_overload(operator.mul, "fmul")
_overload(operator.truediv, "fdiv")


def _pick(e: Emitter, test: str, a: Value, b: Value) -> Value:
    """`a` if it passes the test against `b`, else `b`. A NaN in `b` is kept."""
    return e.select(e.fcmp_ordered(test, a, b), a, b)


def _fold(e: Emitter, values: Value, combine: Any) -> Value:
    for half in (8, 4, 2, 1):
        values = combine(e.shuffle(values, values, range(half)), e.shuffle(values, values, range(half, 2 * half)))
    return e.extract_element(values, I32(0))


def _exp(e: Emitter, x: Value) -> Value:
    """2^n * e^r with |r| <= ln(2) / 2, to 2e-7 relative. Zero below -87, and infinite above 88.3."""
    clamped = _pick(e, "<", _FLOATS(89.0), _pick(e, ">", _FLOATS(-87.0), x))
    n = e.invoke("llvm.rint.v16f32", _FLOATS, e.fmul(clamped, _FLOATS(1 / math.log(2))))
    ln2_high = 0.693359375  # few enough bits that its product with n is exact
    r = e.madd(n, _FLOATS(ln2_high - math.log(2)), e.madd(n, _FLOATS(-ln2_high), clamped))
    series = _FLOATS(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = e.madd(series, r, _FLOATS(1 / math.factorial(power)))
    exponent = e.shl(
        e.bitcast(e.fadd(n, _FLOATS(2.0**23 + 127)), _WORDS), _WORDS(23)
    )  # the sum's low bits hold n + 127
    return e.select(e.fcmp_ordered("<", x, _FLOATS(-87.0)), _FLOATS(0.0), e.fmul(series, e.bitcast(exponent, _FLOATS)))


def _stream_bf16(e: Emitter, address: Value, low: Value, high: Value) -> None:
    line = e.shuffle(e.to_bf16(low), e.to_bf16(high), range(32))
    written = e.store(line, e.pointer(address, line.type), align=64)
    written.set_metadata("nontemporal", e.module.add_metadata([I32(1)]))


load = operation(_vector(_address), lambda e, at: e.read(_FLOATS, at))
store = operation(types.void(_address, _vector), lambda e, at, value: e.write(value, at))
load_bf16 = operation(_vector(_address), lambda e, at: e.from_bf16(e.read(Vec(I16, 16), at)))
store_bf16 = operation(types.void(_address, _vector), lambda e, at, value: e.write(e.to_bf16(value), at))
# A whole aligned line, past the caches. `drain` must follow before another thread may read it.
stream_bf16 = operation(types.void(_address, _vector, _vector), _stream_bf16)
drain = procedure(0, lambda e: e.fence("seq_cst"))
copy_line = procedure(2, lambda e, target, source: e.write(e.read(_WORDS, source), target))
splat = operation(_vector(types.float32), lambda e, value: e.splat(value, 16))
maximum = operation(_binary, lambda e, a, b: _pick(e, ">", a, b))
minimum = operation(_binary, lambda e, a, b: _pick(e, "<", a, b))
rint = operation(_unary, lambda e, x: e.invoke("llvm.rint.v16f32", _FLOATS, x))
round_bf16 = operation(_unary, lambda e, x: e.from_bf16(e.to_bf16(x)))
exp = operation(_unary, _exp)
total = operation(_reduce, lambda e, x: _fold(e, x, e.fadd))
largest = operation(_reduce, lambda e, x: _fold(e, x, lambda a, b: _pick(e, ">", a, b)))


@helper
def sigmoid(x: Any) -> Any:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))
