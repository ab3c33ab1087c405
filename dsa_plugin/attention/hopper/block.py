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
NO_PEAK = -1e30
# Of the weights, and of what goes with them.
BUFFERS = 2
# Registers a thread, by heads a block: scoring, adding values, gathering.
# With few heads the scorer holds the queries; with many the outputs are large.
_REGISTERS = {8: (184, 144, 40), 16: (232, 120, 40), 32: (200, 136, 40), 64: (136, 176, 24)}
_PAIRED_REGISTERS = (104, 64, 24)
# Too many to leave any for a gathering warpgroup.
_WIDE_REGISTERS = (184, 160, 0)
# In a wide block, 64 dimensions of a tile's tokens, or of its heads.
PANEL_BYTES = TILE * wgmma.ROW_BYTES


class Barrier(enum.IntEnum):
    QUERY_RANGE = 1
    QUERIES = 2
    SOFTMAX = 3
    TOTALS = 4
    QUERIES_HELD = 5
    VALUES = 6


class Work(NamedTuple):
    row: Int32
    first_head: Int32
    first_tile: Int32
    tiles: Int32
    # In dense attention, the tokens that all of the row's heads see. Past them, each head has its own limit.
    common_tokens: Int32 | None = None


class Block:
    """`paired` blocks share an SM in twos, so each has half of its registers and shared memory.

    A `wide` block has heads as the rows of its MMAs, and any other has tokens.
    """

    def __init__(self, kv_format: str, heads: int, dense: bool = False, paired: bool = False) -> None:
        self.tokens, self.heads, self.per_sm = FORMATS[kv_format], heads, 1 + paired
        self.wide = heads == TILE and not self.tokens.scaled
        self.threads = MATH_THREADS if self.wide else MATH_THREADS + WARPGROUP
        registers = _WIDE_REGISTERS if self.wide else _PAIRED_REGISTERS if paired else _REGISTERS[heads]
        self.score_registers, self.value_registers, self.gather_registers = registers
        # 16-bit tokens have room for a third stage only if the queries pass through it on their way to registers.
        self.queries_in_ring = self.wide or (heads <= 16 and not self.tokens.scaled)
        self.stages = 3 if self.queries_in_ring or (self.tokens.scaled and not paired) else 2
        self.shared = memory.SharedMemory()
        if self.wide:
            self._lay_out_wide()
        else:
            self.products = WarpProducts(heads, paired) if heads <= 16 else WarpgroupProducts(heads, self.tokens.scaled)
            self._lay_out()
        self.sPicked = self.shared.take(self.stages, 16)  # a bit a token: 16 to a word, or 32 in a wide block
        self.sQueryExponent = self.shared.take(1)
        self.sOutputExponent = self.shared.take(1)
        self.full = self.shared.take(self.stages, 8)
        self.empty = self.shared.take(0 if self.wide else self.stages, 8)
        self.scored = self.shared.take(self.stages, 8)
        self.sLimits = self.shared.take(heads * dense)

    def _lay_out(self) -> None:
        take, query_panel = self.shared.take, self.heads * wgmma.ROW_BYTES
        self.sP = take(BUFFERS, query_panel, wgmma.ALIGNMENT)
        self.sTokens = take(self.stages, TILE * self.tokens.pitch, wgmma.ALIGNMENT)
        if self.queries_in_ring:
            self.sQ = memory.Region(self.sTokens.offset + 2 * self.sTokens.item_bytes, query_panel)
            assert self.sQ.offset % wgmma.ALIGNMENT == 0
            self.sTotals = take(4 * self.heads)
        else:
            self.sQ = take(2 * QK_DIM // wgmma.ROW_BYTES, query_panel, wgmma.ALIGNMENT)
            self.sTotals = memory.Region(self.sQ.offset, 4)  # once the queries are no longer needed
        self.sRatios = take(BUFFERS * self.tokens.scaled, 2 * SCALE_GROUPS * TILE)
        self.sPeaks = take(self.heads)
        self.sDecays = take(BUFFERS, 4 * self.heads)
        self.sRescaled = take(BUFFERS)

    def _lay_out_wide(self) -> None:
        """The queries arrive in the last stage and one panel more. Their RoPE part stays until the totals come."""
        take = self.shared.take
        self.sTokens = take(self.stages, TILE * self.tokens.size, wgmma.ALIGNMENT)
        rope = take(1, PANEL_BYTES).offset
        self.sQ = memory.Region(rope + PANEL_BYTES - self.sTokens.item_bytes, PANEL_BYTES)
        self.sPeaks, self.sTotals = memory.Region(rope, 4), memory.Region(rope + 4 * self.heads, 4)
        self.sLastStep = take(self.heads, wgmma.STEP_BYTES)
        self.sDecays = take(self.stages, 2 * self.heads)


def picked_words(block: Block, stage: Int32) -> list[Int32]:
    return memory.load_vector(Int32, block.sPicked[stage], 2 if block.wide else 4)


def any_picked(block: Block, stage: Int32) -> Boolean:
    return ptx.tree(lambda a, b: a | b, picked_words(block, stage)) != 0
