"""The body of an attention block. It takes some of a row's heads and one split of its tokens, 64 tokens at a time.

Tokens pass through a ring in shared memory: one warpgroup gathers them, one scores them and two add up their values.
Heads are the columns of both MMAs, so 8 heads cost an eighth of the tensor work of 64. A wide block differs in both.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.attention.hopper import wide
from dsa_plugin.attention.hopper.block import NO_PEAK, Block, Work
from dsa_plugin.attention.hopper.gather import Source, gather
from dsa_plugin.attention.hopper.queries import stage_queries
from dsa_plugin.attention.hopper.scores import score
from dsa_plugin.attention.hopper.tokens import MIN_EXPONENT
from dsa_plugin.attention.hopper.values import accumulate
from dsa_plugin.cute import memory, ptx, sync


def launch_options(block: Block) -> dict[str, Any]:
    return {
        "block": (block.threads, 1, 1),
        "smem": block.shared.size,
        "min_blocks_per_mp": block.per_sm,
        "preferred_smem_carveout": 100,
    }


def split_tiles(tiles: Int32, split: Int32, splits: Int32) -> tuple[Int32, Int32]:
    """A split's first tile, and how many it has."""
    first, end = (ptx.divide(s * tiles, splits) for s in (split, split + 1))
    return first, end - first


def _set_registers(block: Block, count: int) -> None:
    at_launch = 65536 // (block.threads * block.per_sm)
    (cute.arch.setmaxregister_increase if count > at_launch else cute.arch.setmaxregister_decrease)(count)


@cute.jit
def _initialize(block: cutlass.Constexpr) -> None:
    thread = sync.thread_index()
    if thread < block.stages:
        sync.init_mbarrier(block.full[thread], 8 if cutlass.const_expr(block.wide) else 4)
        if cutlass.const_expr(not block.wide):
            sync.init_mbarrier(block.empty[thread], 8)
        sync.init_mbarrier(block.scored[thread], 4)
        memory.store(block.sQueryExponent[0], MIN_EXPONENT)
        memory.store(block.sOutputExponent[0], MIN_EXPONENT)
    memory.store_if(thread < block.heads, block.sPeaks[thread], ptx.order_key(Float32(NO_PEAK)))
    sync.sync_block()


@cute.jit
def attend(
    block: cutlass.Constexpr,
    work: Work,
    warp: Int32,
    mLatent: cute.Tensor,
    mRope: cute.Tensor,
    softmax_scale: Float32,
    reread: Boolean,
    source: Source,
    write: cutlass.Constexpr,
) -> None:
    """Each value warp calls `write` with its number and its outputs. Tokens that are `reread` stay in L2."""
    _initialize(block)
    policy = ptx.where(reread, Int64(memory.EVICT_NORMAL), Int64(memory.EVICT_FIRST))
    if warp < 4:
        _set_registers(block, block.score_registers)
        sync.await_earlier_kernels()
        (wide.score if cutlass.const_expr(block.wide) else score)(block, work, softmax_scale)
    elif cutlass.const_expr(block.wide):
        _set_registers(block, block.value_registers)
        sync.await_earlier_kernels()
        write(warp - 4, wide.feed_and_accumulate(block, work, warp - 4, mLatent, mRope, source, policy))
    elif warp < 12:
        _set_registers(block, block.value_registers)
        sync.await_earlier_kernels()
        stage_queries(block, work, mLatent, mRope, warp - 4)
        write(warp - 4, accumulate(block, work, warp - 4))
    else:
        _set_registers(block, block.gather_registers)
        sync.await_earlier_kernels()
        gather(block, work, source, policy)
