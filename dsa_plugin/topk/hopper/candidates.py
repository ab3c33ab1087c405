"""Keeps the list of candidates for a block's share of a row, however long that is.

A share that fits is the list. A longer one is streamed, and only scores above a bound are appended. The bound starts
as the guessed floor. Whenever the list is full it shrinks to its best k, and the weakest of those raises the bound.
"""

import math
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.checks import MAX_K
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.sync import WARP
from dsa_plugin.topk.hopper import layout
from dsa_plugin.topk.hopper.layout import FILLED, PICKS, VALUES, WEAKEST
from dsa_plugin.topk.hopper.narrow import own_run, run_scores
from dsa_plugin.topk.hopper.settle import sum_earlier_warps

_VECTORS = 4
assert MAX_K + 4 <= (layout.MAX_RUN - 4 * _VECTORS) * layout.PAIRED_THREADS, "a shrunk list must take any chunk"
_PREFETCH = 1 << 15


class Share(NamedTuple):
    """`length` scores of a row from position `first` on. Unless `labelled`, the candidates are all of them."""

    first: Int32
    length: Int32
    labelled: Boolean


def position_of(share: Share, index: Int32) -> Int32:
    """Of a candidate, within the share."""
    return ptx.where(share.labelled, memory.load(Int32, layout.label(index)), index)


@cute.jit
def start_fill(scores: Int64, count: Int32) -> None:
    """The copy engine takes the whole vectors of an aligned share, and single copies take the rest."""
    thread, whole = sync.thread_index(), ptx.where(Int32(scores) & 15, 0, count & -4)
    if thread == layout.threads() - 1:
        sync.init_mbarrier(FILLED[0], 1)
        memory.publish_to_async_proxy()
        sync.expect_bytes(FILLED[0], 4 * whole)
        sync.await_earlier_kernels()
        if whole > 0:
            memory.bulk_copy(VALUES[0], scores, 4 * whole, FILLED[0], memory.EVICT_FIRST)
    sync.await_earlier_kernels()
    for i in cutlass.range(whole + thread, count, layout.threads(), unroll=1):
        memory.async_copy_word(VALUES[i], scores + Int64(4 * i))


def await_fill() -> None:
    memory.await_async_copies()
    sync.sync_block()
    sync.await_phase(FILLED[0], Int32(0))


def pad(count: Int32) -> None:
    """Complete the last vector with scores that rank last."""
    place = count + sync.thread_index()
    memory.store_if(place < ((count + 3) & -4), VALUES[place], math.nan)


@cute.jit
def start_stream(scores: Int64, share: Int32) -> None:
    """Keeps memory busy while the row is sampled."""
    if sync.thread_index() == 0:
        memory.prefetch_to_l2((scores + 15) & -16, 4 * (cutlass.min(share - 4, _PREFETCH) & -4))


