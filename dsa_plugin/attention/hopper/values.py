"""The two value warpgroups: O += V P, with a warp's 64 dimensions as rows and heads as columns."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_plugin.attention.hopper.block import BUFFERS, Block, Work, any_picked
from dsa_plugin.attention.hopper.scores import own_heads
from dsa_plugin.cute import memory, sync

Outputs = list[list[Float32]]


def _decayed(block: Block, buffer: Int32, outputs: Outputs) -> Outputs:
    decays = [memory.load_vector(Float32, block.sDecays[buffer] + 4 * head, 2) for head in own_heads(block)]
    return [[item * decays[i // 4][i % 2] for i, item in enumerate(part)] for part in outputs]


def _add_tile(block: Block, stage: Int32, buffer: Int32, warp: Int32, outputs: Outputs) -> Outputs:
    ratios = block.tokens.value_ratios(block.sRatios[buffer], warp)
    return block.products.add_values(block.tokens.values(block.sTokens[stage], warp), ratios, block.sP[buffer], outputs)


@cute.jit
def accumulate(block: cutlass.Constexpr, work: Work, warp: Int32) -> Outputs:
    outputs = [[Float32(0)] * (block.heads // 2) for _ in range(4)]
    for tile in cutlass.range(work.tiles, unroll=1):
        (stage, phase), buffer = sync.ring_place(tile, block.stages), tile & (BUFFERS - 1)
        sync.await_phase(block.full[stage], phase)
        occupied = any_picked(block, stage)
        sync.await_phase(block.scored[stage], phase)
        if occupied:
            if memory.load(Int32, block.sRescaled[buffer]) != 0:
                outputs = _decayed(block, buffer, outputs)
            outputs = _add_tile(block, stage, buffer, warp, outputs)
        sync.arrive_for_warp(block.empty[stage])
    return outputs
