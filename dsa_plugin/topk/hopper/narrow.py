"""Narrows the candidates down by histograms, until those that are still undecided are few or all tied.

The first histogram is linear over a guessed range of scores, and almost always suffices. Later ones are over the exact
range of the undecided keys, so at most four of them end any input. No step has a buffer that could overflow.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.sync import WARP
from dsa_plugin.topk.hopper import layout
from dsa_plugin.topk.hopper import team as teams
from dsa_plugin.topk.hopper.layout import (
    BIN_BITS,
    BINNING,
    BINS,
    COARSE_HISTOGRAM,
    CUTOFF,
    FEW,
    HISTOGRAM,
    KEY_BOUNDS,
    VALUES,
)
from dsa_plugin.topk.hopper.team import Team

_SIGN = -(2**31)


class Run(NamedTuple):
    """A thread's candidates: `count` from index `first` on, which may be none."""

    first: Int32
    count: Int32

    @property
    def vectors(self) -> Int32:
        return (self.count + 3) >> 2


class Verdict(NamedTuple):
    """Masks over a thread's run. The team's best `need` undecided candidates win too; if `tied`, its first `need`."""

    sure: Int32
    undecided: Int32
    need: Int32
    tied: Boolean


def own_run(candidates: Int32) -> Run:
    length = 4 * (ptx.divide(candidates + (4 * layout.threads() - 1), 4 * layout.threads()) | 1)
    first = sync.thread_index() * length
    return Run(first, cutlass.max(cutlass.min(candidates - first, length), 0))


def run_scores(run: Run, vector: Int32) -> list[Float32]:
    return memory.load_vector(Float32, VALUES[run.first + 4 * vector])


