"""Chooses and builds the many-row kernel of a format and an instruction set."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cpu_kernels.emit import I64, Emitter, Value, procedure
from cpu_kernels.gemm import amx, amx_chunked, bfloat16, channel_scaled, row_scaled, span_scaled, vnni
from cpu_kernels.gemm.call import Call
from cpu_kernels.isa import Isa
from cpu_kernels.jit import Kernel
from cpu_kernels.layout import Format, Layout

_body: Any = None  # each variant's generated code


class Method(NamedTuple):
    """How a matrix multiplies many rows."""

    arithmetic: str  # row_scaled, channel_scaled, span_scaled or bfloat16
    fewest_rows: int  # with fewer, decoding the panel costs more than it saves, and `dot` is faster
    lines: int  # of an encoded row


class Kernels(NamedTuple):
    """A many-row kernel, and the encoder of its rows."""

    encode: Kernel
    gemm: Kernel


def choose(layout: Layout, isa: Isa, spiky: bool = False) -> Method | None:
    """None where `dot` serves any number of rows.

    `spiky` inputs, such as the products of gate and up, lose too much when 128 of them share an 8-bit scale.
    """
    form = layout.format
    if isa.vnni and row_scaled.supports(form):
        # Without AMX, a row's result stays the same in any pass of up to 16 tokens.
        return Method("row_scaled", 6 if isa.tiles else 17, row_scaled.row_lines(layout.inputs))
    if isa.tiles and channel_scaled.supports(layout):
        return Method("channel_scaled", 3, channel_scaled.row_lines(layout))
    if isa.tiles and span_scaled.supports(form) and not spiky:
        return Method("span_scaled", 5, span_scaled.row_lines(layout.inputs))
    if isa.tiles and bfloat16.supports(form):
        return Method("bfloat16", {"fp8": 5, "bfloat16": 3}.get(form.element, 11), layout.blocks)
    return None


def _encode_lines(source: int, target: int, blocks: int, stride: int) -> int:
    """Encode a row of float32 values, into lines that are `stride` bytes apart."""
    _body(source, target, blocks, stride)
    return 0


def _gemm(matrix: int, panel: int, panels_left: int, rows: int, count: int, scratch: int) -> int:
    """Multiply the panel by `count` rows, and write as `output.set_output` said. See `call.Call`."""
    _body(matrix, panel, panels_left, rows, count, scratch)
    return 0


def _emit_decoding_amx(call: Call, arithmetic: amx.Arithmetic) -> None:
    e = call.e
    with e.if_else(e.icmp_signed("<=", call.count, I64(amx_chunked.MOST_ROWS))) as (some_rows, many_rows):
        with some_rows:
            amx_chunked.emit_gemm(call, arithmetic)
        with many_rows:
            amx.emit_gemm(call, arithmetic)


@functools.cache
def build(arithmetic: str, form: Format, isa: Isa) -> Kernels:
    """For a format's essence."""
    emit_encode: Callable[..., None]
    emit_gemm: Callable[[Call], None]
    if arithmetic == "row_scaled":
        emit_encode = functools.partial(row_scaled.emit_encode, form, isa)
        emit_gemm = functools.partial(_emit_decoding_amx, arithmetic=amx.ROW_SCALED) if isa.tiles else vnni.emit_gemm
    elif arithmetic == "channel_scaled":
        emit_encode = functools.partial(channel_scaled.emit_encode, form)
        emit_gemm = functools.partial(amx.emit_gemm, arithmetic=amx.CHANNEL_SCALED)
    elif arithmetic == "span_scaled":
        emit_encode = functools.partial(span_scaled.emit_encode, form)
        emit_gemm = span_scaled.emit_gemm
    elif form.quantized:
        emit_encode = bfloat16.emit_encode
        emit_gemm = functools.partial(_emit_decoding_amx, arithmetic=amx.BFLOAT16)
    else:
        emit_encode = bfloat16.emit_encode
        emit_gemm = functools.partial(amx.emit_gemm, arithmetic=amx.STORED_BFLOAT16)

    def emit_call(e: Emitter, *arguments: Value) -> None:
        emit_gemm(Call(e, form, isa, arguments))

    variant = f"{arithmetic}_{form.tag}_{isa.name}"
    return Kernels(
        Kernel(_encode_lines, variant, _body=procedure(4, emit_encode)),
        Kernel(_gemm, variant, _body=procedure(6, emit_call)),
    )
