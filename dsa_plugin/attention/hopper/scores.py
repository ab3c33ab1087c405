"""The scoring warpgroup: S = K Q for a tile, with tokens as rows and heads as columns, then the online softmax.

A weight is `P = 2^(score - peak) * unit`, which carries the token's unit over to V. A head's peak lags: it moves only
when some weight would leave f16's range, so most tiles need no maximum across rows and no rescaling.
"""

import math
from operator import add

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_plugin.attention.hopper.block import (
    MATH_THREADS,
    NO_PEAK,
    Barrier,
    Block,
    Work,
    any_picked,
    multiply_pieces,
    ring_place,
)
from dsa_plugin.attention.hopper.queries import query_unit
from dsa_plugin.attention.hopper.tokens import Fp8Tokens, KeyScaling
from dsa_plugin.cute import memory, ptx, sync, wgmma
from dsa_plugin.cute.sync import WARPGROUP

# When a peak moves, the largest weight becomes 2^7. It moves again before one passes 2^15.
_LOG2_FRESH_WEIGHT = 7.0
_LOG2_MAX_WEIGHT = 15.0
_ROW_LANES = (4, 8, 16)


def _column(item: int) -> int:
    """Which of a thread's heads an accumulator item belongs to."""
    return 2 * (item // 4) + item % 2


def _row(item: int) -> int:
    return item // 2 % 2


def own_heads(block: Block) -> list[Int32]:
    """The first of each pair of heads in this thread's accumulators."""
    return [first + 2 * (sync.lane_index() & 3) for first in range(0, block.heads, 8)]


def _log_weights(block: Block, stage: Int32, warp: Int32, factor: Float32) -> tuple[list[Float32], list[KeyScaling]]:
    pieces, scalings = block.tokens.keys(block.sTokens[stage], warp)
    picked = memory.load(Int32, block.sPicked[stage] + 4 * warp) >> (sync.lane_index() >> 2)
    (dots,) = multiply_pieces(block, [pieces], block.sQ[0], [None])
    factors = [factor * scaling.unit for scaling in scalings]
    biases = [ptx.where(picked & (1 << 8 * r), scaling.log2_unit, -math.inf) for r, scaling in enumerate(scalings)]
    return [ptx.fma(dot, factors[_row(i)], biases[_row(i)]) for i, dot in enumerate(dots)], scalings


def _overflows(logs: list[Float32], peaks: list[Float32]) -> cutlass.Boolean:
    highest = ptx.tree(ptx.fmax, [log - peaks[_column(i)] for i, log in enumerate(logs)])
    return sync.any_in_group(Barrier.SOFTMAX, WARPGROUP, highest > _LOG2_MAX_WEIGHT)


def _move_peaks(
    block: Block, logs: list[Float32], peaks: list[Float32], totals: list[Float32]
) -> tuple[list[Float32], list[Float32]]:
    for octet, head in enumerate(own_heads(block)):
        for c in (0, 1):
            highest = sync.butterfly(ptx.fmax, ptx.fmax(logs[4 * octet + c], logs[4 * octet + 2 + c]), _ROW_LANES)
            key = ptx.order_key(highest - _LOG2_FRESH_WEIGHT)
            memory.reduce_shared("max.s32", block.sPeaks[head + c], key, sync.lane_index() < 4)
    sync.sync_group(Barrier.SOFTMAX, WARPGROUP)
    moved = current_peaks(block)
    decays = [ptx.exp2(old - new) for old, new in zip(peaks, moved, strict=True)]
    for octet, head in enumerate(own_heads(block)):
        memory.store_if(sync.thread_index() < 4, block.sDecays[head], *decays[2 * octet :][:2])
    return moved, [total * decay for total, decay in zip(totals, decays, strict=True)]


def current_peaks(block: Block) -> list[Float32]:
    keys = [key for head in own_heads(block) for key in memory.load_vector(Int32, block.sPeaks[head], 2)]
    return [ptx.from_order_key(key) for key in keys]


def _publish_weights(
    block: Block,
    stage: Int32,
    warp: Int32,
    logs: list[Float32],
    scalings: list[KeyScaling],
    peaks: list[Float32],
    totals: list[Float32],
) -> list[Float32]:
    lane, totals = sync.lane_index(), list(totals)
    weights = [ptx.exp2(log - peaks[_column(i)]) for i, log in enumerate(logs)]
    pairs = [ptx.pack(block.tokens.kind, *weights[i : i + 2]) for i in range(0, len(weights), 2)]
    if block.tokens.kind == "bf16":  # with the same rounding in the total, that of a dominant weight cancels
        weights = [weight for pair in pairs for weight in ptx.unpack_bf16(pair)]
    for i, weight in enumerate(weights):
        totals[_column(i)] = ptx.fma(weight, scalings[_row(i)].inverse_unit, totals[_column(i)])
    target = block.sP[0] + wgmma.swizzled(lane & 7, 2 * warp + ((lane >> 3) & 1))
    for octet in range(block.heads // 8):
        memory.store_matrices_transposed(target + 8 * octet * wgmma.ROW_BYTES, *pairs[2 * octet :][:2])
    if isinstance(block.tokens, Fp8Tokens):
        block.tokens.publish_ratios(block.sTokens[stage], warp, scalings, block.sRatios[0])
    memory.publish_to_async_proxy()
    return totals


def _publish_totals(block: Block, warp: Int32, totals: list[Float32]) -> None:
    sums = [sync.butterfly(add, total, _ROW_LANES) for total in totals]
    for octet, head in enumerate(own_heads(block)):
        memory.store_if(sync.lane_index() < 4, block.sTotals[warp * block.heads + head], *sums[2 * octet :][:2])
    sync.signal_group(Barrier.TOTALS, MATH_THREADS)


def final_totals(block: Block) -> list[Float32]:
    """For the value warps: the softmax denominators of this thread's heads."""
    sync.sync_group(Barrier.TOTALS, MATH_THREADS)
    totals = []
    for head in own_heads(block):
        by_warp = [memory.load_vector(Float32, block.sTotals[warp * block.heads + head], 2) for warp in range(4)]
        totals += [ptx.tree(add, parts) for parts in zip(*by_warp, strict=True)]
    return totals


def _await_values(block: Block, tile: Int32) -> None:
    """The weights have one buffer, which is free when the value warps are done with the tile before."""
    stage, phase = ring_place(block, tile - 1)
    sync.await_phase(block.empty[stage], phase)


@cute.jit
def score(block: cutlass.Constexpr, work: Work, softmax_scale: Float32) -> None:
    warp = sync.warp_index()
    peaks, totals = [Float32(NO_PEAK)] * (block.heads // 4), [Float32(0)] * (block.heads // 4)
    sync.sync_group(Barrier.QUERIES, MATH_THREADS)
    factor = softmax_scale * math.log2(math.e) * query_unit(block)
    for tile in cutlass.range(work.tiles, unroll=1):
        stage, phase = ring_place(block, tile)
        sync.await_phase(block.full[stage], phase)
        if any_picked(block, stage):
            logs, scalings = _log_weights(block, stage, warp, factor)
            _await_values(block, tile)
            rescaled = _overflows(logs, peaks)
            if rescaled:
                peaks, totals = _move_peaks(block, logs, peaks, totals)
            memory.store_if(sync.thread_index() == 0, block.sRescaled[0], Int32(rescaled))
            totals = _publish_weights(block, stage, warp, logs, scalings, peaks, totals)
        else:
            _await_values(block, tile)
        sync.arrive_for_warp(block.scored[0])
    _publish_totals(block, warp, totals)