def shrink(k: Int32) -> Float32:
    """Keep only the k PICKS, and return the weakest score among them."""
    thread, rounds = sync.thread_index(), [i * layout.threads() for i in range(-(-MAX_K // layout.PAIRED_THREADS))]
    indices = [memory.load_u16(PICKS[cutlass.min(thread + first, k - 1)]) for first in rounds]
    kept = [(memory.load(Float32, VALUES[index]), memory.load(Int32, layout.label(index))) for index in indices]
    weakest = sync.warp_reduce("min.s32", ptx.tree(cutlass.min, [ptx.order_key(score) for score, _ in kept]))
    memory.store(WEAKEST[thread >> 5], weakest)
    sync.sync_block()
    for first, (score, position) in zip(rounds, kept, strict=True):
        memory.store_if(thread + first < k, VALUES[thread + first], score)
        memory.store_if(thread + first < k, layout.label(thread + first), position)
    by_warp = memory.load(Int32, WEAKEST[cutlass.min(sync.lane_index(), layout.warps() - 1)])
    return ptx.from_order_key(sync.warp_reduce("min.s32", by_warp))


def _positions(cursor: Int32) -> list[Int32]:
    """Of this thread's vectors in a chunk. A warp reads adjacent scores, 128 at a time."""
    first = cursor + (sync.thread_index() >> 5) * (4 * _VECTORS * WARP) + 4 * sync.lane_index()
    return [first + 4 * WARP * v for v in range(_VECTORS)]


def _load_chunk(scores: Int64, cursor: Int32, end: Int32) -> list[Float32]:
    vectors = [scores + Int64(4 * cutlass.min(position, end - 4)) for position in _positions(cursor)]
    return [score for vector in vectors for score in memory.load_vector(Float32, vector)]


def _passing(chunk: list[Float32], cursor: Int32, end: Int32, bound: Float32) -> list[Int32]:
    """A mask for each vector. An equal score loses to the earlier one; if either is NaN, the selection will tell."""
    passes = "{.reg .pred p; setp.gtu.f32 p, $1, $2; mov.b32 $0, $3; @p or.b32 $0, $0, $4;}"
    masks = []
    for v, position in enumerate(_positions(cursor)):
        mask = Int32(0)
        for i in range(4):
            mask = ptx.compute(passes, Int32, chunk[4 * v + i], bound, mask, 1 << i)
        masks.append(ptx.where(position < end, mask, 0))
    return masks


def _places(masks: list[Int32], bank: Int32) -> tuple[list[Int32], Int32]:
    """Where each vector's first passing score goes among the chunk's, and how many those are."""
    counts = ptx.tree(lambda a, b: a + b, [ptx.popcount(mask) << (8 * v) for v, mask in enumerate(masks)])
    through = sync.warp_prefix_sum(counts)  # a byte for each vector: a warp has at most 128
    totals = cute.arch.shuffle_sync(through, WARP - 1)

    def sum_bytes(word: Int32, selector: int, start: Int32) -> Int32:
        return ptx.compute("dp4a.u32.u32 $0, $1, $2, $3;", Int32, word, selector, start)

    before, total = sum_earlier_warps(sum_bytes(totals, 0x01010101, Int32(0)), bank)
    starts = [sum_bytes(totals, 0x01010101 % (1 << 8 * v), before) for v in range(_VECTORS)]
    return [sum_bytes(through - counts, 1 << 8 * v, start) for v, start in enumerate(starts)], total


def _append(chunk: list[Float32], masks: list[Int32], places: list[Int32], count: Int32, cursor: Int32) -> None:
    append = (
        "{.reg .pred p; setp.ne.b32 p, $1, 0; @p st.shared.b32 [$0], $2; "
        ".reg .b32 at; add.s32 at, $0, $4; @p st.shared.b32 [at], $3; @p add.s32 $0, $0, 4;}"
    )
    for v, (mask, place, position) in enumerate(zip(masks, places, _positions(cursor), strict=True)):
        target = VALUES[count + place]
        for i in range(4):
            operands = mask & (1 << i), chunk[4 * v + i], position + i, 4 * layout.capacity(), target
            (target,) = ptx.asm(append, [Int32], *operands, tied=1)


@cute.jit
def _append_loose(scores: Int64, cursor: Int32, end: Int32, count: Int32, bound: Float32) -> tuple[Int32, Int32]:
    """The few scores outside whole vectors each take a place; one that does not pass takes it as -inf."""
    thread = sync.thread_index()
    if cursor + thread < end:
        score = memory.load(Float32, scores + Int64(4 * (cursor + thread)))
        memory.store(VALUES[count + thread], ptx.where(score <= bound, Float32(-math.inf), score))
        memory.store(layout.label(count + thread), cursor + thread)
    return end, count + end - cursor


@cute.jit
def extend(scores: Int64, cursor: Int32, share: Int32, count: Int32, bound: Float32) -> tuple[Int32, Int32]:
    """Append scores until the share ends or a chunk does not fit. Returns the new cursor and count."""
    if cursor == 0:
        cursor, count = _append_loose(scores, cursor, (0 - (Int32(scores) >> 2)) & 3, count, bound)
    end, bank, step = share - ((share - cursor) & 3), Int32(0), 4 * _VECTORS * layout.threads()
    chunk = _load_chunk(scores, cursor, end)
    going = cursor < end
    while going:
        upcoming = _load_chunk(scores, cursor + step, end)
        masks = _passing(chunk, cursor, end, bound)
        places, total = _places(masks, bank)
        going = count + total <= layout.capacity() - 4  # leaves room for the scores after the last whole vector
        if going:
            _append(chunk, masks, places, count, cursor)
            cursor, count = cutlass.min(cursor + step, end), count + total
            going = cursor < end
        chunk, bank = upcoming, bank ^ 1
    if cursor == end:
        cursor, count = _append_loose(scores, cursor, share, count, bound)
    return cursor, count


def _below(scores: list[Float32], floor: Float32) -> Int32:
    return ptx.tree(lambda a, b: a | b, [ptx.where(score < floor, 1 << i, 0) for i, score in enumerate(scores)])


@cute.jit
def keep_positions(share: Share, first: Int32, count: Int32, floor: Float32) -> Int32:
    """From index `first` on, drop the candidates below `floor`, and put each other's position in place of its score.

    Returns the new count.
    """
    sync.sync_block()
    run, dropped = own_run(count), Int32(0)
    for vector in cutlass.range(run.vectors, unroll=1):
        dropped |= _below(run_scores(run, vector), floor) << (4 * vector)
    kept = ptx.low_bits(run.count) & ~ptx.low_bits(cutlass.max(first - run.first, 0)) & ~dropped
    through = sync.warp_prefix_sum(ptx.popcount(kept))
    before, total = sum_earlier_warps(through)
    index = first + before + through
    while kept != 0:
        bit = ptx.top_bit(kept)
        kept, index = kept ^ (1 << bit), index - 1
        memory.store(VALUES[index], position_of(share, run.first + bit))
    sync.sync_block()
    return first + total
