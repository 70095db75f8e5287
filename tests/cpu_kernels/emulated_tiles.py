"""The AMX instructions in vector code, so that CPUs without them still test all that surrounds them."""

import functools

from cpu_kernels import integer_tiles, tiles
from cpu_kernels.emit import F32, I8, I16, I32, I64, Vec
from cpu_kernels.isa import ISAS, Isa


class EmulatedTiles(tiles.TileUnit):
    def __init__(self, e):
        self.e, self.tiles = e, [e.buffer(1024) for _ in range(8)]

    def configure(self):
        pass

    def zero(self, tile):
        self.e.write(Vec(I32, 256)(0), self.tiles[tile])

    def _copy(self, source, source_stride, target, target_stride):
        e = self.e
        with e.loop(I64(16)) as row:
            e.write(e.read(Vec(I32, 16), e.index(source, row, source_stride)), e.index(target, row, target_stride))

    def load(self, tile, address, offset, stride, once=False):
        self._copy(self.e.add(address, I64(offset)), stride, self.tiles[tile], 64)

    def store(self, tile, address, offset, stride):
        self._copy(self.tiles[tile], 64, self.e.add(address, I64(offset)), stride)

    def _accumulate(self, sums, rows, weights, element, total, product):
        e, parts = self.e, 32 // element.width
        with e.loop(I64(16)) as row, e.loop(I64(16)) as word:
            at, right = (
                e.index(self.tiles[sums], row, 64),
                e.read(Vec(element, 16 * parts), e.index(self.tiles[weights], word, 64)),
            )
            for part in range(parts):
                left = e.read(element, e.index(e.index(self.tiles[rows], row, 64), word, 4), 4 // parts * part)
                column = e.shuffle(right, right, range(part, 16 * parts, parts))
                e.write(product(e.splat(left, 16), column, e.read(Vec(total, 16), at)), at)

    def multiply(self, *tiles):
        e = self.e
        self._accumulate(*tiles, I16, F32, lambda a, b, c: e.madd(e.from_bf16(a), e.from_bf16(b), c))

    def multiply_integers(self, *tiles):
        e = self.e
        self._accumulate(*tiles, I8, I32, lambda a, b, c: e.add(c, e.mul(e.sext(a, c.type), e.sext(b, c.type))))


def emulate(patch):
    """An instruction set that has tiles, on an AVX-512 CPU."""
    for module, name in ((tiles, "microkernel"), (integer_tiles, "microkernels")):
        patch.setattr(module, name, functools.partial(getattr(module, name), unit_type=EmulatedTiles))
    return Isa("emulated_amx", ISAS["avx512"].features | {"amx-bf16"})
