"""What the roles of an attention block share: its shape, its shared memory, and its barriers."""

import enum
from typing import NamedTuple

from cutlass import Boolean, Int32

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.attention.hopper.products import WarpgroupProducts, WarpProducts
from dsa_plugin.attention.hopper.tokens import FORMATS
from dsa_plugin.cute import memory, ptx, wgmma
from dsa_plugin.cute.sync import WARPGROUP
from dsa_plugin.formats.kv_cache import QK_DIM, SCALE_GROUPS

VALUE_THREADS = 2 * WARPGROUP
MATH_THREADS = WARPGROUP + VALUE_THREADS
THREADS = MATH_THREADS + WARPGROUP
NO_PEAK = -1e30
# Registers a thread, by heads a block. With few heads the scorer holds the queries; with many the outputs are large.
_REGISTERS = {8: (184, 144, 40), 16: (232, 120, 40), 32: (200, 136, 40), 64: (136, 176, 24)}
_PAIRED_REGISTERS = (104, 64, 24)


class Barrier(enum.IntEnum):
    QUERY_RANGE = 1
    QUERIES = 2
    SOFTMAX = 3
    TOTALS = 4
    QUERIES_HELD = 5


class Work(NamedTuple):
    row: Int32
    first_head: Int32
    first_tile: Int32
    tiles: Int32
    # In dense attention, the tokens that all of the row's heads see. Past them, each head has its own limit.
    common_tokens: Int32 | None = None


class Block:
    """`paired` blocks share an SM in twos, so each has half of its registers and shared memory."""

    def __init__(self, kv_format: str, heads: int, dense: bool = False, paired: bool = False) -> None:
        self.tokens, self.heads, self.per_sm = FORMATS[kv_format], heads, 1 + paired
        registers = _PAIRED_REGISTERS if paired else _REGISTERS[heads]
        self.score_registers, self.value_registers, self.gather_registers = registers
        # 16-bit tokens have room for a third stage only if the queries pass through it on their way to registers.
        self.queries_in_ring = heads <= 16 and not self.tokens.scaled
        self.stages = 3 if self.queries_in_ring or (self.tokens.scaled and not paired) else 2
        self.products = WarpProducts(heads, paired) if heads <= 16 else WarpgroupProducts(heads, self.tokens.scaled)
        # The weights and what goes with them have a second buffer where it fits.
        self.buffers = 1 if heads == 64 and not self.tokens.scaled else 2
        self.shared = memory.SharedMemory()
        self.sP = self.shared.take(self.buffers, heads * wgmma.ROW_BYTES, wgmma.ALIGNMENT)
        self.sTokens = self.shared.take(self.stages, TILE * self.tokens.pitch, wgmma.ALIGNMENT)
        if self.queries_in_ring:
            self.sQ = memory.Region(self.sTokens.offset + 2 * self.sTokens.item_bytes, heads * wgmma.ROW_BYTES)
            assert self.sQ.offset % wgmma.ALIGNMENT == 0
            self.sTotals = self.shared.take(4 * heads)
        else:
            self.sQ = self.shared.take(2 * QK_DIM // wgmma.ROW_BYTES, heads * wgmma.ROW_BYTES, wgmma.ALIGNMENT)
            self.sTotals = memory.Region(self.sQ.offset, 4)  # once the queries are no longer needed
        self.sRatios = self.shared.take(self.buffers * self.tokens.scaled, 2 * SCALE_GROUPS * TILE)
        self.sPicked = self.shared.take(self.stages, 16)  # 16 bits for each warp's tokens
        self.sPeaks = self.shared.take(heads)
        self.sDecays = self.shared.take(self.buffers, 4 * heads)
        self.sRescaled = self.shared.take(self.buffers)
        self.sQueryExponent = self.shared.take(1)
        self.sOutputExponent = self.shared.take(1)
        self.full = self.shared.take(self.stages, 8)
        self.empty = self.shared.take(self.stages, 8)
        self.scored = self.shared.take(self.stages, 8)
        self.sLimits = self.shared.take(heads * dense)


def any_picked(block: Block, stage: Int32) -> Boolean:
    return ptx.tree(lambda a, b: a | b, memory.load_vector(Int32, block.sPicked[stage])) != 0
