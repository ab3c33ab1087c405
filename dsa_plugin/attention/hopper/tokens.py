"""The KV formats as MMA operands: a tile of tokens in shared memory becomes A fragments of K and of V transposed.

A `Piece` is one `ldmatrix` and the MMA steps that it feeds, which are not yet scaled.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.formats.kv_cache import (
    FP8_ROPE_OFFSET,
    FP8_SCALES_OFFSET,
    LATENT_DIM,
    QK_DIM,
    SCALE_GROUP,
    SCALE_GROUPS,
    TOKEN_BYTES,
)

Fragment = list[Int32]
# Scales, queries and outputs below 2^-40 are not raised all the way into f16's range, which keeps every factor finite.
MIN_EXPONENT = 127 - 40
# f16 values that share a power of two have the largest in [2^14, 2^15).
TOP_EXPONENT = 14


def share_exponent(at: Int32, exponent: Int32) -> None:
    """Raise the block's largest exponent, at this address, to the warp's."""
    memory.reduce_shared("max.s32", at, sync.warp_reduce("max.s32", exponent), sync.lane_index() == 0)


def to_f16_range(at: Int32) -> Float32:
    """The factor for values whose largest exponent is shared at this address."""
    return ptx.power_of_two(254 + TOP_EXPONENT - memory.load(Int32, at))


class Piece(NamedTuple):
    kind: str
    at: Int32
    transposed: bool
    steps: Callable[[list[Int32]], list[Fragment]]
    group: int = 0


class KeyScaling(NamedTuple):
    """For one token. Times the ratio of their group, if there are any, fragments are its values divided by the unit."""

    log2_unit: Float32
    unit: Float32
    inverse_unit: Float32
    ratios: list[Float32]


def _key_rows(tile: Int32, pitch: int, warp: Int32) -> Int32:
    lane = sync.lane_index()
    return tile + (16 * warp + (lane & 15)) * pitch + 16 * (lane >> 4)


class PlainTokens:
    scaled = False
    size = TOKEN_BYTES["bf16"]
    pitch = size + 16  # an odd number of vectors, so that ldmatrix has no bank conflicts

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def keys(self, tile: Int32, warp: Int32) -> tuple[list[Piece], list[KeyScaling]]:
        rows, one = _key_rows(tile, self.pitch, warp), Float32(1)
        pieces = [Piece(self.kind, rows + 2 * dim, False, lambda words: [words]) for dim in range(0, QK_DIM, 16)]
        return pieces, [KeyScaling(Float32(0), one, one, [])] * 2

    def values(self, tile: Int32, warp: Int32) -> list[Piece]:
        """For each half of the tile, and then for each 16 of the warp's 64 dimensions, two steps of 16 tokens."""
        lane = sync.lane_index()
        rows = tile + ((lane & 7) + 8 * (lane >> 4)) * self.pitch + 2 * (64 * warp + (lane & 8))
        return [
            Piece(self.kind, rows + (half + token) * self.pitch + 2 * dim, True, lambda words: [words])
            for half in range(0, TILE, 32)
            for dim in range(0, 64, 16)
            for token in (0, 16)
        ]

    def value_ratios(self, ratios: Int32, warp: Int32) -> list[list[Int32]]:
        return []

    def output_dimension(self) -> Int32:
        """The first of the two that `adjacent_outputs` gives this lane, among a fragment's 16."""
        row = sync.lane_index() >> 2
        return row + 7 * (row & 1)

    def adjacent_outputs(self, upper: Float32, lower: Float32) -> tuple[Float32, Float32]:
        odd = sync.lane_index() & 4
        received = cute.arch.shuffle_sync_bfly(ptx.where(odd, upper, lower), 4)
        return ptx.where(odd, received, upper), ptx.where(odd, lower, received)


def _key_steps(words: list[Int32]) -> list[Fragment]:
    wide = [ptx.widen_e4m3(word) for word in words]
    return [[wide[i + r][half] for half in (0, 1) for r in (0, 1)] for i in (0, 2)]


