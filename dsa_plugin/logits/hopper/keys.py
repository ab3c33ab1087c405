"""What differs between the key formats: how a tile in shared memory becomes the MMA's rows.

A lane holds a quarter of each of two keys, `row` and `row + 8`. A dot product ignores the order of its terms, so each
format loads in the order that suits it, and the queries are permuted to match.
"""

import itertools
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64

from dsa_plugin.cute import memory, ptx, wgmma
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


class Fp8Keys:
    KEY_BYTES = INDEX_DIM
    GAIN = 1
    CAN_BE_WIDE = False

    def __init__(self, columns: int) -> None:
        self.scorers, self.loaders = 2, 1
        # Enough to saturate memory. With more, the queries and the first tiles queue behind the rest.
        self.stages = 6

    def query_offset(self, chunk: Int32, word: int) -> Int32:
        """In B, of a word of the queries' 16-byte `chunk`. A lane has 16 values from each half of a key."""
        return wgmma.swizzled(chunk >> 3, (chunk & 4) + word) + 4 * (chunk & 3)

    def load(self, tile: Int32, row: Int32, quad: Int32) -> list[Int32]:
        """Each key's two halves, then a scale. Odd rows load their halves in reverse, or banks would conflict."""
        starts = [tile + (row * self.KEY_BYTES + 16 * quad + 64 * ((row + half) & 1)) for half in (0, 1)]
        halves = [memory.load_vector(Int32, start + r * self.KEY_BYTES) for r in (0, 8) for start in starts]
        scale = memory.load(Int32, tile + (TILE * self.KEY_BYTES + SCALE_BYTES * (row + 8 * (quad & 1))))
        return [*itertools.chain(*halves), scale]

    def rows(self, loaded: list[Int32], row: Int32, quad: Int32) -> Rows:
        keys = loaded[:8], loaded[8:16]
        words = [[ptx.where(row & 1, key[i ^ 4], key[i]) for i in range(8)] for key in keys]
        return Rows(fragments_of(*words), loaded[16].bitcast(Float32), Int32(0))


class Mxfp4Keys:
    """A lane has one block of a key, so one table folds that block's scale into all its values."""

    KEY_BYTES = INDEX_DIM // 2
    GAIN = mxfp4.GAIN
    CAN_BE_WIDE = True

    def __init__(self, columns: int) -> None:
        # Tiles arrive twice as often and take longer to score, so there are as many scorers as registers allow.
        self.scorers = 4 if columns <= 64 else 3 if columns <= 96 else 2
        # As many bytes on their way as with FP8 keys.
        self.stages = 12
        # One warp cannot issue copies as fast as four scorers take them. A second delays the first logits.
        self.loaders = 2 if self.scorers == 4 else 1

    @classmethod
    def load_block(cls, page: Int32 | Int64, page_size: int, row: Int32, block: Int32) -> tuple[list[Int32], Int32]:
        """A key's block, and all its scales."""
        codes = memory.load_vector(Int32, page + row * cls.KEY_BYTES + BLOCK_BYTES * block)
        return codes, memory.load(Int32, page + page_size * cls.KEY_BYTES + SCALE_BYTES * row)

    def query_offset(self, chunk: Int32, word: int) -> Int32:
        return wgmma.swizzled(chunk >> 3, 4 * (chunk & 1) + word) + 4 * ((chunk >> 1) & 3)

    def load(self, tile: Int32, row: Int32, quad: Int32) -> list[Int32]:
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


KEY_FORMATS: dict[str, type[Fp8Keys | Mxfp4Keys]] = {"fp8": Fp8Keys, "mxfp4": Mxfp4Keys}
