"""Moves bytes from one vector into another, with one instruction on AVX-512."""

from cpu_kernels.emit import I8, Emitter, Value, Vec


class MaskedShuffle:
    """Byte i of each word of the result is byte `pattern[i]` of the first vector's word, or with None the second's."""

    def __init__(self, e: Emitter, lanes: int, pattern: tuple[int | None, ...]) -> None:
        self._e = e
        self._octets = Vec(I8, 4 * lanes)
        self._shuffle = "llvm.x86.avx512.pshuf.b.512" if lanes == 16 else "llvm.x86.avx2.pshuf.b"
        order = [4 * (lane % 4) + (byte or 0) for lane in range(lanes) for byte in pattern]
        signs = [0 if byte is None else -1 for byte in pattern] * lanes
        # If LLVM saw the constants, it would pick a far slower permutation.
        self._order = e.pinned(self._octets(order))
        self._is_moved = e.icmp_signed("<", e.pinned(self._octets(signs)), self._octets(0))

    def merge(self, first: Value, second: Value) -> Value:
        e = self._e
        moved = e.invoke(self._shuffle, self._octets, e.bitcast(first, self._octets), self._order)
        return e.select(self._is_moved, moved, e.bitcast(second, self._octets))
