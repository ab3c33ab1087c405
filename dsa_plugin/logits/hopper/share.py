"""Splits the keys of a batch evenly over the blocks, whatever the mix of lengths."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.lengths import row_length
from dsa_plugin.cute.memory import address

TILE = 64


@dataclass
class Batch:
    """`capacity` is the most keys that a request's table row and logits have room for."""

    mLengths: cute.Tensor
    next_n: int
    capacity: Int32
    mStarts: cute.Tensor | None
    mGroups: cute.Tensor | None


def pages_at(mCache: cute.Tensor, mTable: cute.Tensor, request: Int32, columns: list[Int32]) -> list[Int32]:
    """Entries past a request's length may be anything, so they are held inside the table and the cache."""
    entries = [memory.load(Int32, address(mTable, request, cutlass.min(c, mTable.shape[1] - 1))) for c in columns]
    return [cutlass.min(cutlass.max(page, 0), mCache.shape[0] - 1) for page in entries]


def skipped_tiles(batch: Batch, request: Int32) -> Int32 | int:
    """Those that end before the request's first key of interest."""
    if batch.mStarts is None:
        return 0
    return ptx.divide(memory.load(Int32, address(batch.mStarts, request)), TILE)


def tile_count(batch: Batch, request: Int32) -> Int32:
    """Without those skipped, and 0 past the last request."""
    last = batch.mLengths.shape[0] - 1
    lengths = [row_length(batch.mLengths, cutlass.min(request, last), j, batch.next_n) for j in range(batch.next_n)]
    length = cutlass.min(ptx.tree(cutlass.max, lengths), batch.capacity)
    tiles = ptx.ceil_divide(length, TILE)
    if batch.mStarts is not None:
        tiles = cutlass.max(tiles - skipped_tiles(batch, cutlass.min(request, last)), 0)
    return ptx.where(request <= last, tiles, 0)


@cute.jit
def block_share(batch: Batch) -> tuple[Int32, Int32, Int32, Int32]:
    """This block's run of all requests' tiles end to end.

    Returns its first request, its first tile there, that request's number of tiles, and the run's.
    """
    lane, block, blocks = sync.lane_index(), cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    tiles = tile_count(batch, lane)
    total = tiles + tile_count(batch, sync.WARP + lane)
    for first in cutlass.range(2 * sync.WARP, batch.mLengths.shape[0], 2 * sync.WARP, unroll=1):
        total += tile_count(batch, first + lane) + tile_count(batch, first + sync.WARP + lane)
    through, total = sync.warp_prefix_sum(tiles), sync.warp_reduce("add.s32", total)
    even = ptx.divide(total, blocks)
    extra = total - even * blocks
    count, start = even + Int32(block < extra), block * even + cutlass.min(block, extra)

    request, passed = Int32(0), ptx.popcount(sync.ballot(through <= start))
    while (passed == sync.WARP) & (count > 0):
        request += sync.WARP
        tiles = tile_count(batch, request + lane)
        through = cute.arch.shuffle_sync(through, sync.WARP - 1) + sync.warp_prefix_sum(tiles)
        passed = ptx.popcount(sync.ballot(through <= start))
    before, tiles = (cute.arch.shuffle_sync(value, passed) for value in (through - tiles, tiles))
    return request + passed, start - before, tiles, count
