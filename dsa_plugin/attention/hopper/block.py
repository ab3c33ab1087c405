"""What the roles of an attention block share: its shape, its shared memory, its barriers and its MMA pipeline."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.attention.hopper.tokens import FORMATS, Piece
from dsa_plugin.cute import memory, ptx, wgmma
from dsa_plugin.cute.sync import WARPGROUP
from dsa_plugin.formats.kv_cache import QK_DIM, SCALE_GROUPS

VALUE_THREADS = 2 * WARPGROUP
MATH_THREADS = WARPGROUP + VALUE_THREADS
THREADS = MATH_THREADS + WARPGROUP
NO_PEAK = -1e30


class Barrier(enum.IntEnum):
    QUERY_RANGE = 1
    QUERIES = 2
    SOFTMAX = 3
    TOTALS = 4


class Work(NamedTuple):
    row: Int32
    first_head: Int32
    first_tile: Int32
    tiles: Int32


class Block:
    def __init__(self, kv_format: str, heads: int) -> None:
        self.tokens, self.heads = FORMATS[kv_format], heads
        self.stages = self.tokens.stages
        # With 64 heads the accumulators leave few registers for operands.
        self.tight = heads == 64
        self.shared = memory.SharedMemory()
        self.sQ = self.shared.take(2 * QK_DIM // wgmma.ROW_BYTES, heads * wgmma.ROW_BYTES, wgmma.ALIGNMENT)
        self.sP = self.shared.take(1, heads * wgmma.ROW_BYTES, wgmma.ALIGNMENT)
        self.sTokens = self.shared.take(self.stages, TILE * self.tokens.pitch)
        self.sRatios = self.shared.take(SCALE_GROUPS * TILE * self.tokens.scaled, 2)
        self.sPicked = self.shared.take(self.stages, 16)  # 16 bits for each warp's tokens
        self.sPeaks = self.shared.take(heads)
        self.sDecays = self.shared.take(heads)
        self.sRescaled = self.shared.take(1)
        self.sQueryExponent = self.shared.take(1)
        self.full = self.shared.take(self.stages, 8)
        self.empty = self.shared.take(self.stages, 8)
        self.scored = self.shared.take(1, 8)
        self.sTotals = memory.Region(self.sQ.offset, 4)  # once the queries are no longer needed


def ring_place(block: Block, tile: Int32) -> tuple[Int32, Int32]:
    """The stage and its phase, for tile -1 too."""
    laps = ptx.divide(tile + block.stages, block.stages)
    return tile + block.stages - laps * block.stages, laps - 1


def any_picked(block: Block, stage: Int32) -> Boolean:
    return ptx.tree(lambda a, b: a | b, memory.load_vector(Int32, block.sPicked[stage])) != 0


def multiply_pieces(
    block: Block, chains: Sequence[Sequence[Piece]], b: Int32, accumulators: Sequence[list[Float32] | None]
) -> list[list[Float32]]:
    """Run each chain of pieces against the start of B, into its own accumulator.

    Loads run ahead of the conversions, and the conversions of one batch overlap the MMAs of the one before.
    """
    batch_size = (1 if block.tight else 2) * (1 if block.tokens.scaled else 2)
    ahead = (1 if block.tight else 4) * block.tokens.scaled
    pieces = [piece for chain in chains for piece in chain]
    loaded: list[list[Int32]] = []
    b, results, done = wgmma.descriptor(b), [], 0
    for chain, accumulator in zip(chains, accumulators, strict=True):
        step = 0
        for first in range(0, len(chain), batch_size):
            batch = chain[first : first + batch_size]
            wanted = pieces[len(loaded) : done + len(batch) + ahead]
            loaded += [memory.load_matrices(piece.at, piece.transposed) for piece in wanted]
            fragments = [fragment for i, piece in enumerate(batch) for fragment in piece.steps(loaded[done + i])]
            for fragment in wgmma.begin(fragments):
                row, column = divmod(step, wgmma.STEPS_PER_ROW)
                offset = row * block.heads * wgmma.ROW_BYTES + column * wgmma.STEP_BYTES
                accumulator = wgmma.multiply(batch[0].kind, fragment, b, offset, block.heads, accumulator)
                step += 1
            wgmma.commit()
            done += len(batch)
        results.append(accumulator or [])
    return [wgmma.finish(accumulator) for accumulator in results]
