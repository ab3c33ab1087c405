"""Guesses from 256 samples of a row where its cutoff lies. A bad guess costs time, never correctness."""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.sync import WARP
from dsa_plugin.topk.hopper import SAMPLE_JITTER, layout
from dsa_plugin.topk.hopper.layout import BINNING, BINS, FLOOR

_SAMPLES_PER_LANE = 8


def _sample(row: Int64, length: Int32) -> list[Float32]:
    """One from each 256th of the row, at an irregular place in it so that periodic scores do not alias.

    Each lane has one from each eighth of the row, and the lanes start in different eighths.
    """
    lane = sync.lane_index()
    parts = [WARP * ((lane + i) & (_SAMPLES_PER_LANE - 1)) + lane for i in range(_SAMPLES_PER_LANE)]
    fractions = [(part << 24) | (part * SAMPLE_JITTER & 0xFFFFFF) for part in parts]
    addresses = [row + Int64(4 * ptx.compute("mul.hi.u32 $0, $1, $2;", Int32, f, length)) for f in fractions]
    sync.await_earlier_kernels()
    return [memory.load(Float32, at) for at in addresses]


def _tight_bound(best: Int32, length: Int32, k: Int32) -> Int32:
    """Of the lanes' best keys, the highest that is below the cutoff with a margin of four standard deviations."""
    chance = 1.0 - ptx.exp2(Float32(k) * ptx.reciprocal(Float32(length)) * (-_SAMPLES_PER_LANE * math.log2(math.e)))
    deviation = ptx.square_root(WARP * chance * (1.0 - chance))
    rank = ptx.tree(lambda a, b: a + b, [Int32(cute.arch.shuffle_sync(best, lane) >= best) for lane in range(WARP)])
    return sync.warp_reduce("max.s32", ptx.where(Float32(rank) > WARP * chance + 4.0 * deviation + 1.0, best, -(2**31)))


def _bounds(samples: list[Float32], length: Int32, k: Int32) -> tuple[Int32, Int32]:
    """A key that is all but surely below the cutoff, and this lane's best key."""
    # The best of length / k samples is below the cutoff in a third of the lanes.
    low = best = samples[0]
    for count, sample in enumerate(samples[1:], start=2):
        best = ptx.fmax(best, sample)
        low = ptx.where(cutlass.min(length, layout.capacity()) >= count * k, best, low)
    return sync.warp_reduce("min.s32", ptx.order_key(low)), ptx.order_key(best)


def just_below(key: Int32) -> Float32:
    """The next lower float. One step down from +0, whose key is 1, is only -0."""
    return ptx.from_order_key(key - 1 - Int32(key == 1))


@cute.jit
def guess(row: Int64, length: Int32, k: Int32, streamed: Boolean) -> None:
    """One warp sets BINNING, the first histogram's map from scores to bins, and FLOOR, a score just below the range."""
    low_key, best = _bounds(_sample(row, length), length, k)
    if streamed:
        low_key = cutlass.max(low_key, _tight_bound(best, length, k))
    low, high = ptx.from_order_key(low_key), ptx.from_order_key(sync.warp_reduce("max.s32", best))
    # Any positive scale keeps the order. With a narrower range, rounding could put `low` itself into bin 0.
    width = ptx.fmax(high - low, ptx.fmax(ptx.fabs(low) * 2.0**-12, Float32(1e-30)))
    scale = ptx.fmax(0.7 * ptx.reciprocal(width), Float32(1e-37))
    memory.store(BINNING[0], scale, ptx.fma(-low, scale, Float32(2 / BINS)))
    memory.store(FLOOR[0], just_below(low_key))
