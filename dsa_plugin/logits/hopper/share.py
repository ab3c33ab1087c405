"""Splits the keys of a batch evenly over the blocks, whatever the mix of lengths."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_plugin.cute import ptx, sync
from dsa_plugin.cute.lengths import row_length

TILE = 64


@dataclass
class Batch:
    """`capacity` is the most keys that a request's table row and logits have room for."""

    mLengths: cute.Tensor
    next_n: int
    capacity: Int32


def tile_count(batch: Batch, request: Int32) -> Int32:
    """0 past the last request."""
    last = batch.mLengths.shape[0] - 1
    lengths = [row_length(batch.mLengths, cutlass.min(request, last), j, batch.next_n) for j in range(batch.next_n)]
    length = cutlass.min(ptx.tree(cutlass.max, lengths), batch.capacity)
    return ptx.where(request <= last, ptx.divide(length + (TILE - 1), TILE), 0)


@cute.jit
def block_share(batch: Batch) -> tuple[Int32, Int32, Int32]:
    """Of all requests' tiles end to end: this block's first request, its first tile there, and its number of tiles."""
    lane, block, blocks = sync.lane_index(), cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    total = Int32(0)
    for first in cutlass.range(0, batch.mLengths.shape[0], 2 * sync.WARP, unroll=1):
        total += tile_count(batch, first + lane) + tile_count(batch, first + sync.WARP + lane)
    total = sync.warp_reduce("add.s32", total)
    even = ptx.divide(total, blocks)
    extra = total - even * blocks
    count = even + Int32(block < extra)

    request, skip = Int32(0), block * even + cutlass.min(block, extra)
    searching = count > 0
    while searching:
        tiles = tile_count(batch, request + lane)
        passed = sync.warp_prefix_sum(tiles) <= skip
        skip -= sync.warp_reduce("add.s32", ptx.where(passed, tiles, 0))
        lanes = ptx.popcount(sync.ballot(passed))
        request += lanes
        searching = lanes == sync.WARP
    return request, skip, count
