"""Decides the last few candidates and lists the winners by position, so that no result depends on timing."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.sync import WARP
from dsa_plugin.topk.hopper import layout
from dsa_plugin.topk.hopper import team as teams
from dsa_plugin.topk.hopper.layout import (
    ALL_UNDECIDED,
    BLOCK_COUNTS,
    LATE_WINNERS,
    OWN_UNDECIDED,
    PICK_RANGE,
    PICKS,
    TEAM_COUNTS,
    VALUES,
    WARP_COUNTS,
)
from dsa_plugin.topk.hopper.narrow import Run, Verdict
from dsa_plugin.topk.hopper.team import Team

# Counts travel in pairs: the sure candidates, fewer than k, in the low bits and the undecided ones above.
_UNDECIDED_SHIFT = 12


def _undecided(counts: Int32) -> Int32:
    return counts >> _UNDECIDED_SHIFT


def _sure(counts: Int32) -> Int32:
    return counts & ((1 << _UNDECIDED_SHIFT) - 1)


def sum_earlier_warps(count: Int32, bank: Int32 | int = 0) -> tuple[Int32, Int32]:
    """From the count in each warp's last lane: the sum over earlier warps, and over all.

    Calls with no barrier between them must alternate `bank`.
    """
    lane, warp = sync.lane_index(), sync.thread_index() >> 5
    memory.store_if(lane == WARP - 1, WARP_COUNTS[WARP * bank + warp], count)
    sync.sync_block()
    counts = memory.load(Int32, WARP_COUNTS[WARP * bank + lane])
    before, total = (sync.sum_first_lanes(counts, end) for end in (warp, layout.warps()))
    return before, total


def _gather_member(team: Team, member: Int32, tied: cutlass.Boolean) -> None:
    """One warp appends a member's undecided keys to the team's list, and sums the members' counts."""
    lane = sync.lane_index()
    (counts,) = teams.read_member(team, cutlass.min(lane, team.size - 1), BLOCK_COUNTS[0])
    keys = teams.read_member(team, member, OWN_UNDECIDED[4 * lane], 4)
    before, through, total = (sync.sum_first_lanes(counts, end) for end in (member, member + 1, team.size))
    for i, key in enumerate(keys):
        place = _undecided(before) + 4 * lane + i
        memory.store_if((place < _undecided(through)) & ~tied, ALL_UNDECIDED[place], key)
    memory.store_if((member == team.member) & (lane == 0), TEAM_COUNTS[0], before, total)


@cute.jit
def _rank(keys: Int32, entries: Int32, need: Int32) -> None:
    """Set a bit for each of the best `need` entries of a list: by key, then by coming first. A warp ranks an entry."""
    lane = sync.lane_index()
    for entry in cutlass.range(sync.thread_index() >> 5, entries, layout.warps(), unroll=1):
        key, ahead = memory.load(Int32, keys + 4 * entry), Int32(0)
        for first in cutlass.range(0, entries, WARP, unroll=1):
            rival = memory.load(Int32, keys + 4 * (first + lane))
            beats = ((rival > key) & (first + lane < entries)) | ((rival == key) & (first + lane < entry))
            ahead += ptx.popcount(sync.ballot(beats))
        memory.reduce_shared("or.b32", LATE_WINNERS[lane], 1 << (entry & 31), (ahead < need) & (lane == entry >> 5))
    sync.sync_block()


def _late_winners(entry: Int32) -> tuple[Int32, Int32]:
    """How many entries before this one won, and the bits of the 32 entries from it on."""
    words = memory.load_vector(Int32, LATE_WINNERS[0])
    before = [ptx.popcount(word & ptx.low_bits(cutlass.max(entry - 32 * i, 0))) for i, word in enumerate(words)]
    low, high = (memory.load(Int32, LATE_WINNERS[((entry >> 5) + i) & 3]) for i in (0, 1))
    return ptx.tree(lambda a, b: a + b, before), ptx.compute("shf.r.wrap.b32 $0, $1, $2, $3;", Int32, low, high, entry)


@cute.jit
def settle(team: Team, run: Run, verdict: Verdict) -> list[Int32]:
    """Fill this block's part of PICKS, and return where it starts and ends. The caller must `await_readers` to exit."""
    thread = sync.thread_index()
    sure, undecided, need, tied = verdict
    counts = ptx.popcount(sure) + (ptx.popcount(undecided) << _UNDECIDED_SHIFT)
    through = sync.warp_prefix_sum(counts)
    before, total = sum_earlier_warps(through)
    before += through - counts

    bits, entry = ptx.where(tied, 0, undecided), _undecided(before) + ptx.popcount(undecided)
    while bits != 0:
        bit = ptx.top_bit(bits)
        bits, entry = bits ^ (1 << bit), entry - 1
        memory.store(OWN_UNDECIDED[entry], ptx.order_key(memory.load(Float32, VALUES[run.first + bit])))
    memory.store_if(thread == 0, BLOCK_COUNTS[0], total)
    memory.store_if(thread == 0, LATE_WINNERS[0], 0, 0, 0, 0)
    teams.sync_team(team)
    keys = OWN_UNDECIDED[0]
    if team.size > 1:
        if thread >> 5 < team.size:
            _gather_member(team, thread >> 5, tied)
        sync.sync_block()
        teams.finish_reading()
        earlier_blocks, total = memory.load_vector(Int32, TEAM_COUNTS[0], 2)
        before, keys = before + earlier_blocks, ALL_UNDECIDED[0]

    late_before = cutlass.min(_undecided(before), need)
    late = ptx.low_bits(need - late_before)
    if ~tied:
        _rank(keys, _undecided(total), need)
        late_before, late = _late_winners(_undecided(before))
    late &= ptx.low_bits(ptx.popcount(undecided))
    while late != 0:
        lowest = undecided & (0 - undecided)
        sure |= ptx.where(late & 1, lowest, 0)
        undecided, late = undecided ^ lowest, late >> 1

    start = _sure(before) + late_before
    end = start + ptx.popcount(sure)
    memory.store_if(thread == 0, PICK_RANGE[0], start)
    memory.store_if(thread == layout.threads() - 1, PICK_RANGE[1], end)
    while sure != 0:
        bit = ptx.top_bit(sure)
        sure, end = sure ^ (1 << bit), end - 1
        memory.store_u16(PICKS[end], run.first + bit)
    sync.sync_block()
    return memory.load_vector(Int32, PICK_RANGE[0], 2)