def clear_histogram() -> None:
    thread = sync.thread_index()
    memory.store_if(thread < BINS // 4, HISTOGRAM[4 * thread], 0, 0, 0, 0)


def _crossing(count: Int32, need: Int32) -> tuple[Int32, Int32, Int32]:
    """The lane at which the running sum of `count` reaches `need`, what is still needed there, and its count."""
    total = sync.warp_prefix_sum(count)
    lane = ptx.popcount(sync.ballot(total < need))
    return lane, need - cute.arch.shuffle_sync(total - count, lane), cute.arch.shuffle_sync(count, lane)


def _coarse_count(lane: Int32) -> Int32:
    """Lane 0 sums the top 32 bins, and so on down. The lanes start at different vectors to avoid bank conflicts."""
    vectors = [memory.load_vector(Int32, HISTOGRAM[BINS - 32 * (lane + 1) + 4 * ((i + lane) & 7)]) for i in range(8)]
    return ptx.tree(lambda a, b: a + b, [count for counts in vectors for count in counts])


@cute.jit
def _locate(team: Team, need: Int32) -> list[Int32]:
    """The bin of the team's histograms that holds rank `need`, the rank within it, and its size."""
    thread = sync.thread_index()
    sync.sync_block()
    if thread < WARP:
        memory.store(COARSE_HISTOGRAM[thread], _coarse_count(thread))
    if team.size > 1:
        teams.sync_cluster()
    if thread < WARP:
        coarse, rest, _ = _crossing(teams.team_sum(team, COARSE_HISTOGRAM[thread]), need)
        top = BINS - 1 - 32 * coarse
        fine, rest, size = _crossing(teams.team_sum(team, HISTOGRAM[top - thread]), rest)
        memory.store_if(thread == 0, CUTOFF[0], top - fine, rest, size, 0)
        memory.store_if(thread == 0, KEY_BOUNDS[0], 0, 0)
    sync.sync_block()
    return memory.load_vector(Int32, CUTOFF[0])[:3]


def _unit(score: Float32, binning: list[Float32]) -> Float32:
    """Rises with the score from 0 to 1; NaN gives 0."""
    return ptx.compute("fma.rn.sat.f32 $0, $1, $2, $3;", Float32, score, *binning)


def _count_scores(scores: list[Float32], binning: list[Float32]) -> None:
    for score in scores:
        # Adding 2^23, rounding down, leaves the bin in the low bits.
        biased = ptx.compute("fma.rm.f32 $0, $1, $2, 0f4B000000;", Float32, _unit(score, binning), BINS - 1.0)
        memory.reduce_shared("add.u32", HISTOGRAM[biased.bitcast(Int32)] - 4 * 0x4B000000 % 2**32, 1)


def _push_below(mask: Int32, scores: list[Float32], binning: list[Float32], bin_index: Int32) -> Int32:
    """Shift in a bit a score, the first lowest: whether its bin is below `bin_index`, as the sign of a difference."""
    push = "{.reg .b32 d; fma.rn.f32 d, $1, $2, $3; shf.l.wrap.b32 $0, d, $4, 1;}"
    for score in reversed(scores):
        mask = ptx.compute(push, Int32, _unit(score, binning), BINS - 1.0, Float32(0 - bin_index), mask)
    return mask


@cute.jit
def _split_by_score(team: Team, run: Run, k: Int32) -> tuple[Int32, Int32, Int32, Int32, Int32]:
    binning = memory.load_vector(Float32, BINNING[0], 2)
    for vector in cutlass.range(run.vectors, unroll=1):
        _count_scores(run_scores(run, vector), binning)
    cut, need, size = _locate(team, k)
    below, not_above = Int32(0), Int32(0)
    for vector in cutlass.range(run.vectors, unroll=1):
        scores = run_scores(run, run.vectors - 1 - vector)
        below, not_above = _push_below(below, scores, binning, cut), _push_below(not_above, scores, binning, cut + 1)
    real = ptx.low_bits(run.count)
    return real & ~not_above, real & not_above & ~below, need, size, cut


def _keys(run: Run, vector: Int32, undecided: Int32) -> list[tuple[Int32, Boolean]]:
    """Each key of a vector, and whether it is undecided."""
    bits = undecided >> (4 * vector)
    return [(ptx.order_key(score), (bits & (1 << i)) != 0) for i, score in enumerate(run_scores(run, vector))]


def _widen(low: Int32, high: Int32, keys: list[tuple[Int32, Boolean]]) -> tuple[Int32, Int32]:
    for key, counts in keys:
        low, high = ptx.where(counts, cutlass.min(low, key), low), ptx.where(counts, cutlass.max(high, key), high)
    return low, high


@cute.jit
def _key_range(team: Team, run: Run, undecided: Int32) -> tuple[Int32, Int32]:
    """The least and the greatest of the team's undecided keys."""
    low, high, lane = Int32(~_SIGN), Int32(_SIGN), sync.lane_index()
    for vector in cutlass.range(run.vectors, unroll=1):
        low, high = _widen(low, high, _keys(run, vector, undecided))
    # Both travel as unsigned maxima, for which zero is neutral.
    memory.reduce_shared("max.u32", KEY_BOUNDS[0], sync.warp_reduce("max.u32", ~low ^ _SIGN), lane == 0)
    memory.reduce_shared("max.u32", KEY_BOUNDS[1], sync.warp_reduce("max.u32", high ^ _SIGN), lane == 0)
    teams.sync_team(team)
    own_or_others = teams.read_member(team, cutlass.min(lane, team.size - 1), KEY_BOUNDS[0], 2)
    bounds = [sync.warp_reduce("max.u32", bound) ^ _SIGN for bound in own_or_others]
    return ~bounds[0], bounds[1]


def _count_keys(keys: list[tuple[Int32, Boolean]], low: Int32, shift: Int32) -> None:
    for key, counts in keys:
        memory.reduce_shared("add.u32", HISTOGRAM[ptx.shift_right(key - low, shift)], 1, counts)


def _bits(conditions: list[Boolean]) -> Int32:
    return ptx.tree(lambda a, b: a | b, [ptx.where(condition, 1 << i, 0) for i, condition in enumerate(conditions)])


@cute.jit
def _split_by_key(
    team: Team, run: Run, undecided: Int32, need: Int32, low: Int32, high: Int32
) -> tuple[Int32, Int32, Int32, Int32]:
    shift = cutlass.max(ptx.top_bit(high - low) + 1 - BIN_BITS, 0)
    clear_histogram()
    sync.sync_block()
    for vector in cutlass.range(run.vectors, unroll=1):
        _count_keys(_keys(run, vector, undecided), low, shift)
    cut, need, size = _locate(team, need)
    above, inside = Int32(0), Int32(0)
    for vector in cutlass.range(run.vectors, unroll=1):
        bins = [ptx.shift_right(key - low, shift) for key, _ in _keys(run, vector, undecided)]
        above |= _bits([b > cut for b in bins]) << (4 * vector)
        inside |= _bits([b == cut for b in bins]) << (4 * vector)
    return above & undecided, inside & undecided, need, size


@cute.jit
def narrow(team: Team, run: Run, k: Int32, floored: Boolean) -> tuple[Verdict, Boolean]:
    """The histogram must be clear, and the last vector of candidates padded with NaN.

    Among `floored` candidates only NaN and -inf are in bin 0. If the other bins hold fewer than k, the floor was too
    high: the second result is then true, and the verdict void.
    """
    sure, undecided, need, size, cut = _split_by_score(team, run, k)
    tied, starved = Boolean(False), floored & (cut <= 0)
    while (size > FEW) & ~tied & ~starved:
        low, high = _key_range(team, run, undecided)
        tied = low == high
        if low != high:
            above, undecided, need, size = _split_by_key(team, run, undecided, need, low, high)
            sure |= above
    return Verdict(sure, undecided, need, tied), starved
