"""IR that fetches the entries of a grid (see elements.py) for a vector of indices, by a gather or by plain loads."""

from llvmlite import ir

from cpu_kernels.elements import Grid
from cpu_kernels.emit import CACHE_LINE, I8, I16, I32, I64, VOID, Emitter, Value, Vec
from cpu_kernels.isa import Isa

_FOUR = Vec(I32, 4)


def write_for_reading(e: Emitter, vector: Value, address: Value) -> None:
    """LLVM is kept from passing the value on in registers."""
    e.write(vector, address)
    e.asm(ir.FunctionType(VOID, [I64]), "", "r,~{memory}", [address], side_effect=True)


def _table(e: Emitter, grid: Grid) -> Value:
    name = f"grid_{grid.name}"
    if name not in e.module.globals:
        entries = grid.entries().tolist()
        variable = ir.GlobalVariable(e.module, ir.ArrayType(I32, len(entries)), name)
        variable.initializer = variable.value_type(entries)
        variable.global_constant = True
        variable.linkage = "internal"
        variable.align = CACHE_LINE
    return e.bitcast(e.module.globals[name], I8.as_pointer())


def gather(e: Emitter, grid: Grid, indices: Value) -> Value:
    """On x86."""
    ints = indices.type
    table = _table(e, grid)
    if ints.count == 16:
        all_lanes = Vec(ir.IntType(1), 16)(1)
        return e.invoke("llvm.x86.avx512.mask.gather.dpi.512", ints, ints(0), table, indices, all_lanes, I32(4))
    return e.invoke("llvm.x86.avx2.gather.d.d.256", ints, ints(0), table, indices, ints(-1), I8(4))


def _spread_to_bytes(e: Emitter, fields: Value, width: int) -> Value:
    """Each lane has four fields of 1 or 2 bits. Each goes to the bottom of its own byte."""
    ints = fields.type
    if width == 1:
        return e.and_(e.mul(fields, ints(0x00204081)), ints(0x01010101))
    halves = e.and_(e.or_(fields, e.shl(fields, ints(12))), ints(0x000F000F))
    return e.and_(e.or_(halves, e.shl(halves, ints(6))), ints(0x03030303))


class StoredIndices:
    """The four indices of each lane of a word, in memory, for CPUs whose gather is slow.

    An entry then costs two instructions: one loads its index, and the other loads it into its lane.
    """

    def __init__(self, e: Emitter, grid: Grid, isa: Isa, low_bytes: Value, high_bits: Value = None) -> None:
        """`low_bytes` is the address of the words. Each lane of `high_bits` has the rest of its four indices."""
        self._e = e
        self._grid = grid
        self._isa = isa
        self._address = low_bytes
        self._index_type = I8
        self._order = list(range(4 * isa.lanes))  # the byte of the words that each stored index is from
        if high_bits is not None:
            self._join(_spread_to_bytes(e, high_bits, grid.index_bits - 8))

    def _join(self, high_bytes: Value) -> None:
        """Store whole indices, in the order in which x86 interleaves bytes: the low halves of all 16 come first."""
        e = self._e
        octets = Vec(I8, 4 * self._isa.lanes)
        self._order.sort(key=lambda byte: byte % 16 // 8)
        pairs = [source for byte in self._order for source in (byte, octets.count + byte)]
        indices = e.shuffle(e.read(octets, self._address), e.bitcast(high_bytes, octets), pairs)
        self._address = e.buffer(2 * octets.count)
        self._index_type = I16
        write_for_reading(e, indices, self._address)

    def _entry(self, lane: int, byte: int) -> Value:
        e = self._e
        offset = self._order.index(4 * lane + byte) * self._index_type.width // 8
        index = e.zext(e.read(self._index_type, self._address, offset), I64)
        return e.read(I32, e.index(e.ptrtoint(_table(e, self._grid), I64), index, 4))

    def entries(self, byte: int) -> Value:
        """For one of each lane's four indices."""
        e = self._e
        vectors = []
        for first in range(0, self._isa.lanes, _FOUR.count):
            vector = _FOUR(ir.Undefined)
            for lane in range(_FOUR.count):
                vector = e.insert_element(vector, self._entry(first + lane, byte), I32(lane))
            vectors.append(e.pinned(vector) if self._isa.x86 else vector)  # or LLVM may make a gather of it
        while len(vectors) > 1:
            vectors = [e.join(low, high) for low, high in zip(vectors[::2], vectors[1::2], strict=True)]
        return vectors[0]
