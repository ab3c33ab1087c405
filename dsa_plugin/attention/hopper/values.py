"""The two value warpgroups: O += V P, with a warp's 64 dimensions as rows and heads as columns."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_plugin.attention.hopper import PARTIAL_FLOATS
from dsa_plugin.attention.hopper.block import Block, Work, any_picked, multiply_pieces, ring_place
from dsa_plugin.attention.hopper.scores import current_peaks, final_totals, own_heads
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.memory import address
from dsa_plugin.formats.kv_cache import LATENT_DIM

Outputs = list[list[Float32]]


def _decayed(block: Block, outputs: Outputs) -> Outputs:
    decays = [memory.load_vector(Float32, block.sDecays[head], 2) for head in own_heads(block)]
    return [[item * decays[i // 4][i % 2] for i, item in enumerate(part)] for part in outputs]


def _add_tile(block: Block, stage: Int32, warp: Int32, outputs: Outputs) -> Outputs:
    chains = block.tokens.values(block.sTokens[stage], warp, block.sRatios[0])
    return multiply_pieces(block, chains, block.sP[0], [ptx.pin(part) for part in outputs])


@cute.jit
def accumulate(block: cutlass.Constexpr, work: Work, warp: Int32) -> Outputs:
    outputs = [[Float32(0)] * (block.heads // 2) for _ in range(4)]
    for tile in cutlass.range(work.tiles, unroll=1):
        stage, phase = ring_place(block, tile)
        sync.await_phase(block.full[stage], phase)
        occupied = any_picked(block, stage)
        sync.await_phase(block.scored[0], tile)
        if occupied:
            if memory.load(Int32, block.sRescaled[0]) != 0:
                outputs = _decayed(block, outputs)
            outputs = _add_tile(block, stage, warp, outputs)
        sync.arrive_for_warp(block.empty[stage])
    return outputs


def write_outputs(block: Block, work: Work, warp: Int32, outputs: Outputs, mOut: cute.Tensor) -> None:
    """The result if `mOut` is bf16; otherwise this split's record, for the merge."""
    totals, final = final_totals(block), mOut.element_type is cutlass.BFloat16
    record = 0 if final else cute.arch.block_idx()[1] * PARTIAL_FLOATS
    dimension = 64 * warp + block.tokens.output_dimension()
    heads = [work.first_head + head + c for head in own_heads(block) for c in (0, 1)]
    for column, (head, total, peak) in enumerate(zip(heads, totals, current_peaks(block), strict=True)):
        real, item = head < mOut.shape[1], 4 * (column // 2) + column % 2
        target = address(mOut, work.row, head, record + dimension)
        inverse = ptx.where(total == 0, Float32(0), ptx.reciprocal(total))
        for i, part in enumerate(outputs):
            low, high = block.tokens.adjacent_outputs(part[item], part[item + 2])
            if final:
                memory.store_if(real, target + 32 * i, ptx.pack("bf16", low * inverse, high * inverse))
            else:
                memory.store_if(real, target + 64 * i, low, high)
        if not final:
            memory.store_if(real & (dimension == 0), target + 4 * LATENT_DIM, peak, total)
