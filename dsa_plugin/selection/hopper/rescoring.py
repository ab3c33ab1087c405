"""Top-k on a scan of `split8` keys, with the second pass of `selection.two_pass` between two selections.

Each block of the row's cluster keeps its candidates in shared memory, and gathers both planes of their keys.
"""

from dataclasses import dataclass
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.cute import memory, ptx, sync, wgmma
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.memory import address
from dsa_plugin.formats import split8
from dsa_plugin.formats.index_cache import INDEX_DIM, SCALE_BYTES, token_bytes
from dsa_plugin.logits.hopper import queries, scoring
from dsa_plugin.logits.hopper.keys import Split8Keys
from dsa_plugin.logits.hopper.queries import Heads
from dsa_plugin.logits.hopper.share import TILE, pages_at
from dsa_plugin.topk.hopper import candidates, layout
from dsa_plugin.topk.hopper import kernel as topk
from dsa_plugin.topk.hopper import team as teams
from dsa_plugin.topk.hopper.candidates import Share
from dsa_plugin.topk.hopper.layout import PICKS, VALUES
from dsa_plugin.topk.hopper.team import Team

_THREADS = layout.MAX_THREADS
_KEYS = Split8Keys()
_MAX_HEADS = 64
# This many threads sum the squares, and as many again stage the queries.
_STAGERS = 2 * INDEX_DIM
# A thread has this many picks' scales on their way at once.
_PICKS_AT_ONCE = 2

