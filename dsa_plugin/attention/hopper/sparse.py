"""Sparse MLA. A block takes some of a row's heads and one split of its picks, 64 tokens at a time.

Tokens pass through a ring in shared memory: one warpgroup gathers them, one scores them and two add up their values.
Heads are the columns of both MMAs, so 8 heads cost an eighth of the tensor work of 64.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.attention.hopper.block import NO_PEAK, THREADS, Block, Work
from dsa_plugin.attention.hopper.gather import gather
from dsa_plugin.attention.hopper.queries import stage_queries
from dsa_plugin.attention.hopper.scores import score
from dsa_plugin.attention.hopper.tokens import MIN_EXPONENT
from dsa_plugin.attention.hopper.values import accumulate, write_partial, write_result
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor


def _set_registers(count: int) -> None:
    at_launch = 65536 // THREADS
    (cute.arch.setmaxregister_increase if count > at_launch else cute.arch.setmaxregister_decrease)(count)


class SparseMla:
    def __init__(self, kv_format: str, block_heads: int) -> None:
        self.block = Block(kv_format, block_heads)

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
        use_pdl: cutlass.Boolean,
        stream: Any,
    ) -> None:
        groups = cute.ceil_div(mLatent.shape[1], self.block.heads)
        self.dsa_sparse_mla(mLatent, mRope, mCache, mIndices, mOut, softmax_scale, groups).launch(
            grid=(mLatent.shape[0] * groups, splits, 1),
            block=(THREADS, 1, 1),
            smem=self.block.shared.size,
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            use_pdl=use_pdl,
            stream=stream,
        )

    def own_work(self, picks: Int32, groups: Int32) -> Work:
        index, split, _ = cute.arch.block_idx()
        row, tiles = ptx.divide(index, groups), ptx.divide(picks + (TILE - 1), TILE)
        first, end = (ptx.divide(s * tiles, cute.arch.grid_dim()[1]) for s in (split, split + 1))
        return Work(row, (index - row * groups) * self.block.heads, first, end - first)

    @cute.jit
    def initialize(self) -> None:
        thread = sync.thread_index()
        if thread < self.block.stages:
            sync.init_mbarrier(self.block.full[thread], 4)
            sync.init_mbarrier(self.block.empty[thread], 8)
            sync.init_mbarrier(self.block.scored[thread], 4)
            memory.store(self.block.sQueryExponent[0], MIN_EXPONENT)
            memory.store(self.block.sOutputExponent[0], MIN_EXPONENT)
        memory.store_if(thread < self.block.heads, self.block.sPeaks[thread], ptx.order_key(Float32(NO_PEAK)))
        sync.sync_block()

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
        block, warp, work = self.block, sync.warp_index(), self.own_work(mIndices.shape[1], groups)
        self.initialize()
        if warp < 4:
            _set_registers(block.score_registers)
            sync.await_earlier_kernels()
            score(block, work, softmax_scale)
        elif warp < 12:
            _set_registers(block.value_registers)
            sync.await_earlier_kernels()
            stage_queries(block, work, mLatent, mRope, warp - 4)
            write = write_result if const_expr(mOut.element_type is cutlass.BFloat16) else write_partial
            write(block, work, warp - 4, accumulate(block, work, warp - 4), mOut)
        else:
            _set_registers(block.gather_registers)
            # Tokens are read once, unless other blocks need them for other heads.
            policy = ptx.where(groups == 1, Int64(memory.EVICT_FIRST), Int64(memory.EVICT_NORMAL))
            sync.await_earlier_kernels()
            gather(block, work, mCache, mIndices, policy)


def build(kv_format: str, block_heads: int, split: bool) -> tuple[Any, ...]:
    return (
        SparseMla(kv_format, block_heads),
        fake_tensor(cutlass.BFloat16, None, None, None, align=16),
        fake_tensor(cutlass.BFloat16, None, None, None, align=16),
        fake_tensor(cutlass.Uint8 if kv_format == "fp8" else cutlass.BFloat16, None, 1, None, align=16),
        fake_tensor(Int32, None, None),
        fake_tensor(cutlass.Uint8 if split else cutlass.BFloat16, None, None, None, align=16),
        Float32(1),
        Int32(1),
        cutlass.Boolean(True),
    )
