"""Dense MLA: a request's tokens come from its page table, and its query tokens are folded into the heads."""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.attention.hopper import TILE, roles
from dsa_plugin.attention.hopper.block import Block, Work
from dsa_plugin.attention.hopper.dense_splits import find_owner, visible_tokens
from dsa_plugin.attention.hopper.outputs import write_partial, write_result
from dsa_plugin.attention.hopper.tile_map import TileMap, map_tiles
from dsa_plugin.attention.hopper.values import Outputs
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.memory import address

QUERY_TYPES = {"fp8": cutlass.BFloat16, "bf16": cutlass.BFloat16, "fp16": cutlass.Float16}


@dataclass(frozen=True)
class Pages:
    mCache: cute.Tensor
    mTable: cute.Tensor
    request: Int32
    length: Int32

    def entry(self, position: Int32) -> Int32:
        column = ptx.divide(cutlass.min(position, self.length - 1), self.mCache.shape[1])
        return memory.load(Int32, address(self.mTable, self.request, column))

    def has(self, position: Int32, entry: Int32) -> Boolean:
        return (position < self.length) & (entry >= 0) & (entry < self.mCache.shape[0])

    def address(self, position: Int32, entry: Int32) -> Int64:
        return address(self.mCache, entry, ptx.remainder(position, self.mCache.shape[1]))


@dataclass(frozen=True)
class MappedPages(Pages):
    tile_map: TileMap

    def copy_tile(self, target: Int32, position: Int32, entry: Int32, barrier: Int32, policy: Int64) -> None:
        tile_in_page = ptx.divide(ptx.remainder(position, self.mCache.shape[1]), TILE)
        self.tile_map.copy(target, entry, tile_in_page, barrier, policy)


def _pages(mCache: cute.Tensor, mTable: cute.Tensor, request: Int32, length: Int32, tile_map: TileMap | None) -> Pages:
    place = mCache, mTable, request, length
    return Pages(*place) if tile_map is None else MappedPages(*place, tile_map)


@cute.jit
def _write(
    block: cutlass.Constexpr,
    work: Work,
    split: Int32,
    splits: Int32,
    mPartials: cute.Tensor,
    mOut: cute.Tensor,
    warp: Int32,
    outputs: Outputs,
) -> None:
    if splits == 1:
        write_result(block, work, warp, outputs, mOut)
    else:
        write_partial(block, warp, outputs, mPartials, split, work.first_head, heads=mOut.shape[1] - work.first_head)


class DenseMla:
    def __init__(self, kv_format: str, block_heads: int, mapped: bool) -> None:
        self.block, self.mapped = Block(kv_format, block_heads, dense=True), mapped

    @cute.jit
    def __call__(
        self,
        mQ: cute.Tensor,
        mCache: cute.Tensor,
        mLengths: cute.Tensor,
        mTable: cute.Tensor,
        mFirsts: cute.Tensor,
        mOwners: cute.Tensor,
        mPartials: cute.Tensor,
        mOut: cute.Tensor,
        softmax_scale: Float32,
        next_n: Int32,
        per_wave: Int32,
        use_pdl: Boolean,
        stream: Any,
    ) -> None:
        groups = cute.ceil_div(mQ.shape[1], self.block.heads)
        options, tile_map = roles.launch_options(self.block), None
        if cutlass.const_expr(self.mapped):
            # Blocks that read the same tiles at the same time are 2% faster on neighbouring SMs.
            options["cluster"], tile_map = (2 - (groups & 1), 1, 1), map_tiles(mCache)
        tensors = mQ, mCache, mLengths, mTable, mFirsts, mOwners, mPartials, mOut
        self.dsa_dense_mla(*tensors, softmax_scale, next_n, per_wave, groups, tile_map).launch(
            grid=(mOwners.shape[0] * groups, 1, 1), **options, use_pdl=use_pdl, stream=stream
        )

    @cute.kernel
    def dsa_dense_mla(
        self,
        mQ: cute.Tensor,
        mCache: cute.Tensor,
        mLengths: cute.Tensor,
        mTable: cute.Tensor,
        mFirsts: cute.Tensor,
        mOwners: cute.Tensor,
        mPartials: cute.Tensor,
        mOut: cute.Tensor,
        softmax_scale: Float32,
        next_n: Int32,
        per_wave: Int32,
        groups: Int32,
        tile_map: TileMap | None,
    ) -> None:
        block, thread, warp, index = self.block, sync.thread_index(), sync.warp_index(), cute.arch.block_idx()[0]
        split, capacity = ptx.divide(index, groups), mTable.shape[1] * mCache.shape[1]
        first_head = (index - split * groups) * block.heads
        sync.await_earlier_kernels()
        request, first, end = find_owner(split, mLengths, mFirsts, mOwners, next_n, capacity, per_wave)
        if request < mQ.shape[0]:
            by_lane = visible_tokens(mLengths, request, cutlass.min(sync.lane_index(), next_n - 1), next_n, capacity)
            shortest, longest = sync.warp_reduce("min.s32", by_lane), sync.warp_reduce("max.s32", by_lane)
            token = ptx.divide(cutlass.min(first_head + thread, mQ.shape[1] - 1), ptx.divide(mQ.shape[1], next_n))
            memory.store_if(thread < block.heads, block.sLimits[thread], cute.arch.shuffle_sync(by_lane, token))
            first_tile, tiles = roles.split_tiles(ptx.ceil_divide(longest, TILE), split - first, end - first)
            work = Work(request, first_head, first_tile, tiles, shortest)
            write = functools.partial(_write, block, work, split, end - first, mPartials, mOut)
            pages = _pages(mCache, mTable, request, longest, tile_map)
            roles.attend(block, work, warp, mQ, mQ, softmax_scale, groups > 1, pages, write)


def build(kv_format: str, block_heads: int, mapped: bool) -> tuple[Any, ...]:
    q_type = QUERY_TYPES[kv_format]
    return (
        DenseMla(kv_format, block_heads, mapped),
        fake_tensor(q_type, None, None, None, align=16),
        fake_tensor(cutlass.Uint8 if kv_format == "fp8" else q_type, None, None, 1, None, align=16),
        fake_tensor(Int32, None, None, dense_dims=0),
        fake_tensor(Int32, None, None),
        fake_tensor(Int32, None),
        fake_tensor(Int32, None),
        fake_tensor(cutlass.Uint8, None, None, None, align=16),
        fake_tensor(q_type, None, None, None, align=16),
        Float32(1),
        Int32(1),
        Int32(1),
        Boolean(True),
    )
