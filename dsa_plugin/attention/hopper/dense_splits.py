"""Splits a dense batch into runs of tiles, a block each, so that mixed lengths balance.

One warp finds the shortest run that needs no more blocks than there are. A request takes consecutive splits, from
`mFirsts[request]` up to `mFirsts[request + 1]`, and `mOwners` gives each split's request. A batch that fills its waves
as well without them gets no splits.
"""

from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.lengths import row_length
from dsa_plugin.cute.memory import address
from dsa_plugin.cute.sync import WARP

# What a split costs to start, to write and to merge, in tiles.
_SPLIT_COST = 4


def visible_tokens(mLengths: cute.Tensor, request: Int32, token: Int32, next_n: Int32, capacity: Int32) -> Int32:
    return cutlass.min(cutlass.max(row_length(mLengths, request, token, next_n), 0), capacity)


@cute.jit
def _count_tiles(mLengths: cute.Tensor, mTiles: cute.Tensor, next_n: Int32, capacity: Int32) -> tuple[Float32, Int32]:
    """Stores each request's, and returns their sum and the most. A lane later reads only what it has stored."""
    total, most = Float32(0), Int32(1)
    for request in cutlass.range(sync.lane_index(), mLengths.shape[0], WARP, unroll=1):
        longest = Int32(0)
        for token in cutlass.range(next_n - mLengths.shape[1], next_n, unroll=1):
            longest = cutlass.max(longest, visible_tokens(mLengths, request, token, next_n, capacity))
        tiles = ptx.ceil_divide(longest, TILE)
        memory.store(address(mTiles, request), tiles)
        total, most = total + Float32(tiles), cutlass.max(most, tiles)
    return sync.butterfly(add, total, (1, 2, 4, 8, 16)), sync.warp_reduce("max.s32", most)


@cute.jit
def _shortest_run(mTiles: cute.Tensor, requests: Int32, blocks: Int32, total: Float32) -> Int32:
    """At best no block is idle, and at worst each request leaves one almost so. The margins cover rounding."""
    too_short = Int32(0.99 * total * ptx.reciprocal(Float32(blocks)))
    enough = Int32(1.01 * total * ptx.reciprocal(Float32(blocks - requests))) + 1
    while enough - too_short > 1:
        run, needed = (too_short + enough) >> 1, Int32(0)
        for request in cutlass.range(sync.lane_index(), requests, WARP, unroll=1):
            needed += ptx.ceil_divide(memory.load(Int32, address(mTiles, request)), run)
        fits = sync.warp_reduce("add.s32", needed) <= blocks
        too_short, enough = ptx.where(fits, too_short, run), ptx.where(fits, run, enough)
    return enough


class DenseSplits:
    @cute.jit
    def __call__(
        self,
        mLengths: cute.Tensor,
        mFirsts: cute.Tensor,
        mOwners: cute.Tensor,
        next_n: Int32,
        capacity: Int32,
        per_wave: Int32,
        use_pdl: Boolean,
        stream: Any,
    ) -> None:
        self.dsa_split_dense_batch(mLengths, mFirsts, mOwners, next_n, capacity, per_wave).launch(
            grid=(1, 1, 1), block=(WARP, 1, 1), use_pdl=use_pdl, stream=stream
        )

    @cute.kernel
    def dsa_split_dense_batch(
        self,
        mLengths: cute.Tensor,
        mFirsts: cute.Tensor,
        mOwners: cute.Tensor,
        next_n: Int32,
        capacity: Int32,
        per_wave: Int32,
    ) -> None:
        requests, lane, taken = mLengths.shape[0], sync.lane_index(), Int32(0)
        sync.await_earlier_kernels()
        # Until the last pass, `mFirsts` holds the tiles.
        total, most = _count_tiles(mLengths, mFirsts, next_n, capacity)
        run = _shortest_run(mFirsts, requests, mOwners.shape[0], total)
        whole_waves, split_waves = ptx.ceil_divide(requests, per_wave), ptx.ceil_divide(mOwners.shape[0], per_wave)
        run = ptx.where(
            Float32(whole_waves) * Float32(most) <= Float32(split_waves) * Float32(run + _SPLIT_COST), most, run
        )
        for base in cutlass.range(0, requests + 1, WARP, unroll=1):
            request = base + lane
            tiles = memory.load_vector_if(request < requests, Int32, address(mFirsts, request), 1)[0]
            splits = ptx.ceil_divide(tiles, run)
            end = taken + sync.warp_prefix_sum(splits)
            memory.store_if(request <= requests, address(mFirsts, request), end - splits)
            for split in cutlass.range(end - splits, end):
                memory.store(address(mOwners, split), request)
            taken = cute.arch.shuffle_sync(end, WARP - 1)


def build() -> tuple[Any, ...]:
    lengths = fake_tensor(Int32, None, None, dense_dims=0)
    return (
        DenseSplits(),
        lengths,
        fake_tensor(Int32, None),
        fake_tensor(Int32, None),
        Int32(1),
        Int32(1),
        Int32(1),
        Boolean(True),
    )
