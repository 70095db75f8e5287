"""The arguments of a many-row kernel.

An encoded row is a run of 64-byte lines. The rows of one call lie in tiles, [rows / 16, lines, 16, 64 bytes], so that
what AMX loads at once is one run of memory. Rows up to the next multiple of 16 may be read, and may hold anything.
"""

from cpu_kernels.emit import CACHE_LINE, I64, Emitter, Value
from cpu_kernels.intrinsics import record
from cpu_kernels.isa import Isa
from cpu_kernels.jit import helper
from cpu_kernels.layout import Format
from cpu_kernels.panel import PanelReader
from cpu_kernels.scratch import HEADER

TILE_ROWS = 16
TILE_BYTES = TILE_ROWS * CACHE_LINE

# A packed matrix's sizes, as in `layout.Layout`, and its kernels.
MATRIX, matrix_at = record(
    "outputs inputs panels blocks group_blocks panel_bytes "
    "factors biases "  # their offsets in a panel, or 0
    "unit_rows "  # the most rows that a task should multiply
    "dot encode "  # the kernel for a few rows, and the encoder of its rows
    "finish_rows "  # the epilogue of `dot`
    "block_bytes "  # of a row that is encoded for `dot`
    "gemm encode_lines "  # the kernel for many rows and its encoder, or 0
    "gemm_rows "  # the fewest rows for which `gemm` is faster
    "lines "  # of a row that is encoded for `gemm`
    "padded_inputs "  # the floats that the encoders read
    "takes_bfloat16"  # whether the encoding for `gemm` is plain bfloat16
)


@helper
def tile_address(tiles: int, lines: int, row: int, line: int) -> int:
    """Where one line of a row lies."""
    return tiles + (row // TILE_ROWS * lines + line) * TILE_BYTES + row % TILE_ROWS * CACHE_LINE


class Call:
    """The arguments of `gemm(matrix, panel, panels_left, rows, count, scratch)` while its IR is written.

    `panels_left` more panels of this format follow in memory, which the same worker will probably multiply next.
    """

    def __init__(self, e: Emitter, form: Format, isa: Isa, arguments: tuple[Value, ...]) -> None:
        matrix, self.panel, self.panels_left, self.rows, self.count, self.scratch = arguments
        self.e = e
        self.form = form
        self.isa = isa
        self.matrix = e.read_record(MATRIX, matrix)

    def reader(self, panel: Value) -> PanelReader:
        return PanelReader(self.e, self.form, self.isa, panel, self.matrix.blocks, self.matrix.group_blocks)

    def row_address(self, row: Value, line: Value) -> Value:
        """As `tile_address`."""
        e = self.e
        tile = e.index(line, e.udiv(row, I64(TILE_ROWS)), self.matrix.lines)
        return e.index(e.index(self.rows, tile, TILE_BYTES), e.urem(row, I64(TILE_ROWS)), CACHE_LINE)

    def panel_ahead(self, distance: Value) -> tuple[Value, Value]:
        """The address and bytes of the panel that this worker probably takes `distance` calls later, or no bytes."""
        e = self.e
        panel_bytes = self.matrix.panel_bytes
        later_weights = e.read_record(HEADER, self.scratch).later_weights
        is_in_run = e.icmp_signed(">=", self.panels_left, distance)
        in_run = e.index(self.panel, distance, panel_bytes)
        after_run = e.index(later_weights, e.sub(e.sub(distance, I64(1)), self.panels_left), panel_bytes)
        exists = e.or_(is_in_run, e.is_set(later_weights))
        start = e.select(exists, e.select(is_in_run, in_run, after_run), self.panel)
        return start, e.select(exists, panel_bytes, I64(0))

    def leave_decoded(self, panel: Value) -> None:
        """Tell this worker's next call which panel it will find in scratch.DECODED, or with 0 that there is none."""
        self.e.write_field(HEADER, self.scratch, "decoded_panel", panel)
