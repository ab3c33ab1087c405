"""What differs between the key formats: how a tile in shared memory becomes the MMA's rows.

A lane holds a quarter of each of two keys, `row` and `row + 8`. A dot product ignores the order of its terms, so each
format loads in the order that suits it, and the queries are permuted to match.
"""

import itertools
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.cute import memory, ptx, wgmma
from dsa_plugin.formats import split8
from dsa_plugin.formats.index_cache import INDEX_DIM, SCALE_BYTES
from dsa_plugin.formats.mxfp4 import BLOCK_BYTES
from dsa_plugin.logits.hopper import mxfp4
from dsa_plugin.logits.hopper.share import TILE


class Rows(NamedTuple):
    """A for each step of the MMA, the scale of this lane's logit, and the larger drop of its two blocks."""

    fragments: list[list[Int32]]
    scale: Float32
    drop: Int32


def fragments_of(upper: list[Int32], lower: list[Int32]) -> list[list[Int32]]:
    """A for each step, from a lane's words of its two keys."""
    return [[upper[i], lower[i], upper[i + 1], lower[i + 1]] for i in range(0, len(upper), 2)]


class Pipeline(NamedTuple):
    scorers: int
    loaders: int
    stages: int


def pipeline(columns: int, half_tiles: bool) -> Pipeline:
    """Six tiles of 132-byte keys saturate memory. With more, the queries and the first tiles queue behind the rest."""
    if not half_tiles:
        return Pipeline(2, 1, 6)
    # Tiles arrive twice as often and take longer to score, so there are as many scorers as registers allow.
    scorers = 4 if columns <= 64 else 3 if columns <= 96 else 2
    # One warp cannot issue copies as fast as four scorers take them. A second delays the first logits.
    return Pipeline(scorers, 2 if scorers == 4 else 1, 12)


class Keys:
    """FP8 keys. The other formats say how they differ."""

    KIND = "e4m3"
    KEY_BYTES = INDEX_DIM
    # What `rectify` multiplies a positive dot by.
    GAIN: float = 2

    def rectify(self, dot: Float32) -> Float32:
        """On the pipe that runs at full rate."""
        return dot + ptx.fabs(dot)

    def query_offset(self, chunk: Int32, word: int) -> Int32:
        """In B, of a word of the queries' 16-byte `chunk`. A lane has 16 values from each half of a key."""
        return wgmma.swizzled(chunk >> 3, (chunk & 4) + word) + 4 * (chunk & 3)

    def load(self, tile: Int32, row: Int32, quad: Int32, whole: Boolean) -> list[Int32]:
        """Each key's two halves, then a scale. Odd rows load their halves in reverse, or banks would conflict."""
        starts = [tile + (row * self.KEY_BYTES + 16 * quad + 64 * ((row + half) & 1)) for half in (0, 1)]
        halves = [memory.load_vector(Int32, start + r * self.KEY_BYTES) for r in (0, 8) for start in starts]
        return [*itertools.chain(*halves), self.load_scale(tile, row, quad)]

    def load_scale(self, tile: Int32, row: Int32, quad: Int32) -> Int32:
        return memory.load(Int32, tile + (TILE * self.KEY_BYTES + SCALE_BYTES * (row + 8 * (quad & 1))))

    def rows(self, loaded: list[Int32], row: Int32, quad: Int32) -> Rows:
        keys = loaded[:8], loaded[8:16]
        words = [[ptx.where(row & 1, key[i ^ 4], key[i]) for i in range(8)] for key in keys]
        return Rows(fragments_of(*words), loaded[16].bitcast(Float32), Int32(0))


class Mxfp4Keys(Keys):
    """A lane has one block of a key, so one table folds that block's scale into all its values."""

    KEY_BYTES = INDEX_DIM // 2
    GAIN = Keys.GAIN * mxfp4.GAIN

    @classmethod
    def load_block(cls, page: Int32 | Int64, page_size: int, row: Int32, block: Int32) -> tuple[list[Int32], Int32]:
        """A key's block, and all its scales."""
        codes = memory.load_vector(Int32, page + row * cls.KEY_BYTES + BLOCK_BYTES * block)
        return codes, memory.load(Int32, page + page_size * cls.KEY_BYTES + SCALE_BYTES * row)

    def query_offset(self, chunk: Int32, word: int) -> Int32:
        return wgmma.swizzled(chunk >> 3, 4 * (chunk & 1) + word) + 4 * ((chunk >> 1) & 3)

    def load(self, tile: Int32, row: Int32, quad: Int32, whole: Boolean) -> list[Int32]:
        """Each key's block, then its scales."""
        blocks = [self.load_block(tile, TILE, row + r, quad) for r in (0, 8)]
        return [word for codes, scales in blocks for word in (*codes, scales)]

    def rows(self, loaded: list[Int32], row: Int32, quad: Int32) -> Rows:
        blocks = [(loaded[first : first + 4], loaded[first + 4]) for first in (0, 5)]
        tops = [mxfp4.top_scale(scales) for _, scales in blocks]
        drops = [top - mxfp4.block_scale(scales, quad) for top, (_, scales) in zip(tops, blocks, strict=True)]
        words = [mxfp4.widen(codes, drop) for (codes, _), drop in zip(blocks, drops, strict=True)]
        scale = mxfp4.scale_value(ptx.where(quad & 1, tops[1], tops[0]))
        return Rows(fragments_of(*words), scale, cutlass.max(*drops))


def _nibbles(upper: Int32, lower: Int32) -> Int32:
    """In each byte, the top half of one and the bottom half of the other."""
    return ptx.compute("lop3.b32 $0, $1, $2, 0xF0F0F0F0, 0xE4;", Int32, upper, lower)


class Split8Keys(Keys):
    """16 bytes of each plane make 16 values from each half of a key, as in FP8. Dots are exact, and below 2^22."""

    KIND = "s8"
    KEY_BYTES = INDEX_DIM // 2
    GAIN = 2.0**-23

    def rectify(self, dot: Float32) -> Float32:
        """As a float, a small positive integer is subnormal and a small negative one is NaN, which saturates to 0."""
        return ptx.compute("mul.rn.sat.f32 $0, $1, 0f7E800000;", Float32, dot)

    def load(self, tile: Int32, row: Int32, quad: Int32, whole: Boolean) -> list[Int32]:
        """Each key's two planes, then a scale. Only a `whole` tile has the low plane."""
        words, unread = [], split8.UNREAD_PLANE * 0x01010101
        for high in (tile + (row + r) * self.KEY_BYTES + 16 * quad for r in (0, 8)):
            low = high + TILE * (self.KEY_BYTES + SCALE_BYTES)
            words += memory.load_vector(Int32, high) + memory.load_vector_if(whole, Int32, low, 4, unread)
        return [*words, self.load_scale(tile, row, quad)]

    def rows(self, loaded: list[Int32], row: Int32, quad: Int32) -> Rows:
        keys = [list(zip(loaded[first:][:4], loaded[first + 4 :][:4], strict=True)) for first in (0, 8)]
        words = [
            [_nibbles(high, low >> 4) for high, low in key] + [_nibbles(high << 4, low) for high, low in key]
            for key in keys
        ]
        return Rows(fragments_of(*words), loaded[16].bitcast(Float32), Int32(0))


KEY_FORMATS = {"fp8": Keys(), "mxfp4": Mxfp4Keys(), "split8": Split8Keys()}
