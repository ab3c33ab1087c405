"""Exact top-k with the index transform. A cluster takes a row, and each of its blocks a contiguous share."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.lengths import row_length
from dsa_plugin.cute.memory import address
from dsa_plugin.topk.hopper import candidates, layout
from dsa_plugin.topk.hopper import team as teams
from dsa_plugin.topk.hopper.layout import LABELS, PICKS, THREADS
from dsa_plugin.topk.hopper.narrow import clear_histogram, guess_binning, narrow, own_run
from dsa_plugin.topk.hopper.settle import settle
from dsa_plugin.topk.hopper.team import Team

# One block is done with a row this short before a cluster has exchanged its histograms.
SOLO_LENGTH = 12 * THREADS


def _slot(page: Int32, position: Int32, page_bits: Int32) -> Int32:
    return (page << page_bits) + (position & ptx.low_bits(page_bits))


@cute.jit
def _pick_all(length: Int32, k: Int32, table: Int64 | None, page_bits: Int32, offset: Int32, out: Int64) -> None:
    for position in cutlass.range(sync.thread_index(), k, THREADS, unroll=1):
        pick = Int32(-1)
        if position < length:
            pick = position + offset
            if const_expr(table is not None):
                pick = _slot(memory.load(Int32, table + Int64(4 * (position >> page_bits))), position, page_bits)
        memory.store(out + Int64(4 * position), pick)


@cute.jit
def _pick_best(
    team: Team, row: Int64, length: Int32, k: Int32, table: Int64 | None, page_bits: Int32, offset: Int32, out: Int64
) -> None:
    thread = sync.thread_index()
    share = 4 * ptx.divide(length + 4 * team.size - 1, 4 * team.size)
    first = team.member * share
    share, scores = cutlass.min(share, length - first), row + Int64(4 * first)
    count = candidates.start_fill(scores, share)
    cursor, labelled, first_page = count, Boolean(False), first >> page_bits
    if const_expr(table is not None):
        for page in cutlass.range(first_page + thread, ((first + count - 1) >> page_bits) + 1, THREADS, unroll=1):
            memory.async_copy(LABELS[page - first_page], table + Int64(4 * page), 4)
    if thread < sync.WARP:
        guess_binning(row, length, k)

    start, end, going = Int32(0), Int32(0), Boolean(True)
    while going:
        going = cursor < share
        clear_histogram()
        candidates.pad(count)
        memory.await_async_copies()
        sync.sync_block()
        if going:
            candidates.prefetch_rest(scores, cursor, share)
        selectors, run = Team(ptx.where(going, 1, team.size), ptx.where(going, 0, team.member)), own_run(count)
        start, end = settle(selectors, run, narrow(selectors, run, k))
        if going:
            cursor, count = candidates.extend(scores, cursor, share, k, candidates.shrink(k, labelled))
            labelled = Boolean(True)

    for place in cutlass.range(start + thread, end, THREADS, unroll=1):
        position = first + candidates.position_of(memory.load_u16(PICKS[place]), labelled)
        pick = position + offset
        if const_expr(table is not None):
            page = position >> page_bits
            if labelled:
                page = memory.load(Int32, table + Int64(4 * page))
            else:
                page = memory.load(Int32, LABELS[page - first_page])
            pick = _slot(page, position, page_bits)
        memory.store(out + Int64(4 * place), pick)
    teams.wait(team)


@cute.kernel
def dsa_topk(
    mLogits: cute.Tensor,
    mLengths: cute.Tensor,
    mStarts: cute.Tensor | None,
    mTable: cute.Tensor | None,
    mOffsets: cute.Tensor | None,
    mOut: cute.Tensor,
    next_n: Int32,
    page_bits: Int32,
) -> None:
    row, member, k = cute.arch.cluster_idx()[0], cute.arch.block_idx_in_cluster(), mOut.shape[1]
    request = ptx.divide(row, next_n)
    sync.await_earlier_kernels()
    length = row_length(mLengths, request, row - request * next_n, next_n)
    start, offset, table = Int32(0), Int32(0), None
    if const_expr(mStarts is not None):
        start = cutlass.max(memory.load(Int32, address(mStarts, row)), 0)
    if const_expr(mOffsets is not None):
        offset = memory.load(Int32, address(mOffsets, row))
    if const_expr(mTable is not None):
        table = address(mTable, request)
        length = Int32(cutlass.min(Int64(length), Int64(mTable.shape[1]) << Int64(page_bits)))  # type: ignore[union-attr]
    length = cutlass.min(length, mLogits.shape[1] - start)

    team = Team(ptx.where(length > SOLO_LENGTH, cute.arch.cluster_size(), 1), member)
    if member < team.size:
        if length <= k:
            _pick_all(length, k, table, page_bits, offset, address(mOut, row))
        else:
            _pick_best(team, address(mLogits, row, start), length, k, table, page_bits, offset, address(mOut, row))


@cute.jit
def launch(
    mLogits: cute.Tensor,
    mLengths: cute.Tensor,
    mStarts: cute.Tensor | None,
    mTable: cute.Tensor | None,
    mOffsets: cute.Tensor | None,
    mOut: cute.Tensor,
    next_n: Int32,
    page_bits: Int32,
    cluster: Int32,
    use_pdl: Boolean,
    stream: Any,
) -> None:
    dsa_topk(mLogits, mLengths, mStarts, mTable, mOffsets, mOut, next_n, page_bits).launch(
        grid=(mOut.shape[0] * cluster, 1, 1),
        block=(THREADS, 1, 1),
        cluster=(cluster, 1, 1),
        smem=layout.shared.size,
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,
        use_pdl=use_pdl,
        stream=stream,
    )


def build(paged: bool, has_starts: bool, has_offsets: bool) -> tuple[Any, ...]:
    return (
        launch,
        fake_tensor(Float32, None, None),
        fake_tensor(Int32, None, None, dense_dims=0),
        fake_tensor(Int32, None, dense_dims=0) if has_starts else None,
        fake_tensor(Int32, None, None) if paged else None,
        fake_tensor(Int32, None, dense_dims=0) if has_offsets else None,
        fake_tensor(Int32, None, None),
        Int32(1),
        Int32(6),
        Int32(1),
        Boolean(True),
    )
