"""The two value warpgroups: O += V P, with a warp's 64 dimensions as rows and heads as columns."""

import math
from collections.abc import Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsa_plugin.attention.hopper.block import Block, Work, any_picked
from dsa_plugin.attention.hopper.scores import final_statistics, final_totals, own_heads
from dsa_plugin.attention.hopper.tokens import share_exponent, to_f16_range
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.memory import address
from dsa_plugin.formats.kv_cache import LATENT_DIM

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
        (stage, phase), buffer = sync.ring_place(tile, block.stages), tile & (block.buffers - 1)
        sync.await_phase(block.full[stage], phase)
        occupied = any_picked(block, stage)
        sync.await_phase(block.scored[stage], phase)
        if occupied:
            if memory.load(Int32, block.sRescaled[buffer]) != 0:
                outputs = _decayed(block, buffer, outputs)
            outputs = _add_tile(block, stage, buffer, warp, outputs)
        sync.arrive_for_warp(block.empty[stage])
    return outputs


def _by_head(block: Block, outputs: Outputs) -> Iterator[tuple[Int32, list[Float32]]]:
    """Each of this thread's heads, with two adjacent dimensions from each part of 16."""
    for octet, head in enumerate(own_heads(block)):
        for c in (0, 1):
            pairs = [block.tokens.adjacent_outputs(part[4 * octet + c], part[4 * octet + c + 2]) for part in outputs]
            yield head + c, [value for pair in pairs for value in pair]


def inverse_or_zero(total: Float32) -> Float32:
    return ptx.where(total == 0, Float32(0), ptx.reciprocal(total))


def pack_outputs(mOut: cute.Tensor, low: Float32, high: Float32) -> Int32:
    """A mean of f16 values is within their range, so only rounding could take it to infinity."""
    return ptx.pack("bf16" if mOut.element_type is cutlass.BFloat16 else "satfinite.f16", low, high)


def write_result(block: Block, work: Work, warp: Int32, outputs: Outputs, mOut: cute.Tensor) -> None:
    dimension = 64 * warp + block.tokens.output_dimension()
    for (head, values), total in zip(_by_head(block, outputs), final_totals(block), strict=True):
        inverse = inverse_or_zero(total)
        target = address(mOut, work.row, work.first_head + head, dimension)
        for i in range(0, len(values), 2):
            pair = pack_outputs(mOut, values[i] * inverse, values[i + 1] * inverse)
            memory.store_if(work.first_head + head < mOut.shape[1], target + 16 * i, pair)


def write_partial(block: Block, warp: Int32, outputs: Outputs, mPartials: cute.Tensor, *first_record: Int32) -> None:
    """This split's record for each head, from that index on. There are records for the heads that pad the block too."""
    largest = ptx.tree(ptx.fmax, [ptx.fabs(item) for part in outputs for item in part])
    # The barrier in `final_statistics` completes the maximum.
    share_exponent(block.sOutputExponent[0], ptx.where(largest < math.inf, largest.bitcast(Int32) >> 23, 0))
    records = address(mPartials, *first_record)
    head_bytes, place = Int32(mPartials.stride[1]), 2 * (64 * warp + 4 * block.tokens.output_dimension())
    own_head = cutlass.min(32 * warp + sync.lane_index(), block.heads - 1)
    peak, total = final_statistics(block, own_head)
    factor = to_f16_range(block.sOutputExponent[0])
    for head, values in _by_head(block, outputs):
        pairs = [ptx.pack("f16", values[i] * factor, values[i + 1] * factor) for i in range(0, len(values), 2)]
        memory.store(records + Int64(head * head_bytes + place), *pairs)
    statistics = peak, total, ptx.reciprocal(factor), 0.0
    memory.store_if(warp < 2, records + Int64(own_head * head_bytes) + 2 * LATENT_DIM, *statistics)
