"""Exact top-k with the index transform. A cluster takes a row, and each of its blocks a contiguous share."""

import math
from typing import Any, Protocol, runtime_checkable

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.lengths import origin, row_length
from dsa_plugin.cute.memory import address
from dsa_plugin.topk.hopper import candidates, layout
from dsa_plugin.topk.hopper import team as teams
from dsa_plugin.topk.hopper.candidates import Share
from dsa_plugin.topk.hopper.guess import guess, just_below
from dsa_plugin.topk.hopper.layout import FLOOR, PICKS
from dsa_plugin.topk.hopper.narrow import clear_histogram, narrow, own_run
from dsa_plugin.topk.hopper.settle import settle
from dsa_plugin.topk.hopper.team import Team

# One block is done with a row this short before a cluster has exchanged its histograms.
SOLO_LENGTH = 12 * layout.MAX_THREADS


@runtime_checkable
class SecondPass(Protocol):
    """Takes a row's scores as estimates. After a first selection, those from a floor up are replaced for a second."""

    def is_for(self, length: Int32) -> Boolean: ...

    def prepare(self) -> None:
        """Runs beside the guess, in the warps before that one's."""

    def floor(self, team: Team, share: Share, start: Int32, end: Int32, k: Int32) -> Float32:
        """From the first selection's PICKS, whose readers it awaits."""

    def score(self, share: Share, first: Int32, count: Int32) -> None:
        """Takes over from `candidates.keep_positions`, and leaves scores and labels."""


def _transform(position: Int32, table: Int64 | Int32 | None, page_bits: Int32, offset: Int32) -> Int32:
    """The pick for a position. The table may be in global or in shared memory."""
    if table is None:
        return position + offset
    page = memory.load(Int32, table + 4 * (position >> page_bits))
    return (page << page_bits) + (position & ptx.low_bits(page_bits))


@cute.jit
def _pick_all(length: Int32, k: Int32, table: Int64 | None, page_bits: Int32, offset: Int32, out: Int64) -> None:
    sync.await_earlier_kernels()
    for position in cutlass.range(sync.thread_index(), k, layout.threads(), unroll=1):
        pick = Int32(-1)
        if position < length:
            pick = _transform(position, table, page_bits, offset)
        memory.store(out + Int64(4 * position), pick)


@cute.jit
def _select(
    team: Team, scores: Int64, share: Share, k: Int32, second: SecondPass | None, twice: Boolean
) -> tuple[Int32, Int32]:
    """Fill this block's part of PICKS, and return where it starts and ends. A floor or a bound of NaN is none."""
    count, floor = ptx.where(share.labelled, 0, share.length), Float32(math.nan)
    candidates.start_fill(scores, count)
    if share.labelled:
        candidates.start_stream(scores, share.length)
        sync.sync_block()
        floor = memory.load(Float32, FLOOR[0])
    cursor, bound, start, end, going = count, floor, Int32(0), Int32(0), Boolean(True)
    # In the second pass, the candidates before `rescored` have their final scores.
    again, rescored = Boolean(False), Int32(0)
    while going:
        if cursor < share.length:
            cursor, count = candidates.extend(scores, cursor, share.length, count, bound)
        if const_expr(second is not None):  # noqa: SIM102 (only the outer test is made while compiling)
            if again:
                count = candidates.keep_positions(share, rescored, count, floor)
                second.score(share, rescored, count)  # type: ignore[union-attr]
        going = cursor < share.length
        clear_histogram()
        candidates.pad(count)
        candidates.await_fill()
        selectors, run = Team(ptx.where(going, 1, team.size), ptx.where(going, 0, team.member)), own_run(count)
        verdict, starved = narrow(selectors, run, k, ~going & (floor >= -math.inf) & ~again)
        if starved:
            teams.sync_team(team)
            cursor, count, floor, bound, going = Int32(0), Int32(0), Float32(math.nan), Float32(math.nan), Boolean(True)
        else:
            start, end = settle(selectors, run, verdict)
            if going:
                # A final score says nothing about which estimates are still worth having.
                count, rescored, bound = k, k, ptx.where(again, bound, ptx.fmax(floor, candidates.shrink(k)))
            elif const_expr(second is not None):  # noqa: SIM102
                if twice & ~again:
                    floor = second.floor(team, share, start, end, k)  # type: ignore[union-attr]
                    again, rescored, going = Boolean(True), Int32(0), Boolean(True)
                    if bound >= floor:  # the list lacks some
                        cursor, count, bound = Int32(0), Int32(0), just_below(ptx.order_key(floor))
    return start, end