def _transposed_steps(words: list[Int32]) -> list[Fragment]:
    # ldmatrix transposed pairs of bytes; the permutation finishes the job.
    wide = [ptx.widen_e4m3(Int32(cute.arch.prmt(word, word, 0x3120))) for word in words]
    return [wide[0] + wide[1], wide[2] + wide[3]]


class Fp8Tokens:
    """Codes widen to f16, which the hardware converts to directly and which keeps three more bits than bf16.

    A token's unit puts its largest scale in [1/2, 1), so that each group's ratio to the unit can scale either operand
    within f16.
    """

    kind, scaled = "f16", True
    size = pitch = TOKEN_BYTES["fp8"]

    def _scales(self, tile: Int32, warp: Int32) -> list[Int32]:
        return [tile + (16 * warp + (sync.lane_index() >> 2) + r) * self.pitch + FP8_SCALES_OFFSET for r in (0, 8)]

    def keys(self, tile: Int32, warp: Int32) -> tuple[list[Piece], list[KeyScaling]]:
        """Within 16 dimensions, fragments hold the even pairs and then the odd pairs. Queries are stored likewise."""
        scalings = []
        for at in self._scales(tile, warp):
            scales = memory.load_vector(Float32, at)
            largest = ptx.tree(ptx.fmax, [ptx.fabs(scale) for scale in scales])
            exponent = cutlass.max(largest.bitcast(Int32) >> 23, MIN_EXPONENT) + 1
            inverse = ptx.power_of_two(254 - exponent)
            ratios = [*(scale * inverse for scale in scales), inverse]  # the RoPE part is the last group
            scalings.append(KeyScaling(Float32(exponent - 127), ptx.power_of_two(exponent), inverse, ratios))
        rows = _key_rows(tile, self.pitch, warp)
        latent = [Piece("f16", rows + dim, False, _key_steps, dim // SCALE_GROUP) for dim in range(0, LATENT_DIM, 32)]
        rope_bytes = range(FP8_ROPE_OFFSET, self.size, 32)
        rope = [Piece("bf16", rows + byte, False, lambda words: [words], SCALE_GROUPS) for byte in rope_bytes]
        return latent + rope, scalings

    def publish_ratios(self, tile: Int32, warp: Int32, scalings: list[KeyScaling], ratios: Int32) -> None:
        """As f16, by group, in the order in which a lane of `value_ratios` needs them."""
        lane = sync.lane_index()
        row, group = lane >> 2, lane & 3
        for r, (at, scaling) in enumerate(zip(self._scales(tile, warp), scalings, strict=True)):
            ratio = memory.load(Float32, at + 4 * group) * scaling.inverse_unit
            place = TILE * group + 16 * (row >> 1) + 4 * warp + 2 * r + (row & 1)
            memory.store_u16(ratios + 2 * place, ptx.pack("f16", ratio, ratio))

    def values(self, tile: Int32, warp: Int32) -> list[Piece]:
        rows = tile + sync.lane_index() * self.pitch + 64 * warp
        starts = [rows + half * self.pitch + dim for half in range(0, TILE, 32) for dim in range(0, 64, 16)]
        return [Piece("f16", start, True, _transposed_steps) for start in starts]

    def value_ratios(self, ratios: Int32, warp: Int32) -> list[list[Int32]]:
        """For each step, the ratios of this lane's two pairs of tokens."""
        mine = ratios + 2 * (TILE * (warp >> 1) + 16 * (sync.lane_index() & 3))
        pairs = memory.load_vector(Int32, mine) + memory.load_vector(Int32, mine + 16)
        return [pairs[i : i + 2] for i in range(0, len(pairs), 2)]

    def output_dimension(self) -> Int32:
        return 2 * (sync.lane_index() >> 2)

    def adjacent_outputs(self, upper: Float32, lower: Float32) -> tuple[Float32, Float32]:
        return upper, lower


FORMATS: dict[str, PlainTokens | Fp8Tokens] = {
    "fp8": Fp8Tokens(),
    "bf16": PlainTokens("bf16"),
    "fp16": PlainTokens("f16"),
}
