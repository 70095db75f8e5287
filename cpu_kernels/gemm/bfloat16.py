"""bfloat16 arithmetic with float32 sums, for weights and inputs that would lose too much in 8 bits."""

from collections.abc import Callable, Iterator

from cpu_kernels.emit import Emitter, Value
from cpu_kernels.gemm.call import Call
from cpu_kernels.gemm.output import Epilogue, read_sums
from cpu_kernels.gemm.shuffle import MaskedShuffle
from cpu_kernels.layout import BLOCK, PANEL, Format
from cpu_kernels.panel import Group, PanelReader
from cpu_kernels.vectors import LANES

_PAIR_ROW = 4 * PANEL  # bytes of a decoded panel that hold two inputs of every column
# A float that is this much too large can be cut short to bfloat16. The error is within 7% of that of true rounding.
_ROUNDING = 1 + 2**-8.5


def supports(form: Format) -> bool:
    """float16 and float32 weights would lose bits."""
    return form.quantized or form.element == "bfloat16"


def emit_encode(e: Emitter, source: Value, target: Value, blocks: Value, stride: Value) -> None:
    """Encode a row of floats, into lines that are `stride` bytes apart."""
    with e.loop(blocks) as block:
        values = read_sums(e, e.index(source, block, 4 * BLOCK))
        e.write(e.to_bf16_line(*values), e.index(target, block, stride))


class _BytesToFloats:
    """Sets one byte of each word into the fraction of a float, whose value is then `bias` plus that byte."""

    def __init__(self, reader: PanelReader) -> None:
        place = 2 if reader.form.largest_code < 128 else 1
        patterns = [tuple(byte if index == place else None for index in range(4)) for byte in range(4)]
        self.bias = 2.0 ** (23 - 8 * place)
        self._reader = reader
        self._shuffles = [MaskedShuffle(reader.e, reader.isa.lanes, pattern) for pattern in patterns]

    def convert(self, words: Value, byte: int) -> Value:
        floats = self._reader.floats
        return self._reader.e.bitcast(self._shuffles[byte].merge(words, floats(self.bias)), floats)


class Decoder:
    """Scales a panel block by block, to [inputs / 2, 32 columns, 2 inputs]: how bfloat16 weights are packed."""

    BLOCK_BYTES = 2 * BLOCK * PANEL
    WEIGHTS = 0

    def __init__(
        self, reader: PanelReader, blocks: Value, scales: Value, prefetch: Callable[[], None] | None = None
    ) -> None:
        """With the arguments of `row_scaled.Decoder`. Here there are no column scales to choose."""
        self._reader = reader
        self._to_floats = _BytesToFloats(reader)
        self._high_halves = MaskedShuffle(reader.e, reader.isa.lanes, (2, 3, None, None))

    def _pairs_of_codes(self, block: Value, column: int, groups: list[Group]) -> Iterator[Value]:
        reader = self._reader
        e = reader.e
        form = reader.form
        bias = reader.floats(self._to_floats.bias)
        quads = reader.byte_codes(block, column)

        def weights(index: int) -> Value:
            group = groups[index * len(groups) // BLOCK]
            scale = e.fmul(group.scale, reader.floats(form.code_unit * _ROUNDING))
            if group.minimum is None:
                subtracted = e.fmul(e.fadd(group.zero, bias), scale)
            else:
                subtracted = e.madd(scale, bias, e.fmul(group.minimum, reader.floats(_ROUNDING)))
            quad, byte = divmod(form.byte_order.index(index), 4)
            return e.madd(self._to_floats.convert(quads[quad], byte), scale, e.fneg(subtracted))

        for index in range(0, BLOCK, 2):
            yield self._high_halves.merge(weights(index), weights(index + 1))

    def _pairs_of_fp8(self, block: Value, column: int, groups: list[Group]) -> Iterator[Value]:
        reader = self._reader
        e = reader.e
        lanes = reader.isa.lanes
        scale = e.fmul(groups[0].scale, reader.floats(reader.unit))
        scales = [e.shuffle(scale, scale, [(first + lane) // 2 for lane in range(lanes)]) for first in (0, lanes)]
        for index in range(0, BLOCK, 2):
            low, high = map(e.fmul, reader.pairs(block, index, column), scales)
            yield e.to_bf16_line(low, high) if lanes == LANES else e.to_bf16(e.join(low, high))

    def decode(self, block: Value, target: Value, on_progress: Callable[[int], None] = lambda _: None) -> None:
        """Blocks must come in order. `on_progress` gets the bytes written so far, before each store."""
        reader = self._reader
        lanes = reader.isa.lanes
        columns = range(PANEL // lanes)
        parts = reader.next_groups(columns)
        pairs = self._pairs_of_codes if reader.form.byte_coded else self._pairs_of_fp8
        for column in columns:
            for row, pair in enumerate(pairs(block, column, [groups[column] for groups in parts])):
                on_progress(4 * lanes * (column * BLOCK // 2 + row))
                reader.e.write(pair, target, row * _PAIR_ROW + 4 * lanes * column)


class Finisher:
    """Hands a row's float32 sums to the epilogue."""

    def __init__(self, call: Call, decoded: Value) -> None:
        self._e = call.e
        self._epilogue = Epilogue(call)

    def finish(self, row: Value, sums: Value) -> None:
        self._epilogue.write(row, read_sums(self._e, sums))
