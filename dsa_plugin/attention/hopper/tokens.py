"""The two KV formats as MMA operands: a tile of tokens in shared memory becomes A fragments of K and of V transposed.

A `Piece` is one `ldmatrix` and the MMA steps that it feeds.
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
    TOKEN_BYTES,
)

Fragment = list[Int32]
# Scales and queries below 2^-40 are not raised all the way into f16's range, which keeps every factor finite.
MIN_EXPONENT = 127 - 40


class Piece(NamedTuple):
    kind: str
    at: Int32
    transposed: bool
    steps: Callable[[list[Int32]], list[Fragment]]


class KeyScaling(NamedTuple):
    """For one token: its fragments hold its values divided by a power of two, the unit."""

    log2_unit: Float32
    unit: Float32
    inverse_unit: Float32


def _key_rows(tile: Int32, pitch: int, warp: Int32) -> Int32:
    lane = sync.lane_index()
    return tile + (16 * warp + (lane & 15)) * pitch + 16 * (lane >> 4)


class Bf16Tokens:
    kind, scaled, stages = "bf16", False, 2
    size = TOKEN_BYTES["bf16"]
    pitch = size + 16  # an odd number of vectors, so that ldmatrix has no bank conflicts

    def keys(self, tile: Int32, warp: Int32) -> tuple[list[Piece], list[KeyScaling]]:
        rows, one = _key_rows(tile, self.pitch, warp), Float32(1)
        pieces = [Piece("bf16", rows + 2 * dim, False, lambda words: [words]) for dim in range(0, QK_DIM, 16)]
        return pieces, [KeyScaling(Float32(0), one, one)] * 2

    def values(self, tile: Int32, warp: Int32, ratios: Int32) -> list[list[Piece]]:
        """For each 16 of the warp's 64 dimensions, the pieces that cover the tile."""
        lane = sync.lane_index()
        rows = tile + ((lane & 7) + 8 * (lane >> 4)) * self.pitch + 2 * (64 * warp + (lane & 8))
        return [
            [Piece("bf16", rows + t * self.pitch + 2 * dim, True, lambda words: [words]) for t in range(0, TILE, 16)]
            for dim in range(0, 64, 16)
        ]

    def output_dimension(self) -> Int32:
        """The first of the two that `adjacent_outputs` gives this lane, among a fragment's 16."""
        row = sync.lane_index() >> 2
        return row + 7 * (row & 1)

    def adjacent_outputs(self, upper: Float32, lower: Float32) -> tuple[Float32, Float32]:
        odd = sync.lane_index() & 4
        received = cute.arch.shuffle_sync_bfly(ptx.where(odd, upper, lower), 4)
        return ptx.where(odd, received, upper), ptx.where(odd, lower, received)


def _widen(word: Int32, factors: Int32) -> list[Int32]:
    """Four e4m3 values as two scaled pairs of f16."""
    text = "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;}"
    return [ptx.multiply_pairs("f16", pair, factors) for pair in ptx.asm(text, [Int32] * 2, word, pure=True)]


class Fp8Tokens:
    """Codes widen to f16, which the hardware converts to directly and which keeps three more bits than bf16.

    A token's unit puts its largest scale in [64, 128), so that 448 times each group's ratio to the unit fits f16.
    """

    kind, scaled, stages = "f16", True, 3
    size = pitch = TOKEN_BYTES["fp8"]

    def _scales(self, tile: Int32, warp: Int32) -> list[Int32]:
        return [tile + (16 * warp + (sync.lane_index() >> 2) + r) * self.pitch + FP8_SCALES_OFFSET for r in (0, 8)]

    def keys(self, tile: Int32, warp: Int32) -> tuple[list[Piece], list[KeyScaling]]:
        """Within 16 dimensions, fragments hold the even pairs and then the odd pairs. Queries are stored likewise."""
        scalings, ratios = [], []
        for at in self._scales(tile, warp):
            scales = memory.load_vector(Float32, at)
            largest = ptx.tree(ptx.fmax, [ptx.fabs(scale) for scale in scales])
            exponent = cutlass.max(largest.bitcast(Int32) >> 23, MIN_EXPONENT) - 6
            inverse = ptx.power_of_two(254 - exponent)
            scalings.append(KeyScaling(Float32(exponent - 127), ptx.power_of_two(exponent), inverse))
            ratios.append([ptx.pack("f16", scale * inverse, scale * inverse) for scale in scales])
        rope_factors = [ptx.pack("bf16", scaling.inverse_unit, scaling.inverse_unit) for scaling in scalings]

        def latent_steps(group: int) -> Callable[[list[Int32]], list[Fragment]]:
            def steps(words: list[Int32]) -> list[Fragment]:
                wide = [_widen(word, ratios[i % 2][group]) for i, word in enumerate(words)]
                return [[wide[i + r][half] for half in (0, 1) for r in (0, 1)] for i in (0, 2)]

            return steps

        def rope_steps(words: list[Int32]) -> list[Fragment]:
            return [[ptx.multiply_pairs("bf16", word, rope_factors[i % 2]) for i, word in enumerate(words)]]

        rows = _key_rows(tile, self.pitch, warp)
        latent = [Piece("f16", rows + dim, False, latent_steps(dim // SCALE_GROUP)) for dim in range(0, LATENT_DIM, 32)]
        rope = [Piece("bf16", rows + byte, False, rope_steps) for byte in range(FP8_ROPE_OFFSET, self.size, 32)]
        return latent + rope, scalings

    def publish_ratios(self, tile: Int32, warp: Int32, scalings: list[KeyScaling], ratios: Int32) -> None:
        """As f16, by group, in the order in which a lane of `values` needs them."""
        lane = sync.lane_index()
        row, group = lane >> 2, lane & 3
        for r, (at, scaling) in enumerate(zip(self._scales(tile, warp), scalings, strict=True)):
            ratio = memory.load(Float32, at + 4 * group) * scaling.inverse_unit
            place = TILE * group + 16 * (row >> 1) + 4 * warp + 2 * r + (row & 1)
            memory.store_u16(ratios + 2 * place, ptx.pack("f16", ratio, ratio))

    def values(self, tile: Int32, warp: Int32, ratios: Int32) -> list[list[Piece]]:
        lane = sync.lane_index()
        mine = ratios + 2 * (TILE * (warp >> 1) + 16 * (lane & 3))

        def steps_from(token: int) -> Callable[[list[Int32]], list[Fragment]]:
            factors = memory.load_vector(Int32, mine + token // 2)

            def steps(words: list[Int32]) -> list[Fragment]:
                # ldmatrix transposed pairs of bytes; the permutation finishes the job.
                wide = [_widen(Int32(cute.arch.prmt(w, w, 0x3120)), f) for w, f in zip(words, factors, strict=True)]
                return [wide[0] + wide[1], wide[2] + wide[3]]

            return steps

        rows, steps = tile + lane * self.pitch + 64 * warp, {token: steps_from(token) for token in range(0, TILE, 32)}
        return [[Piece("f16", rows + t * self.pitch + dim, True, steps[t]) for t in steps] for dim in range(0, 64, 16)]

    def output_dimension(self) -> Int32:
        return 2 * (sync.lane_index() >> 2)

    def adjacent_outputs(self, upper: Float32, lower: Float32) -> tuple[Float32, Float32]:
        return upper, lower


FORMATS: dict[str, Bf16Tokens | Fp8Tokens] = {"bf16": Bf16Tokens(), "fp8": Fp8Tokens()}
