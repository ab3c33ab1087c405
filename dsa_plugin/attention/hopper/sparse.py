"""Sparse MLA: a row's tokens are the slots that its indices list, and every row has the same number of splits."""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.attention.hopper import PREFILL_ROWS, RECORD_BYTES, TILE, roles
from dsa_plugin.attention.hopper.block import Block, Work
from dsa_plugin.attention.hopper.outputs import write_partial, write_result
from dsa_plugin.attention.hopper.values import Outputs
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.memory import address


@dataclass(frozen=True)
class Picks:
    mCache: cute.Tensor
    mIndices: cute.Tensor
    row: Int32

    def entry(self, position: Int32) -> Int32:
        return memory.load(Int32, address(self.mIndices, self.row, cutlass.min(position, self.mIndices.shape[1] - 1)))

    def has(self, position: Int32, entry: Int32) -> Boolean:
        return (position < self.mIndices.shape[1]) & (entry >= 0) & (entry < self.mCache.shape[0])

    def address(self, position: Int32, entry: Int32) -> Int64:
        return address(self.mCache, entry)


class SparseMla:
    def __init__(self, kv_format: str, block_heads: int, paired: bool) -> None:
        self.block = Block(kv_format, block_heads, paired=paired)

    @cute.jit
    def __call__(
        self,
        mLatent: cute.Tensor,
        mRope: cute.Tensor,
        mCache: cute.Tensor,
        mIndices: cute.Tensor,
        mOut: cute.Tensor,
        softmax_scale: Float32,
        splits: Int32,
        use_pdl: Boolean,
        stream: Any,
    ) -> None:
        groups = cute.ceil_div(mLatent.shape[1], self.block.heads)
        self.dsa_sparse_mla(mLatent, mRope, mCache, mIndices, mOut, softmax_scale, groups).launch(
            grid=(mLatent.shape[0] * groups, splits, 1),
            **roles.launch_options(self.block),
            use_pdl=use_pdl,
            stream=stream,
        )

    def own_work(self, picks: Int32, groups: Int32) -> Work:
        index, split, _ = cute.arch.block_idx()
        row, tiles = ptx.divide(index, groups), ptx.ceil_divide(picks, TILE)
        first_tile, count = roles.split_tiles(tiles, split, cute.arch.grid_dim()[1])
        return Work(row, (index - row * groups) * self.block.heads, first_tile, count)

    def write(self, work: Work, mOut: cute.Tensor, warp: Int32, outputs: Outputs) -> None:
        if mOut.element_type is cutlass.BFloat16:
            write_result(self.block, work, warp, outputs, mOut)
        else:
            split = cute.arch.block_idx()[1]
            write_partial(self.block, warp, outputs, mOut, work.row, work.first_head, split * RECORD_BYTES)

    @cute.kernel
    def dsa_sparse_mla(
        self,
        mLatent: cute.Tensor,
        mRope: cute.Tensor,
        mCache: cute.Tensor,
        mIndices: cute.Tensor,
        mOut: cute.Tensor,
        softmax_scale: Float32,
        groups: Int32,
    ) -> None:
        warp, work = sync.warp_index(), self.own_work(mIndices.shape[1], groups)
        picks, write = Picks(mCache, mIndices, work.row), functools.partial(self.write, work, mOut)
        # By the blocks of other heads, and in prefill by neighbouring rows, which share most of their picks.
        reread = (groups > 1) | (mLatent.shape[0] >= PREFILL_ROWS)
        roles.attend(self.block, work, warp, mLatent, mRope, softmax_scale, reread, picks, write)


def build(kv_format: str, block_heads: int, split: bool, paired: bool) -> tuple[Any, ...]:
    return (
        SparseMla(kv_format, block_heads, paired),
        fake_tensor(cutlass.BFloat16, None, None, None, align=16),
        fake_tensor(cutlass.BFloat16, None, None, None, align=16),
        fake_tensor(cutlass.Uint8 if kv_format == "fp8" else cutlass.BFloat16, None, 1, None, align=16),
        fake_tensor(Int32, None, None),
        fake_tensor(cutlass.Uint8 if split else cutlass.BFloat16, None, None, None, align=16),
        Float32(1),
        Int32(1),
        Boolean(True),
    )
