"""Keeps the list of candidates for a block's share of a row, however long that is.

The list starts as the first scores of the share. When it is full it shrinks to its best k, and from then on only scores
that beat the weakest of those are appended.
"""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.checks import MAX_K
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.sync import WARP
from dsa_plugin.topk.hopper.layout import CAPACITY, LABELS, PICKS, THREADS, VALUES, WEAKEST
from dsa_plugin.topk.hopper.settle import sum_earlier_warps

_VECTORS = 4
_CHUNK = 4 * _VECTORS * THREADS
# The last one to three scores of a share are appended unseen.
_ROOM = CAPACITY - 4
assert MAX_K + _CHUNK <= _ROOM, "a shrunk list must take any chunk"
_PREFETCH = 1 << 15


@cute.jit
def start_fill(scores: Int64, share: Int32) -> Int32:
    """Start copying the first scores, and return their number. Any that are left begin on a 16-byte boundary."""
    thread, skew = sync.thread_index(), (Int32(scores) >> 2) & 3
    count = ptx.where(share <= CAPACITY, share, CAPACITY - skew)
    whole = ptx.where(skew == 0, count & -4, 0)
    for i in cutlass.range(4 * thread, whole, 4 * THREADS, unroll=1):
        memory.async_copy(VALUES[i], scores + Int64(4 * i), 16)
    for i in cutlass.range(whole + thread, count, THREADS, unroll=1):
        memory.async_copy(VALUES[i], scores + Int64(4 * i), 4)
    return count


def pad(count: Int32) -> None:
    """Complete the last vector with scores that rank last."""
    place = count + sync.thread_index()
    memory.store_if(place < ((count + 3) & -4), VALUES[place], math.nan)


@cute.jit
def prefetch_rest(scores: Int64, cursor: Int32, share: Int32) -> None:
    """Keeps memory busy while the list shrinks."""
    ahead = cutlass.min(share - cursor, _PREFETCH) & -4
    if sync.thread_index() == 0:
        memory.store(WEAKEST[0], 2**31 - 1)
        if ahead > 0:
            memory.prefetch_to_l2(scores + Int64(4 * cursor), 4 * ahead)


def position_of(index: Int32, labelled: Boolean) -> Int32:
    """Of a candidate, within the share."""
    return ptx.where(labelled, memory.load(Int32, LABELS[index]), index)


def shrink(k: Int32, labelled: Boolean) -> Float32:
    """Keep only the k PICKS, and return the weakest score among them."""
    places = [cutlass.min(sync.thread_index() + first, k - 1) for first in range(0, MAX_K, THREADS)]
    indices = [memory.load_u16(PICKS[place]) for place in places]
    kept = [(memory.load(Float32, VALUES[index]), position_of(index, labelled)) for index in indices]
    weakest = sync.warp_reduce("min.s32", ptx.tree(cutlass.min, [ptx.order_key(score) for score, _ in kept]))
    memory.reduce_shared("min.s32", WEAKEST[0], weakest, sync.lane_index() == 0)
    sync.sync_block()
    for first, place, (score, position) in zip(range(0, MAX_K, THREADS), places, kept, strict=True):
        memory.store_if(sync.thread_index() + first < k, VALUES[place], score)
        memory.store_if(sync.thread_index() + first < k, LABELS[place], position)
    return ptx.from_order_key(memory.load(Int32, WEAKEST[0]))


def _positions(cursor: Int32) -> list[Int32]:
    """Of this thread's vectors in a chunk. A warp reads adjacent scores, 128 at a time."""
    first = cursor + (sync.thread_index() >> 5) * (4 * _VECTORS * WARP) + 4 * sync.lane_index()
    return [first + 4 * WARP * v for v in range(_VECTORS)]


def _load_chunk(scores: Int64, cursor: Int32, end: Int32) -> list[Float32]:
    vectors = [scores + Int64(4 * cutlass.min(position, end - 4)) for position in _positions(cursor)]
    return [score for vector in vectors for score in memory.load_vector(Float32, vector)]


def _passing(chunk: list[Float32], cursor: Int32, end: Int32, weakest: Float32) -> list[Int32]:
    """A mask for each vector. An equal score loses to the earlier one; if either is NaN, the selection will tell."""
    passes = "{.reg .pred p; setp.gtu.f32 p, $1, $2; mov.b32 $0, $3; @p or.b32 $0, $0, $4;}"
    masks = []
    for v, position in enumerate(_positions(cursor)):
        mask = Int32(0)
        for i in range(4):
            mask = ptx.compute(passes, Int32, chunk[4 * v + i], weakest, mask, 1 << i)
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
        f"@p st.shared.b32 [$0 + {LABELS.offset - VALUES.offset}], $3; @p add.s32 $0, $0, 4;}}"
    )
    for v, (mask, place, position) in enumerate(zip(masks, places, _positions(cursor), strict=True)):
        target = VALUES[count + place]
        for i in range(4):
            (target,) = ptx.asm(append, [Int32], mask & (1 << i), chunk[4 * v + i], position + i, target, tied=1)


@cute.jit
def extend(scores: Int64, cursor: Int32, share: Int32, count: Int32, weakest: Float32) -> tuple[Int32, Int32]:
    """Append scores until the share ends or a chunk does not fit. Returns the new cursor and count."""
    end, bank = share - ((share - cursor) & 3), Int32(0)
    chunk = _load_chunk(scores, cursor, end)
    going = cursor < end
    while going:
        upcoming = _load_chunk(scores, cursor + _CHUNK, end)
        masks = _passing(chunk, cursor, end, weakest)
        places, total = _places(masks, bank)
        going = count + total <= _ROOM
        if going:
            _append(chunk, masks, places, count, cursor)
            cursor, count = cutlass.min(cursor + _CHUNK, end), count + total
            going = cursor < end
        chunk, bank = upcoming, bank ^ 1
    if cursor == end:
        thread = sync.thread_index()
        if end + thread < share:
            memory.store(VALUES[count + thread], memory.load(Float32, scores + Int64(4 * (end + thread))))
            memory.store(LABELS[count + thread], end + thread)
        cursor, count = share, count + share - end
    return cursor, count