@cute.jit
def _pick_best(
    team: Team,
    row: Int64,
    length: Int32,
    k: Int32,
    table: Int64 | None,
    page_bits: Int32,
    offset: Int32,
    out: Int64,
    second: SecondPass | None,
) -> None:
    thread, twice = sync.thread_index(), Boolean(False)
    # A little over length / size, without the division.
    even_share = (Int32(Float32(length) * ptx.reciprocal(Float32(team.size))) + 4) & -4
    first, streamed = team.member * even_share, even_share > layout.capacity()
    share, first_page = cutlass.min(even_share, length - first), first >> page_bits
    if const_expr(second is not None):
        twice = second.is_for(length)  # type: ignore[union-attr]
        if twice:
            second.prepare()  # type: ignore[union-attr]
    if const_expr(table is not None):
        end_page = ptx.where(streamed | twice, 0, ((first + share - 1) >> page_bits) + 1)
        for page in cutlass.range(first_page + thread, end_page, layout.threads(), unroll=1):
            memory.async_copy_word(layout.label(page - first_page), table + Int64(4 * page))
    if thread >> 5 == layout.warps() - 2:
        guess(row, length, k, streamed)
    start, end = _select(team, row + Int64(4 * first), Share(first, share, streamed), k, second, twice)

    if streamed | twice:
        for place in cutlass.range(start + thread, end, layout.threads(), unroll=1):
            position = first + memory.load(Int32, layout.label(memory.load_u16(PICKS[place])))
            memory.store(out + Int64(4 * place), _transform(position, table, page_bits, offset))
    else:
        pages = layout.label(0 - first_page) if const_expr(table is not None) else None
        for place in cutlass.range(start + thread, end, layout.threads(), unroll=1):
            position = first + memory.load_u16(PICKS[place])
            memory.store(out + Int64(4 * place), _transform(position, pages, page_bits, offset))
    teams.await_readers(team)


@cute.jit
def take_row(
    mLogits: cute.Tensor,
    mLengths: cute.Tensor,
    mStarts: cute.Tensor | None,
    mTable: cute.Tensor | None,
    mOffsets: cute.Tensor | None,
    mGroups: cute.Tensor | None,
    mOut: cute.Tensor,
    page_bits: Int32,
    second: SecondPass | None,
) -> None:
    request, member, k = cute.arch.cluster_idx()[0], cute.arch.block_idx_in_cluster(), mOut.shape[1]
    token, next_n = cute.arch.block_idx()[1], cute.arch.grid_dim()[1]
    length = row_length(mLengths, request, token, next_n)
    table_row, first_row = origin(mGroups, request, next_n)
    row, start, offset, table = first_row + token, Int32(0), Int32(0), None
    # In a group, a row with no keys may be another group's, or lie past the last.
    taken = Boolean(True) if const_expr(mGroups is None) else length > 0
    row = ptx.where(taken, row, 0)
    if const_expr(mStarts is not None):
        start = cutlass.max(memory.load(Int32, address(mStarts, row)), 0)
    if const_expr(mOffsets is not None):
        offset = memory.load(Int32, address(mOffsets, row))
    if const_expr(mTable is not None):
        table = address(mTable, table_row)
        length = Int32(cutlass.min(Int64(length), Int64(mTable.shape[1]) << Int64(page_bits)))  # type: ignore[union-attr]
    length = cutlass.min(length, mLogits.shape[1] - start)

    team = Team(ptx.where(length > SOLO_LENGTH, cute.arch.cluster_size(), 1), member)
    scores = address(mLogits, request * next_n + token, start)
    if taken & (member < team.size):
        if length <= k:
            _pick_all(length, k, table, page_bits, offset, address(mOut, row))
        else:
            _pick_best(team, scores, length, k, table, page_bits, offset, address(mOut, row), second)


@cute.kernel
def dsa_topk(
    mLogits: cute.Tensor,
    mLengths: cute.Tensor,
    mStarts: cute.Tensor | None,
    mTable: cute.Tensor | None,
    mOffsets: cute.Tensor | None,
    mGroups: cute.Tensor | None,
    mOut: cute.Tensor,
    page_bits: Int32,
    follows_logits: Boolean,
) -> None:
    # Our logits kernel lets this one start only after it has waited itself, and it writes nothing but the scores.
    if ~follows_logits:
        sync.await_earlier_kernels()
    take_row(mLogits, mLengths, mStarts, mTable, mOffsets, mGroups, mOut, page_bits, None)


@cute.jit
def launch(
    paired: cutlass.Constexpr,
    mLogits: cute.Tensor,
    mLengths: cute.Tensor,
    mStarts: cute.Tensor | None,
    mTable: cute.Tensor | None,
    mOffsets: cute.Tensor | None,
    mGroups: cute.Tensor | None,
    mOut: cute.Tensor,
    next_n: Int32,
    page_bits: Int32,
    cluster: Int32,
    follows_logits: Boolean,
    use_pdl: Boolean,
    stream: Any,
) -> None:
    threads = layout.PAIRED_THREADS if const_expr(paired) else layout.MAX_THREADS
    dsa_topk(mLogits, mLengths, mStarts, mTable, mOffsets, mGroups, mOut, page_bits, follows_logits).launch(
        grid=(mLengths.shape[0] * cluster, next_n, 1),
        block=(threads, 1, 1),
        cluster=(cluster, 1, 1),
        smem=layout.shared_bytes(threads),
        min_blocks_per_mp=1 + paired,
        preferred_smem_carveout=100,
        use_pdl=use_pdl,
        stream=stream,
    )


def build(paged: bool, has_starts: bool, has_offsets: bool, grouped: bool) -> tuple[Any, ...]:
    return (
        launch,
        grouped,
        fake_tensor(Float32, None, None),
        fake_tensor(Int32, None, None, dense_dims=0),
        fake_tensor(Int32, None, dense_dims=0) if has_starts else None,
        fake_tensor(Int32, None, None) if paged else None,
        fake_tensor(Int32, None, dense_dims=0) if has_offsets else None,
        fake_tensor(Int32, None, None, align=8) if grouped else None,
        fake_tensor(Int32, None, None),
        Int32(1),
        Int32(6),
        Int32(1),
        Boolean(True),
        Boolean(True),
    )
