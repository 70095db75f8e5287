"""The epilogue of a matmul: activate a row's 32 sums, if they are an expert's up, and store them."""

from typing import NamedTuple

from cpu_kernels.activation import emit_activate
from cpu_kernels.emit import CACHE_LINE, I64, Emitter, Value, procedure
from cpu_kernels.gemm.call import TILE_ROWS, Call
from cpu_kernels.intrinsics import record
from cpu_kernels.jit import helper
from cpu_kernels.scratch import GATES, OUTPUT, SUMS_ROW
from cpu_kernels.vectors import FLOATS

FLOAT32 = 0
BFLOAT16 = 1
STREAMED_BFLOAT16 = 2  # past the caches. The scheduler fences before the next stage

_OUTPUT, _output_at = record(
    "kind "
    "target "  # the address of the first row
    "row_stride tile_stride "  # bytes to the next row, and from one tile of 16 rows to the next
    "activation"  # 0, or the record that combines these sums with those in scratch.GATES
)


class RowSums(NamedTuple):
    """One row's 32 sums, as two vectors of floats."""

    low: Value
    high: Value

    @classmethod
    def of(cls, e: Emitter, vectors: list[Value]) -> "RowSums":
        """From two vectors of 16, or four of 8."""
        return cls(*vectors) if len(vectors) == 2 else cls(e.join(*vectors[:2]), e.join(*vectors[2:]))


@helper
def set_output(scratch: int, kind: int, target: int, row_stride: int, tile_stride: int, activation: int) -> None:
    """Say where this worker's next matmuls write."""
    output = _output_at(scratch + OUTPUT)
    output.kind = kind
    output.target = target
    output.row_stride = row_stride
    output.tile_stride = tile_stride
    output.activation = activation


@helper
def set_float_output(scratch: int, target: int, row_stride: int, activation: int) -> None:
    set_output(scratch, FLOAT32, target, row_stride, TILE_ROWS * row_stride, activation)


def read_sums(e: Emitter, address: Value) -> RowSums:
    return RowSums(e.read(FLOATS, address), e.read(FLOATS, address, CACHE_LINE))


def write_sums(e: Emitter, sums: RowSums, address: Value) -> None:
    e.write(sums.low, address)
    e.write(sums.high, address, CACHE_LINE)


class OutputWriter:
    """Writes IR that does what `set_output` asked for."""

    def __init__(self, e: Emitter, scratch: Value, rough: bool = False) -> None:
        self._e = e
        self._rough = rough
        self._gates = e.add(scratch, I64(GATES))
        self._output = e.read_record(_OUTPUT, e.add(scratch, I64(OUTPUT)))

    def _activated(self, row: Value, sums: RowSums) -> RowSums:
        e = self._e
        slots = [e.variable(half) for half in sums]
        with e.if_then(e.is_set(self._output.activation)):
            gates = read_sums(e, e.index(self._gates, row, SUMS_ROW))
            products = emit_activate(e, self._output.activation, gates, sums, self._rough)
            for slot, product in zip(slots, products, strict=True):
                e.store(product, slot)
        return RowSums(*(e.load(slot) for slot in slots))

    def write(self, row: Value, sums: RowSums) -> None:
        e = self._e
        output = self._output
        sums = self._activated(row, sums)
        tile = e.index(output.target, e.udiv(row, I64(TILE_ROWS)), output.tile_stride)
        target = e.index(tile, e.urem(row, I64(TILE_ROWS)), output.row_stride)
        with e.if_else(e.icmp_signed("==", output.kind, I64(FLOAT32))) as (as_float32, as_bfloat16):
            with as_float32:
                write_sums(e, sums, target)
            with as_bfloat16:
                self._write_line(e.to_bf16_line(*sums), target)

    def _write_line(self, line: Value, target: Value) -> None:
        e = self._e
        with e.if_else(e.icmp_signed("==", self._output.kind, I64(BFLOAT16))) as (cached, streamed):
            with cached:
                e.write(line, target)
            with streamed:
                e.stream(line, target)


class Epilogue:
    """Multiplies a many-row kernel's sums by `column_scales` and the panel's factors, adds its biases, and writes."""

    def __init__(self, call: Call, column_scales: RowSums | None = None) -> None:
        e = call.e
        scales = column_scales or RowSums(FLOATS(1.0), FLOATS(1.0))
        if call.form.factored:
            factors = read_sums(e, e.add(call.panel, call.matrix.factors))
            scales = RowSums(*map(e.fmul, scales, factors))
        biased = e.is_set(call.matrix.biases)
        stored = read_sums(e, e.add(call.panel, call.matrix.biases))
        self._e = e
        self._scales = scales
        self._biases = RowSums(*(e.select(biased, half, FLOATS(0.0)) for half in stored))
        self._writer = OutputWriter(e, call.scratch, rough=True)

    def write(self, row: Value, sums: RowSums) -> None:
        self._writer.write(row, RowSums(*map(self._e.madd, sums, self._scales, self._biases)))


def _emit_write_rows(e: Emitter, sums: Value, count: Value, scratch: Value) -> None:
    writer = OutputWriter(e, scratch)
    with e.loop(count) as row:
        writer.write(row, read_sums(e, e.index(sums, row, SUMS_ROW)))


# write_rows(sums, count, scratch): the same epilogue for finished float32 sums [count, 32].
write_rows = procedure(3, _emit_write_rows)
