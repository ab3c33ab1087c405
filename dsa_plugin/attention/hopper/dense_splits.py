"""Splits a dense batch into runs of tiles, a block each, so that mixed lengths balance.

A bisection finds the shortest run that fits a number of waves, and the number that ends soonest wins. A batch that
fills its waves as well without them gets no splits. A request takes consecutive splits, from `mFirsts[request]` up to
`mFirsts[request + 1]`, and `mOwners` gives each split's request. A small batch needs no launch for this: each warp of
attention works it out.
"""

import functools
from collections.abc import Callable
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_plugin.attention.hopper import SMALL_BATCH, SPLITS_PER_REQUEST, TILE
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.lengths import row_length
from dsa_plugin.cute.memory import address
from dsa_plugin.cute.sync import WARP

# What a split costs to start, to write and to merge, in tiles.
_SPLIT_COST = 4
# What a further wave must gain besides, since it also splits requests that were whole.
_WAVE_COST = 8
_THREADS = 8 * WARP
_SHARED = memory.SharedMemory()
_sByWarp = _SHARED.take(WARP)
Reduction = Callable[[Any], Any]
_sum, _largest = (functools.partial(sync.warp_reduce, op) for op in ("add.s32", "max.s32"))


def visible_tokens(mLengths: cute.Tensor, request: Int32, token: Int32, next_n: Int32, capacity: Int32) -> Int32:
    return cutlass.min(cutlass.max(row_length(mLengths, request, token, next_n), 0), capacity)


@cute.jit
def _tiles(mLengths: cute.Tensor, request: Int32, next_n: Int32, capacity: Int32) -> Int32:
    longest = Int32(0)
    for token in cutlass.range(next_n - mLengths.shape[1], next_n, unroll=1):
        longest = cutlass.max(longest, visible_tokens(mLengths, request, token, next_n, capacity))
    return ptx.ceil_divide(longest, TILE)


@cute.jit
def _stored_splits(mTiles: cute.Tensor, requests: Int32, run: Int32) -> Int32:
    splits = Int32(0)
    for request in cutlass.range(sync.thread_index(), requests, _THREADS, unroll=1):
        splits += ptx.ceil_divide(memory.load(Int32, address(mTiles, request)), run)
    return splits


