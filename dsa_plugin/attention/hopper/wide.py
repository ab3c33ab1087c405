"""The math of a wide block: 64 heads on 16-bit tokens, with heads as the rows of both MMAs.

The tensor cores read tokens straight from shared memory, as B. The scorer keeps the queries' latent part in registers,
which leaves room for a third stage, and writes a tile's weights over its RoPE part, which no value needs.
The value warps refill each stage when they are done with it.
"""

import math
from operator import add

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.attention.hopper.block import (
    MATH_THREADS,
    NO_PEAK,
    PANEL_BYTES,
    VALUE_THREADS,
    Barrier,
    Block,
    Work,
    any_picked,
    picked_words,
)
from dsa_plugin.attention.hopper.gather import Source, fill_stage, own_position
from dsa_plugin.attention.hopper.queries import stage_queries
from dsa_plugin.attention.hopper.scores import LOG2_FRESH_WEIGHT, LOG2_MAX_WEIGHT
from dsa_plugin.attention.hopper.tokens import Fragment
from dsa_plugin.attention.hopper.values import Outputs
from dsa_plugin.cute import memory, ptx, sync, wgmma
from dsa_plugin.formats.kv_cache import LATENT_DIM

_ROPE_PANEL = LATENT_DIM // 64
_OWN_DIMENSIONS = LATENT_DIM // 2


def own_rows(warp: Int32) -> list[Int32]:
    """This thread's two heads. `warp` may be of any warpgroup."""
    return [16 * (warp & 3) + (sync.lane_index() >> 2) + r for r in (0, 8)]


def _of_row(items: list[Float32], row: int) -> list[Float32]:
    return [item for i, item in enumerate(items) if wgmma.row_of(i) == row]


def _hold_queries(block: Block, warp: Int32) -> list[Fragment]:
    """All of the latent part but its last step, for which the registers are two too few."""
    lane = sync.lane_index()
    offsets = [wgmma.swizzled(16 * warp + (lane & 15), 2 * step + (lane >> 4)) for step in range(wgmma.STEPS_PER_ROW)]
    *held, last = [memory.load_matrices(block.sQ[panel] + offset) for panel in range(_ROPE_PANEL) for offset in offsets]
    memory.store_matrices(block.sLastStep[0] + wgmma.in_lone_step(16 * warp + (lane & 15), lane >> 4), last)
    sync.sync_group(Barrier.SOFTMAX, sync.WARPGROUP)
    return held


def _start_dots(block: Block, stage: Int32, latent: list[Fragment]) -> list[Float32]:
    keys, rope, sums = wgmma.descriptor(block.sTokens[stage]), wgmma.descriptor(block.sQ[_ROPE_PANEL]), None
    queries = [
        *latent,
        wgmma.lone_step(block.sLastStep[0]),
        *(wgmma.moved(rope, step * wgmma.STEP_BYTES) for step in range(wgmma.STEPS_PER_ROW)),
    ]
    wgmma.begin([])
    for step, a in enumerate(queries):
        sums = wgmma.multiply(block.tokens.kind, a, wgmma.moved(keys, wgmma.step_offset(TILE, step)), TILE, sums)
    wgmma.commit()
    return sums or []