_shared = memory.SharedMemory(layout.shared_bytes(_THREADS))
_QUERIES = _shared.take(_MAX_HEADS, INDEX_DIM, wgmma.ALIGNMENT)
_GATES = _shared.take(_MAX_HEADS)
# Of this block's picks: the least key, and the sum of their scales' logarithms.
_SUMMARY = _shared.take(2)
_SQUARES = _shared.take(2 * INDEX_DIM // sync.WARP)


def _sum_squares(heads: Heads, count: int) -> None:
    """Of `two_pass.margins`. A thread takes one dimension of the heads of one sign."""
    thread = sync.thread_index()
    sign, first = ptx.where(thread < INDEX_DIM, Float32(1), Float32(-1)), heads.codes + Int64(thread & (INDEX_DIM - 1))
    codes = [memory.load_s8(first + head * INDEX_DIM) for head in range(count)]
    total = Float32(0)
    for head in range(0, count, 4):
        for weight, code in zip(memory.load_vector(Float32, heads.weights + 4 * head), codes[head:], strict=False):
            total = ptx.fma(ptx.fmax(sign * weight, Float32(0)), Float32(code), total)
    memory.store(_SQUARES[thread >> 5], sync.butterfly(add, total * total, (1, 2, 4, 8, 16)))


def _stage(heads: Heads, count: int) -> None:
    weight = memory.load(Float32, heads.weights + Int64(4 * (sync.thread_index() & (count - 1))))
    queries.store_chunks(_KEYS, _QUERIES[0], queries.load_chunks(heads, count, _STAGERS))
    memory.store(_GATES[sync.thread_index() & (count - 1)], *scoring.gates_of(_KEYS, [weight]))


@dataclass(frozen=True)
class Rescorer:
    """The top-k kernel's `SecondPass`."""

    mQ: cute.Tensor
    mCache: cute.Tensor
    mWeights: cute.Tensor
    mTable: cute.Tensor
    request: Int32

    def is_for(self, length: Int32) -> Boolean:
        return length > split8.ONE_PASS_LENGTH

    @cute.jit
    def prepare(self) -> None:
        heads = Heads(address(self.mQ, self.request), None, address(self.mWeights, self.request))
        thread = sync.thread_index()
        memory.store_if(thread == 0, _SUMMARY[0], 2**31 - 1, 0)
        if thread < _STAGERS:
            _sum_squares(heads, self.mWeights.shape[1])
        elif thread < 2 * _STAGERS:
            _stage(heads, self.mWeights.shape[1])

    def _place(self, position: Int32) -> tuple[Int64, Int32]:
        """A token's page, and its row there."""
        page_size = self.mCache.shape[1]
        (page,) = pages_at(self.mCache, self.mTable, self.request, [ptx.divide(position, page_size)])
        return address(self.mCache, page), position & (page_size - 1)

    def _scale(self, page: Int64, row: Int32) -> Int32:
        return memory.load(Int32, page + Int64(self.mCache.shape[1] * _KEYS.KEY_BYTES + SCALE_BYTES * row))

    def _planes(self, page: Int64, row: Int32, quad: Int32) -> list[Int64]:
        high = page + Int64(row * _KEYS.KEY_BYTES + 16 * quad)
        return [high, high + self.mCache.shape[1] * (_KEYS.KEY_BYTES + SCALE_BYTES)]

    def _summarize(self, share: Share, first: Int32, end: Int32) -> tuple[Int32, Int32]:
        """Some of this thread's picks, as in `_SUMMARY`."""
        places = [first + i * _THREADS for i in range(_PICKS_AT_ONCE)]
        indices = [memory.load_u16(PICKS[cutlass.min(place, end - 1)]) for place in places]
        homes = [self._place(share.first + candidates.position_of(share, index)) for index in indices]
        scales = [self._scale(*home) >> split8.SCALE_SUM_SHIFT for home in homes]
        least = ptx.tree(cutlass.min, [ptx.order_key(memory.load(Float32, VALUES[index])) for index in indices])
        own = [ptx.where(place < end, scale, 0) for place, scale in zip(places, scales, strict=True)]
        return least, ptx.tree(add, own)

    @cute.jit
    def floor(self, team: Team, share: Share, start: Int32, end: Int32, k: Int32) -> Float32:
        thread, lane, least, total = sync.thread_index(), sync.lane_index(), Int32(2**31 - 1), Int32(0)
        for first in cutlass.range(start + thread, end, _PICKS_AT_ONCE * _THREADS, unroll=1):
            key, logarithms = self._summarize(share, first, end)
            least, total = cutlass.min(least, key), total + logarithms
        memory.reduce_shared("min.s32", _SUMMARY[0], sync.warp_reduce("min.s32", least), lane == 0)
        memory.reduce_shared("add.s32", _SUMMARY[1], sync.warp_reduce("add.s32", total), lane == 0)
        teams.await_readers(team)
        teams.sync_team(team)
        least, total = teams.read_member(team, cutlass.min(lane, team.size - 1), _SUMMARY[0], 2)
        mean = ptx.divide(sync.sum_first_lanes(total, team.size), k)
        squares = memory.load_vector(Float32, _SQUARES[0]) + memory.load_vector(Float32, _SQUARES[4])
        typical_scale = (mean << split8.SCALE_SUM_SHIFT).bitcast(Float32)
        margin = split8.MARGIN * ptx.square_root(ptx.tree(add, squares)) * typical_scale
        return ptx.from_order_key(sync.warp_reduce("min.s32", least)) - margin

    def _score_tile(self, share: Share, first: Int32, count: Int32) -> None:
        (row, quad), heads = scoring.own_key(sync.warp_index()), self.mWeights.shape[1]
        positions = [memory.load_vector_if(first + r < count, Int32, VALUES[first + r], 1)[0] for r in (row, row + 8)]
        homes, odd = [self._place(share.first + position) for position in positions], quad & 1
        loaded = [word for home in homes for at in self._planes(*home, quad) for word in memory.load_vector(Int32, at)]
        loaded.append(self._scale(*(ptx.where(odd, lower, upper) for upper, lower in zip(*homes, strict=True))))
        rows = _KEYS.rows(loaded, row, quad)
        dots = wgmma.finish(scoring.start_dots(_KEYS, rows, wgmma.descriptor(_QUERIES[0]), heads))
        quarters = scoring.sum_heads(_KEYS, dots, queries.load_columns(Float32, _GATES[0], heads))
        ((_, total),) = sync.scatter_reduce(add, quarters, (1, 2))
        index = first + row + 8 * odd
        memory.store_if(index < count, VALUES[index], total * rows.scale)
        memory.store_if(index < count, layout.label(index), ptx.where(odd, *reversed(positions)))

    @cute.jit
    def score(self, share: Share, first: Int32, count: Int32) -> None:
        step = _THREADS // sync.WARPGROUP * TILE
        for index in cutlass.range(first + (sync.warp_index() >> 2) * TILE, count, step, unroll=1):
            self._score_tile(share, index, count)


@cute.kernel
def dsa_topk_rescoring(
    paged: cutlass.Constexpr,
    mLogits: cute.Tensor,
    mQ: cute.Tensor,
    mCache: cute.Tensor,
    mWeights: cute.Tensor,
    mLengths: cute.Tensor,
    mTable: cute.Tensor,
    mOffsets: cute.Tensor | None,
    mOut: cute.Tensor,
) -> None:
    rescorer = Rescorer(mQ, mCache, mWeights, mTable, cute.arch.cluster_idx()[0])
    slots, page_bits = mTable if cutlass.const_expr(paged) else None, Int32(mCache.shape[1].bit_length() - 1)
    topk.take_row(mLogits, mLengths, None, slots, mOffsets, None, mOut, page_bits, rescorer)


@cute.jit
def launch(
    paged: cutlass.Constexpr,
    mLogits: cute.Tensor,
    mQ: cute.Tensor,
    mCache: cute.Tensor,
    mWeights: cute.Tensor,
    mLengths: cute.Tensor,
    mTable: cute.Tensor,
    mOffsets: cute.Tensor | None,
    mOut: cute.Tensor,
    cluster: Int32,
    use_pdl: Boolean,
    stream: Any,
) -> None:
    """It must follow the scan, which lets it read all else early."""
    dsa_topk_rescoring(paged, mLogits, mQ, mCache, mWeights, mLengths, mTable, mOffsets, mOut).launch(
        grid=(mLengths.shape[0] * cluster, 1, 1),
        block=(_THREADS, 1, 1),
        cluster=(cluster, 1, 1),
        smem=_shared.size,
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,
        use_pdl=use_pdl,
        stream=stream,
    )


def build(heads: int, page_size: int, paged: bool, has_offsets: bool) -> tuple[Any, ...]:
    return (
        launch,
        paged,
        fake_tensor(Float32, None, None),
        fake_tensor(cutlass.Int8, None, 1, heads, INDEX_DIM, dense_dims=4, align=16),
        fake_tensor(cutlass.Uint8, None, page_size, 1, token_bytes("split8"), align=16),
        fake_tensor(Float32, None, heads, dense_dims=2, align=16),
        fake_tensor(Int32, None, None, dense_dims=0),
        fake_tensor(Int32, None, None),
        fake_tensor(Int32, None, dense_dims=0) if has_offsets else None,
        fake_tensor(Int32, None, None),
        Int32(1),
        Boolean(True),
    )
