"""How the AMX loops ask for the weights that they multiply next.

The RAM delivers more when a core reads several pages at once, since the hardware then runs ahead in each. So panels
are taken in groups of at least 32 KB, and the next group is requested as eight streams. A call asks for its own part of
every stream. Groups are counted from the end of a run of panels.
"""

from cpu_kernels.emit import CACHE_LINE, I64, Value
from cpu_kernels.gemm.call import Call

_STREAMS = 8
_GROUP_BYTES = 32 << 10
_FRACTION_BITS = 6  # of the address that is due


class StreamPrefetcher:
    """Spreads one panel's worth of requests evenly over `work`, in any unit.

    `distance` is 1, or 2 for a call that reads the next panel itself.
    """

    def __init__(self, call: Call, distance: int, work: Value) -> None:
        e = call.e
        group_panels = e.ceil_div(I64(_GROUP_BYTES), call.matrix.panel_bytes)
        left_in_group = e.urem(e.sub(e.add(call.panels_left, group_panels), I64(distance - 1)), group_panels)
        next_group, panel_bytes = call.panel_ahead(e.add(left_in_group, I64(distance)))
        part_bytes = e.udiv(panel_bytes, I64(_STREAMS))
        start = e.index(next_group, e.sub(e.sub(group_panels, I64(1)), left_in_group), part_bytes)
        self._e = e
        self._stream_bytes = e.mul(part_bytes, group_panels)
        self._rate = e.ceil_div(e.shl(part_bytes, I64(_FRACTION_BITS)), work)
        self._next_line = e.variable(start)  # of the first stream
        self._due = e.variable(e.shl(start, I64(_FRACTION_BITS)))

    def step(self, work: int = 1) -> None:
        e = self._e
        e.advance(self._due, e.mul(self._rate, I64(work)))
        due = e.lshr(e.load(self._due), I64(_FRACTION_BITS))
        with e.loop_while(lambda: e.icmp_signed("<", e.load(self._next_line), due)):
            line = e.advance(self._next_line, I64(CACHE_LINE))
            for stream in range(_STREAMS):
                e.prefetch(e.index(line, I64(stream), self._stream_bytes), level=2)