def _by_warp(value: Any) -> Any:
    """Lane `i` gets the value of warp `i`, or zero if there is none."""
    sync.sync_block()
    memory.store(_sByWarp[sync.warp_index()], value)
    sync.sync_block()
    return memory.load_vector_if(sync.lane_index() < _THREADS // WARP, type(value), _sByWarp[sync.lane_index()], 1)[0]


def _in_warp(reduce: Reduction, value: Any) -> Any:
    return reduce(value)


def _in_block(reduce: Reduction, value: Any) -> Any:
    return reduce(_by_warp(reduce(value)))


@cute.jit
def _finest_run(
    scope: cutlass.Constexpr, total: Float32, splits_at: cutlass.Constexpr, requests: Int32, blocks: Int32
) -> Int32:
    # At best no block is idle, and at worst each request leaves one almost so. The margins cover rounding.
    too_short = Int32(0.99 * total * ptx.reciprocal(Float32(blocks)))
    enough = Int32(1.01 * total * ptx.reciprocal(Float32(blocks - requests))) + 1
    while enough - too_short > 1:
        run = (too_short + enough) >> 1
        fits = scope(_sum, splits_at(run)) <= blocks
        too_short, enough = ptx.where(fits, too_short, run), ptx.where(fits, run, enough)
    return enough


@cute.jit
def _choose_run(
    scope: cutlass.Constexpr,
    total: Float32,
    most: Int32,
    splits_at: cutlass.Constexpr,
    requests: Int32,
    blocks: Int32,
    per_wave: Int32,
) -> Int32:
    """Of this thread's requests: their tiles, the most in one, and a function from a run to their splits."""
    total = scope(functools.partial(sync.butterfly, add, distances=(1, 2, 4, 8, 16)), total)
    most = cutlass.max(scope(_largest, most), 1)
    run, shortest = most, Float32(ptx.ceil_divide(requests, per_wave)) * Float32(most)
    all_waves = ptx.ceil_divide(blocks, per_wave)
    fewest_waves = cutlass.min(ptx.ceil_divide(SPLITS_PER_REQUEST * requests, per_wave), all_waves)
    for waves in cutlass.range(fewest_waves, all_waves + 1, unroll=1):
        finest = _finest_run(scope, total, splits_at, requests, cutlass.min(waves * per_wave, blocks))
        time = Float32(waves) * Float32(finest + _SPLIT_COST) + Float32((waves - fewest_waves) * _WAVE_COST)
        run, shortest = ptx.where(time < shortest, finest, run), cutlass.min(time, shortest)
    return run


@cute.jit
def find_owner(
    split: Int32,
    mLengths: cute.Tensor,
    mFirsts: cute.Tensor,
    mOwners: cute.Tensor,
    next_n: Int32,
    capacity: Int32,
    per_wave: Int32,
) -> tuple[Int32, Int32, Int32]:
    """A split's request, or for a spare one at least the batch's size; then the bounds of that request's splits."""
    requests, lane = mLengths.shape[0], sync.lane_index()
    request, first, end = Int32(requests), Int32(0), Int32(0)
    if requests <= SMALL_BATCH:
        tiles = ptx.where(lane < requests, _tiles(mLengths, cutlass.min(lane, requests - 1), next_n, capacity), 0)
        splits_at = functools.partial(ptx.ceil_divide, tiles)
        run = _choose_run(_in_warp, Float32(tiles), tiles, splits_at, requests, mOwners.shape[0], per_wave)
        splits = splits_at(run)
        ends = sync.warp_prefix_sum(splits)
        request = ptx.popcount(sync.ballot(ends <= split))
        first, end = cute.arch.shuffle_sync(ends - splits, request), cute.arch.shuffle_sync(ends, request)
        for_merge = (cute.arch.block_idx()[0] == 0) & (sync.thread_index() < requests)
        memory.store_if(for_merge & (lane == 0), address(mFirsts, 0), 0)
        memory.store_if(for_merge, address(mFirsts, lane + 1), ends)
    else:
        owner = memory.load(Int32, address(mOwners, split))
        if split < memory.load(Int32, address(mFirsts, requests)):
            request = owner
            first, end = memory.load(Int32, address(mFirsts, owner)), memory.load(Int32, address(mFirsts, owner + 1))
    return request, first, end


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
            grid=(1, 1, 1), block=(_THREADS, 1, 1), smem=_SHARED.size, use_pdl=use_pdl, stream=stream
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
        requests, thread, taken = mLengths.shape[0], sync.thread_index(), Int32(0)
        sync.await_earlier_kernels()
        # Until the last pass, `mFirsts` holds the tiles. A thread reads only those that it has stored.
        total, most = Float32(0), Int32(0)
        for request in cutlass.range(thread, requests, _THREADS, unroll=1):
            tiles = _tiles(mLengths, request, next_n, capacity)
            memory.store(address(mFirsts, request), tiles)
            total, most = total + Float32(tiles), cutlass.max(most, tiles)
        splits_at = functools.partial(_stored_splits, mFirsts, requests)
        run = _choose_run(_in_block, total, most, splits_at, requests, mOwners.shape[0], per_wave)
        for base in cutlass.range(0, requests + 1, _THREADS, unroll=1):
            request = base + thread
            tiles = memory.load_vector_if(request < requests, Int32, address(mFirsts, request), 1)[0]
            splits = ptx.ceil_divide(tiles, run)
            by_warp = _by_warp(_sum(splits))
            end = taken + sync.sum_first_lanes(by_warp, sync.warp_index()) + sync.warp_prefix_sum(splits)
            memory.store_if(request <= requests, address(mFirsts, request), end - splits)
            for split in cutlass.range(end - splits, end):
                memory.store(address(mOwners, split), request)
            taken += _sum(by_warp)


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
