"""Shorthand for writing LLVM IR, and the bridge from such IR to a function that Numba code can call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, VOID = ir.HalfType(), ir.FloatType(), ir.VoidType()
Value = Any
Vec = ir.VectorType


class Emitter:
    """An IR builder whose addresses are plain int64 values. Other instructions pass through to llvmlite's."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def __getattr__(self, instruction: str) -> Any:
        return getattr(self.builder, instruction)

    def pointer(self, address: Value, kind: ir.Type = I8, offset: int = 0) -> Value:
        base = self.builder.gep(self.builder.inttoptr(address, I8.as_pointer()), [I64(offset)])
        return self.builder.bitcast(base, kind.as_pointer())

    def read(self, kind: ir.Type, address: Value, offset: int = 0) -> Value:
        return self.builder.load(self.pointer(address, kind, offset), align=1)

    def write(self, value: Value, address: Value, offset: int = 0) -> None:
        self.builder.store(value, self.pointer(address, value.type, offset), align=1)

    def index(self, base: Value, index: Value, stride: int | Value) -> Value:
        """base + index * stride"""
        return self.builder.add(base, self.builder.mul(index, I64(stride) if isinstance(stride, int) else stride))

    def invoke(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def variable(self, initial: Value) -> Value:
        """A slot for `load` and `store`, which LLVM turns into a register."""
        slot = cgutils.alloca_once(self.builder, initial.type)
        self.builder.store(initial, slot)
        return slot

    def buffer(self, nbytes: int) -> Value:
        """The address of stack memory that starts on a cache line."""
        memory = cgutils.alloca_once(self.builder, I8, size=nbytes)
        memory.align = 64
        return self.builder.ptrtoint(memory, I64)

    def advance(self, slot: Value, step: Value) -> Value:
        """Add to a variable, and return what it held before."""
        before = self.builder.load(slot)
        self.builder.store(self.builder.add(before, step), slot)
        return before

    @contextlib.contextmanager
    def loop(self, stop: Value, start: Value = None, step: int = 1) -> Iterator[Value]:
        first = I64(0) if start is None else start
        with cgutils.for_range_slice(self.builder, first, stop, I64(step), I64) as (index, _):
            yield index

    def least(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def ceil_div(self, a: Value, b: int) -> Value:
        return self.builder.udiv(self.builder.add(a, I64(b - 1)), I64(b))

    def splat(self, scalar: Value, lanes: int) -> Value:
        first = self.builder.insert_element(Vec(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
        return self.builder.shuffle_vector(first, first, Vec(I32, lanes)(None))

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(a, b, Vec(I32, len(order))(list(order)))

    def madd(self, a: Value, b: Value, c: Value) -> Value:
        """a * b + c on float vectors, fused where the CPU can."""
        return self.invoke(f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def pinned(self, vector: Value) -> Value:
        """The same x86 vector, hidden from LLVM, which would reorder a chain of integer sums until they spill."""
        return self.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], side_effect=False)

    def prefetch(self, address: Value, level: int = 1) -> None:
        """Ask for a cache line in L1 or L2. Any address is safe."""
        self.invoke("llvm.prefetch.p0", VOID, self.pointer(address), I32(0), I32(4 - level), I32(1))

    def from_bf16(self, halves: Value) -> Value:
        words = Vec(I32, halves.type.count)
        return self.bitcast(self.shl(self.zext(halves, words), words(16)), Vec(F32, words.count))

    def to_bf16(self, floats: Value) -> Value:
        """Round to nearest even. NaN stays NaN."""
        words = Vec(I32, floats.type.count)
        bits = self.bitcast(floats, words)
        rounded = self.add(self.add(bits, words(0x7FFF)), self.and_(self.lshr(bits, words(16)), words(1)))
        kept = self.select(self.fcmp_unordered("uno", floats, floats), words(0x7FC00000), rounded)
        return self.trunc(self.lshr(kept, words(16)), Vec(I16, words.count))


def operation(signature: Any, emit: Callable[..., Value]) -> Any:
    """A function for Numba code, whose body `emit(emitter, *arguments)` writes."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Sequence[Value]) -> Value:
        value = emit(Emitter(builder), *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else value

    typed = signature, generate
    typers = [  # Numba counts the parameters
        lambda _: typed,
        lambda _, a: typed,
        lambda _, a, b: typed,
        lambda _, a, b, c: typed,
        lambda _, a, b, c, d: typed,
        lambda _, a, b, c, d, e: typed,
        lambda _, a, b, c, d, e, f: typed,
        lambda _, a, b, c, d, e, f, g: typed,
    ]
    return intrinsic(typers[len(signature.args)])


def procedure(arguments: int, emit: Callable[..., Value]) -> Any:
    """An operation on int64 arguments that returns nothing."""
    return operation(types.void(*[types.int64] * arguments), emit)
