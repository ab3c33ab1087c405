"""The scoring warpgroup: S = K Q for a tile, with tokens as rows and heads as columns, then the online softmax.

A weight is `P = 2^(score - peak) * unit`, which carries the token's unit over to V. A head's peak lags: it moves only
when some weight would leave f16's range, so most tiles need no maximum across rows and no rescaling.
"""

import math
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.attention.hopper.block import BUFFERS, MATH_THREADS, NO_PEAK, Barrier, Block, Work, any_picked
from dsa_plugin.attention.hopper.products import WarpgroupProducts
from dsa_plugin.attention.hopper.queries import query_unit
from dsa_plugin.attention.hopper.tokens import Fp8Tokens, KeyScaling
from dsa_plugin.cute import memory, ptx, sync, wgmma
from dsa_plugin.cute.sync import WARPGROUP

# When a peak moves, the largest weight becomes 2^7. It moves again before one passes 2^15.
LOG2_FRESH_WEIGHT = 7.0
LOG2_MAX_WEIGHT = 15.0
_ROW_LANES = (4, 8, 16)


def _head(column: Int32 | int) -> Int32:
    return 8 * (column >> 1) + 2 * (sync.lane_index() & 3) + (column & 1)


def own_heads(block: Block) -> list[Int32]:
    """The first of each pair of heads in this thread's accumulators."""
    return [_head(column) for column in range(0, block.heads // 4, 2)]


def _log_weights(
    block: Block, stage: Int32, warp: Int32, queries: Any, factor: Float32
) -> tuple[list[Float32], list[KeyScaling]]:
    pieces, scalings = block.tokens.keys(block.sTokens[stage], warp)
    picked = memory.load(Int32, block.sPicked[stage] + 4 * warp) >> (sync.lane_index() >> 2)
    dots = block.products.dots(pieces, scalings, queries)
    factors = [factor * scaling.unit for scaling in scalings]
    biases = [ptx.where(picked & (1 << 8 * r), scaling.log2_unit, -math.inf) for r, scaling in enumerate(scalings)]
    return [ptx.fma(dot, factors[wgmma.row_of(i)], biases[wgmma.row_of(i)]) for i, dot in enumerate(dots)], scalings


def _within_limits(block: Block, first_position: Int32, warp: Int32, logs: list[Float32]) -> list[Float32]:
    limits = [limit for head in own_heads(block) for limit in memory.load_vector(Int32, block.sLimits[head], 2)]
    position = first_position + 16 * warp + (sync.lane_index() >> 2)
    return [
        ptx.where(position + 8 * wgmma.row_of(i) < limits[wgmma.column_of(i)], log, -math.inf)
        for i, log in enumerate(logs)
    ]


def _overflows(logs: list[Float32], peaks: list[Float32]) -> Boolean:
    highest = ptx.tree(ptx.fmax, [log - peaks[wgmma.column_of(i)] for i, log in enumerate(logs)])
    return sync.any_in_group(Barrier.SOFTMAX, WARPGROUP, highest > LOG2_MAX_WEIGHT)


def _move_peaks(
    block: Block, buffer: Int32, logs: list[Float32], peaks: list[Float32], totals: list[Float32]
) -> tuple[list[Float32], list[Float32]]:
    highest = [ptx.fmax(logs[i], logs[i + 2]) for i in range(len(logs)) if wgmma.row_of(i) == 0]
    for column, log in sync.scatter_reduce(ptx.fmax, highest, _ROW_LANES):
        memory.reduce_shared("max.s32", block.sPeaks[_head(column)], ptx.order_key(log - LOG2_FRESH_WEIGHT))
    sync.sync_group(Barrier.SOFTMAX, WARPGROUP)
    moved = _current_peaks(block)
    decays = [ptx.exp2(old - new) for old, new in zip(peaks, moved, strict=True)]
    for octet, head in enumerate(own_heads(block)):  # all warps store the same
        memory.store(block.sDecays[buffer] + 4 * head, *decays[2 * octet :][:2])
    return moved, [total * decay for total, decay in zip(totals, decays, strict=True)]


def _current_peaks(block: Block) -> list[Float32]:
    keys = [key for head in own_heads(block) for key in memory.load_vector(Int32, block.sPeaks[head], 2)]
    return [ptx.from_order_key(key) for key in keys]


def _publish_weights(
    block: Block,
    stage: Int32,
    buffer: Int32,
    warp: Int32,
    logs: list[Float32],
    scalings: list[KeyScaling],
    peaks: list[Float32],
    totals: list[Float32],
) -> list[Float32]:
    lane, totals = sync.lane_index(), list(totals)
    weights = [ptx.exp2(log - peaks[wgmma.column_of(i)]) for i, log in enumerate(logs)]
    pairs = [ptx.pack(block.tokens.kind, *weights[i : i + 2]) for i in range(0, len(weights), 2)]
    if not block.tokens.scaled:  # with the same rounding in the total, that of a dominant weight cancels
        weights = [weight for pair in pairs for weight in ptx.unpack(block.tokens.kind, pair)]
    for i, weight in enumerate(weights):
        totals[wgmma.column_of(i)] = ptx.fma(weight, scalings[wgmma.row_of(i)].inverse_unit, totals[wgmma.column_of(i)])
    target = block.sP[buffer] + wgmma.swizzled(lane & 7, 2 * warp + ((lane >> 3) & 1))
    for octet in range(block.heads // 8):
        memory.store_matrices(target + 8 * octet * wgmma.ROW_BYTES, pairs[2 * octet :][:2], transposed=True)
    if isinstance(block.tokens, Fp8Tokens):
        block.tokens.publish_ratios(block.sTokens[stage], warp, scalings, block.sRatios[buffer])
    if isinstance(block.products, WarpgroupProducts):
        memory.publish_to_async_proxy()
    return totals


def _publish_totals(block: Block, warp: Int32, totals: list[Float32]) -> None:
    for column, total in sync.scatter_reduce(add, totals, _ROW_LANES):
        memory.store(block.sTotals[warp * block.heads + _head(column)], total)
    sync.signal_group(Barrier.TOTALS, MATH_THREADS)


def await_totals() -> None:
    """For the value warps, before they read any of the following."""
    sync.sync_group(Barrier.TOTALS, MATH_THREADS)


def final_totals(block: Block) -> list[Float32]:
    """The softmax denominators of this thread's heads."""
    totals = []
    for head in own_heads(block):
        by_warp = [memory.load_vector(Float32, block.sTotals[warp * block.heads + head], 2) for warp in range(4)]
        totals += [ptx.tree(add, parts) for parts in zip(*by_warp, strict=True)]
    return totals


def final_total(block: Block, head: Int32) -> Float32:
    return ptx.tree(add, [memory.load(Float32, block.sTotals[part * block.heads + head]) for part in range(4)])


def final_peak(block: Block, head: Int32) -> Float32:
    return ptx.from_order_key(memory.load(Int32, block.sPeaks[head]))


def _await_buffer(block: Block, tile: Int32) -> None:
    """A buffer of weights is free when the value warps are done with the last tile that used it."""
    stage, phase = sync.ring_place(tile - BUFFERS, block.stages)
    sync.await_phase(block.empty[stage], phase)


@cute.jit
def score(block: cutlass.Constexpr, work: Work, softmax_scale: Float32) -> None:
    warp = sync.warp_index()
    peaks, totals = [Float32(NO_PEAK)] * (block.heads // 4), [Float32(0)] * (block.heads // 4)
    sync.sync_group(Barrier.QUERIES, MATH_THREADS)
    queries = block.products.hold(block.sQ[0])
    if const_expr(block.queries_in_ring):
        sync.signal_group(Barrier.QUERIES_HELD, 2 * WARPGROUP)
    factor = softmax_scale * (math.log2(math.e) / block.products.key_gain) * query_unit(block)
    for tile in cutlass.range(work.tiles, unroll=1):
        (stage, phase), buffer = sync.ring_place(tile, block.stages), tile & (BUFFERS - 1)
        sync.await_phase(block.full[stage], phase)
        if any_picked(block, stage):
            logs, scalings = _log_weights(block, stage, warp, queries, factor)
            if const_expr(work.common_tokens is not None):
                first_position = (work.first_tile + tile) * TILE
                if first_position + TILE > work.common_tokens:
                    logs = _within_limits(block, first_position, warp, logs)
            _await_buffer(block, tile)
            rescaled = tile == 0
            if tile > 0:
                rescaled = _overflows(logs, peaks)
            if rescaled:
                peaks, totals = _move_peaks(block, buffer, logs, peaks, totals)
            memory.store_if(sync.thread_index() == 0, block.sRescaled[buffer], Int32(rescaled & (tile > 0)))
            totals = _publish_weights(block, stage, buffer, warp, logs, scalings, peaks, totals)
        sync.arrive_for_warp(block.scored[stage])
    _publish_totals(block, warp, totals)
