"""The gathering warpgroup: one bulk copy for each picked token."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.attention.hopper.block import Work
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.memory import address


def _slot(mIndices: cute.Tensor, work: Work, tile: Int32, token: Int32) -> Int32:
    column = cutlass.min((work.first_tile + tile) * TILE + token, mIndices.shape[1] - 1)
    return memory.load(Int32, address(mIndices, work.row, column))


@cute.jit
def gather(block: cutlass.Constexpr, work: Work, mCache: cute.Tensor, mIndices: cute.Tensor, policy: Int64) -> None:
    warp, lane = sync.warp_index() & 3, sync.lane_index()
    token = 16 * warp + (lane & 15)
    slot = _slot(mIndices, work, Int32(0), token)
    for tile in cutlass.range(work.tiles, unroll=1):
        upcoming = _slot(mIndices, work, tile + 1, token)
        stage, phase = sync.ring_place(tile, block.stages)
        target = block.sTokens[stage] + token * block.tokens.pitch
        listed = (work.first_tile + tile) * TILE + token < mIndices.shape[1]
        picked = listed & (slot >= 0) & (slot < mCache.shape[0])
        mask = sync.ballot(picked) & 0xFFFF
        sync.await_phase(block.empty[stage], phase - 1)
        if ~picked:  # a weight of zero would not cancel a stale NaN
            for byte in cutlass.range(lane & 16, block.tokens.size, 32, unroll=1):
                memory.store(target + byte, 0, 0, 0, 0)
            memory.publish_to_async_proxy()
        cute.arch.sync_warp()
        if lane == 0:
            memory.store(block.sPicked[stage] + 4 * warp, mask)
            sync.expect_bytes(block.full[stage], ptx.popcount(mask) * block.tokens.size)
        if picked & (lane < 16):
            memory.bulk_copy(target, address(mCache, slot), block.tokens.size, block.full[stage], policy)
        slot = upcoming
