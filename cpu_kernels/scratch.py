"""The layout of a worker's scratch memory, whose address every task receives.

It starts with a header that lasts from task to task. From `FREE` on, each stage uses it as it likes, and matmuls use
the areas that are named below. Only the pages that a model touches take RAM.
"""

from cpu_kernels.intrinsics import record
from cpu_kernels.layout import PANEL, ceil_div

MAX_ROWS = 320  # that a matmul task multiplies
MAX_INPUTS = 65536  # of a matrix
MAX_ORDERED_INPUTS = 32768  # of a matrix in act-order
PREFETCH_RANGES = 6

# The first four fields are reset whenever the worker joins a stage.
HEADER, header_at = record(
    "gathered_unit "  # whose rows are in OPERAND, or -1
    "decoded_panel "  # the address of the panel that is ready in DECODED, or 0
    "later_weights "  # 0, or the panels that probably follow those of the present expert, to be prefetched
    "has_tiles "  # whether the AMX tiles are configured
    "workers "  # in the pool
    "last_hint"
)
PREFETCH_RANGE, prefetch_range_at = record("start end")
RANGES = HEADER.itemsize
FREE = ceil_div(RANGES + PREFETCH_RANGES * PREFETCH_RANGE.itemsize, 64) * 64

SUMS_ROW = 4 * PANEL  # bytes of one row's float32 sums for one panel
OPERAND_BYTES = 65 * MAX_INPUTS  # 64 rows of int8 with their scales, or 32 of bfloat16

OUTPUT = FREE  # a record: where a matmul writes
DECODED_HALF = OUTPUT + 64  # an int64: which half of DECODED holds `decoded_panel`
SUMS = DECODED_HALF + 64  # float32 [MAX_ROWS, PANEL]
GATES = SUMS + MAX_ROWS * SUMS_ROW  # the same, for the sums of a gate panel
ROW_INDICES = GATES + MAX_ROWS * SUMS_ROW  # int32 [MAX_ROWS]
FLOAT_ROW = ROW_INDICES + 4 * MAX_ROWS  # float32 [MAX_INPUTS]: a row on its way to an encoder
OPERAND = FLOAT_ROW + 4 * MAX_INPUTS  # the rows of a task, as its kernel reads them
SECOND_OPERAND = OPERAND + OPERAND_BYTES  # for up, if it cannot read gate's
DECODED = SECOND_OPERAND + OPERAND_BYTES  # two panels, of 16 bits a weight at most
SCRATCH_BYTES = 18 << 20