def _hide(
    block: Block, work: Work, tile: Int32, picked: list[Int32], warp: Int32, logs: list[Float32]
) -> list[Float32]:
    """The tokens that are not there, or lie past a head's limit."""
    visible = [picked, picked]
    if work.common_tokens is not None:
        counts = [memory.load(Int32, block.sLimits[head]) - (work.first_tile + tile) * TILE for head in own_rows(warp)]
        visible = [[half & ptx.low_bits(cutlass.max(n - 32 * i, 0)) for i, half in enumerate(picked)] for n in counts]
    own = [[half >> 2 * (sync.lane_index() & 3) for half in row] for row in visible]
    bits = [own[wgmma.row_of(i)][i // 16] & (1 << 8 * (i // 4 % 4) + i % 2) for i in range(len(logs))]
    return [ptx.where(bit, log, -math.inf) for bit, log in zip(bits, logs, strict=True)]


def _moved_peak(logs: list[Float32], peak: Float32) -> Float32:
    """A whole number, so that a decay is a power of two, which bf16 holds."""
    highest = sync.butterfly(ptx.fmax, ptx.chain(ptx.fmax, logs), (1, 2))
    return ptx.where(highest - peak > LOG2_MAX_WEIGHT, ptx.floor(highest) - LOG2_FRESH_WEIGHT, peak)


def _publish_weights(
    block: Block, stage: Int32, warp: Int32, logs: list[Float32], peaks: list[Float32], totals: list[Float32]
) -> tuple[list[Float32], list[Float32]]:
    moved = [_moved_peak(_of_row(logs, row), peak) for row, peak in enumerate(peaks)]
    decays = [ptx.exp2(old - new) for old, new in zip(peaks, moved, strict=True)]
    weights = [ptx.exp2(log - moved[wgmma.row_of(i)]) for i, log in enumerate(logs)]
    pairs = [ptx.pack(block.tokens.kind, *weights[i : i + 2]) for i in range(0, len(weights), 2)]
    memory.store(block.sDecays[stage] + 4 * (sync.thread_index() >> 2), ptx.pack("bf16", *decays))
    sync.sync_group(Barrier.SOFTMAX, sync.WARPGROUP)  # every warp has read the RoPE part
    lane = sync.lane_index()
    target = block.sTokens[stage] + _ROPE_PANEL * PANEL_BYTES + wgmma.swizzled(16 * warp + (lane & 15), lane >> 4)
    for step in range(wgmma.STEPS_PER_ROW):
        memory.store_matrices(target ^ (step * wgmma.STEP_BYTES), pairs[4 * step :][:4])
    # With the same rounding in the total, that of a dominant weight cancels.
    rounded = [weight for pair in pairs for weight in ptx.unpack(block.tokens.kind, pair)]
    return moved, [ptx.fma(totals[row], decays[row], ptx.tree(add, _of_row(rounded, row))) for row in (0, 1)]


def _publish_statistics(block: Block, warp: Int32, peaks: list[Float32], totals: list[Float32]) -> None:
    for head, peak, total in zip(own_rows(warp), peaks, totals, strict=True):
        memory.store(block.sPeaks[head], ptx.order_key(peak))
        memory.store(block.sTotals[(sync.lane_index() & 3) * block.heads + head], total)
    sync.signal_group(Barrier.TOTALS, MATH_THREADS)


@cute.jit
def _hand_over(block: cutlass.Constexpr, tile: Int32) -> None:
    if tile >= 0:
        sync.arrive_for_warp(block.scored[sync.ring_place(tile, block.stages)[0]])


@cute.jit
def score(block: cutlass.Constexpr, work: Work, softmax_scale: Float32) -> None:
    """A tile is handed over once the next one's MMAs are issued, so that its own run during the next softmax."""
    warp, factor = sync.warp_index(), softmax_scale * math.log2(math.e)
    peaks, totals = [Float32(NO_PEAK)] * 2, [Float32(0)] * 2
    sync.sync_group(Barrier.QUERIES, MATH_THREADS)
    latent = _hold_queries(block, warp)
    sync.signal_group(Barrier.QUERIES_HELD, MATH_THREADS)
    for tile in cutlass.range(work.tiles, unroll=1):
        stage, phase = sync.ring_place(tile, block.stages)
        sync.await_phase(block.full[stage], phase)
        memory.publish_to_async_proxy()  # this tile's copies, and the last one's weights
        if any_picked(block, stage):
            dots = _start_dots(block, stage, latent)
            _hand_over(block, tile - 1)
            logs = [dot * factor for dot in wgmma.finish(dots)]
            picked = picked_words(block, stage)
            partial = (picked[0] & picked[1]) != -1
            if const_expr(work.common_tokens is not None):
                partial |= (work.first_tile + tile + 1) * TILE > work.common_tokens
            if partial:
                logs = _hide(block, work, tile, picked, warp, logs)
            peaks, totals = _publish_weights(block, stage, warp, logs, peaks, totals)
        else:
            _hand_over(block, tile - 1)
    memory.publish_to_async_proxy()
    _hand_over(block, work.tiles - 1)
    _publish_statistics(block, warp, peaks, totals)


def _add_tile(block: Block, stage: Int32, warp: Int32, sums: list[Float32]) -> list[Float32]:
    weights = wgmma.descriptor(block.sTokens[stage] + _ROPE_PANEL * PANEL_BYTES)
    values = wgmma.descriptor(block.sTokens[stage] + (warp >> 2) * (_ROPE_PANEL // 2 * PANEL_BYTES), PANEL_BYTES)
    (sums,) = wgmma.begin([sums])
    for step in range(wgmma.STEPS_PER_ROW):
        a, b = wgmma.moved(weights, step * wgmma.STEP_BYTES), wgmma.moved(values, 16 * step * wgmma.ROW_BYTES)
        sums = wgmma.multiply(block.tokens.kind, a, b, _OWN_DIMENSIONS, sums, transposed=True)
    wgmma.commit()
    return wgmma.finish(sums)


@cute.jit
def feed_and_accumulate(
    block: cutlass.Constexpr,
    work: Work,
    warp: Int32,
    mLatent: cute.Tensor,
    mRope: cute.Tensor,
    source: Source,
    policy: Int64,
) -> Outputs:
    """A warpgroup has half of the dimensions."""
    entries = [source.entry(own_position(work, tile, warp)) for tile in range(block.stages)]
    stage_queries(block, work, mLatent, mRope, warp)
    for first in cutlass.range_constexpr(block.stages):
        if const_expr(first == block.stages - 1):
            sync.sync_group(Barrier.QUERIES_HELD, MATH_THREADS)
        fill_stage(block, work, Int32(first), warp, source, entries[first], policy)
    sums = [Float32(0)] * (_OWN_DIMENSIONS // 2)
    for tile in cutlass.range(work.tiles, unroll=1):
        stage, phase = sync.ring_place(tile, block.stages)
        entry = source.entry(own_position(work, tile + block.stages, warp))
        sync.await_phase(block.scored[stage], phase)
        if any_picked(block, stage):
            decays = ptx.unpack_bf16(memory.load(Int32, block.sDecays[stage] + 4 * ((sync.thread_index() >> 2) & 31)))
            if sync.ballot((decays[0] != 1) | (decays[1] != 1)) != 0:
                sums = [item * decays[wgmma.row_of(i)] for i, item in enumerate(sums)]
            sums = _add_tile(block, stage, warp, sums)
        sync.sync_group(Barrier.VALUES, VALUE_THREADS)
        fill_stage(block, work, tile + block.stages, warp, source, entry, policy)
    return [sums]
