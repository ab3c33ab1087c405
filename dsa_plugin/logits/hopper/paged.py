"""Paged logits. One or two warps stream pages into a ring in shared memory, and several warpgroups score them.

The MMA's columns are (draft token, head) pairs.
"""

from operator import add
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from dsa_plugin.cute import memory, ptx, sync, wgmma
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.lengths import origin
from dsa_plugin.cute.memory import address
from dsa_plugin.cute.sync import WARP, WARPGROUP
from dsa_plugin.formats import split8
from dsa_plugin.formats.index_cache import INDEX_DIM, VALUES_PER_BYTE, plane_widths, token_bytes
from dsa_plugin.logits.hopper import mxfp4, queries, scoring, wide
from dsa_plugin.logits.hopper.keys import KEY_FORMATS, Mxfp4Keys, pipeline
from dsa_plugin.logits.hopper.queries import Heads
from dsa_plugin.logits.hopper.ring import Ring, Slot
from dsa_plugin.logits.hopper.scoring import own_key
from dsa_plugin.logits.hopper.share import TILE, Batch, block_share, pages_at, skipped_tiles, tile_count

MAX_COLUMNS = 256


class Run(NamedTuple):
    """`count` of a block's tiles that lie in one request. `step` is the first one's number among all of the block's."""

    request: Int32
    table_row: Int32
    first_row: Int32
    first_tile: Int32
    step: Int32
    count: Int32
    # Whether its keys are read in full, and not just scanned.
    whole: Boolean


def tiles_before_turn(taker: Int32, turns: int, step: Int32) -> Int32:
    """From the block's tile `step` to the next one of `taker`, where `turns` warps or warpgroups take them in turn."""
    return ptx.remainder(taker + (turns - 1) * step, turns)


class PagedLogits:
    def __init__(
        self, heads: int, next_n: int, page_size: int, out_type: type, index_format: str, batching: str
    ) -> None:
        # In prefill the next group of rows reads the same keys again.
        self.policy = memory.EVICT_FIRST if batching in ("paged", "scanned") else memory.EVICT_NORMAL
        self.heads, self.next_n, self.page_size, self.out_type = heads, next_n, page_size, out_type
        self.keys, self.planes, self.scans = (
            KEY_FORMATS[index_format],
            plane_widths(index_format),
            batching == "scanned",
        )
        self.scorers, self.loaders, stages = pipeline(heads * next_n, self.scans or index_format == "mxfp4")
        # A parity cannot tell a stage's phase from the one two before, so a stage always has the same users.
        assert stages % self.scorers == stages % self.loaders == 0
        # Scorers take tiles in turn. If one MMA cannot hold all draft tokens, both take each tile, for half of them.
        self.turns = self.scorers if heads * next_n <= MAX_COLUMNS else 1
        self.tokens = -(-next_n * self.turns // self.scorers)
        self.columns = heads * self.tokens
        assert self.columns <= MAX_COLUMNS
        # With few columns the next tile is rarely there yet, and waiting for it would only delay this one's logits.
        self.loads_ahead = self.columns > 128
        self.shared = memory.SharedMemory()
        self.sQ = self.shared.take(next_n, heads * INDEX_DIM, wgmma.ALIGNMENT)
        self.ring = Ring(self.shared, stages, TILE * token_bytes(index_format))

    @cute.jit
    def __call__(
        self,
        mQ: cute.Tensor,
        mQScales: cute.Tensor | None,
        mCache: cute.Tensor,
        mWeights: cute.Tensor,
        mLengths: cute.Tensor,
        mTable: cute.Tensor,
        mStarts: cute.Tensor | None,
        mGroups: cute.Tensor | None,
        mOut: cute.Tensor,
        blocks: Int32,
        use_pdl: Boolean,
        stream: Any,
    ) -> None:
        self.dsa_paged_logits(mQ, mQScales, mCache, mWeights, mLengths, mTable, mStarts, mGroups, mOut).launch(
            grid=(blocks, 1, 1),
            block=((self.scorers + 1) * WARPGROUP, 1, 1),
            # If two blocks fitted an SM, dependent launch would double up on those that are free first.
            smem=max(self.shared.size, memory.SHARED_LIMIT // 2 + 1024),
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            use_pdl=use_pdl,
            stream=stream,
        )

    @cute.kernel
    def dsa_paged_logits(
        self,
        mQ: cute.Tensor,
        mQScales: cute.Tensor | None,
        mCache: cute.Tensor,
        mWeights: cute.Tensor,
        mLengths: cute.Tensor,
        mTable: cute.Tensor,
        mStarts: cute.Tensor | None,
        mGroups: cute.Tensor | None,
        mOut: cute.Tensor,
    ) -> None:
        warp = sync.warp_index()
        self.ring.initialize(4 * self.scorers // self.turns)
        capacity = cutlass.min(mOut.shape[1], mTable.shape[1] * self.page_size)
        batch = Batch(mLengths, self.next_n, capacity, mStarts, mGroups)
        if warp >= 4 * self.scorers:
            if const_expr(self.columns > 128):
                cute.arch.setmaxregister_decrease(40)
            if warp & 3 < self.loaders:
                self.walk(batch, self.load_run, (mCache, mTable, warp & 3))
        else:
            if const_expr(self.columns > 128):
                cute.arch.setmaxregister_increase(232)
            self.walk(batch, self.score_run, (mQ, mQScales, mCache, mWeights, mTable, mOut, warp))

    @cute.jit
    def walk(self, batch: Batch, visit: cutlass.Constexpr, context: tuple[Any, ...]) -> None:
        sync.await_earlier_kernels()
        request, first_tile, tiles, total = block_share(batch)
        step = Int32(0)
        while step < total:
            count = cutlass.min(tiles - first_tile, total - step)
            if count > 0:
                rows = origin(batch.mGroups, request, self.next_n)
                whole = tiles <= split8.ONE_PASS_LENGTH // TILE if const_expr(self.scans) else Boolean(True)
                visit(*context, Run(request, *rows, first_tile + skipped_tiles(batch, request), step, count, whole))
            request, first_tile, step = request + 1, Int32(0), step + count
            tiles = tile_count(batch, request)

    def pages_of(self, mCache: cute.Tensor, mTable: cute.Tensor, table_row: Int32, tile: Int32) -> list[Int32]:
        columns = [ptx.divide(tile * TILE + token, self.page_size) for token in range(0, TILE, self.page_size)]
        return pages_at(mCache, mTable, table_row, columns)

    def copy_plane(self, pages: list[Int64], tile: Int32, slot: Slot, plane: int) -> None:
        tokens, first = min(TILE, self.page_size), (tile * TILE) & (self.page_size - 1)
        before, width = sum(self.planes[:plane]), self.planes[plane]
        for part, page in enumerate(pages):
            target, source = TILE * before + part * tokens * width, Int64(self.page_size * before + first * width)
            memory.bulk_copy(slot.at + target, page + source, tokens * width, self.ring.full(slot), self.policy)

    @cute.jit
    def copy_tile(self, pages: list[Int64], tile: Int32, slot: Slot, whole: Boolean) -> None:
        """A stage has the layout of a page of 64."""
        size = Int32(self.ring.tile_bytes) if whole else Int32(TILE * sum(self.planes[:2]))
        sync.expect_bytes(self.ring.full(slot), size)
        if const_expr(self.page_size == TILE):
            memory.bulk_copy(slot.at, pages[0], size, self.ring.full(slot), self.policy)
        else:
            for plane in cutlass.range_constexpr(len(self.planes)):
                if whole | (plane < 2):
                    self.copy_plane(pages, tile, slot, plane)

    @cute.jit
    def load_run(self, mCache: cute.Tensor, mTable: cute.Tensor, loader: Int32, run: Run) -> None:
        """The lanes look up 32 of this loader's tiles at once, then take turns to copy theirs."""
        lane, skip = sync.lane_index(), tiles_before_turn(loader, self.loaders, run.step)
        count = ptx.ceil_divide(run.count - skip, self.loaders)
        for start in cutlass.range(0, count, WARP, unroll=1):
            index = skip + (start + lane) * self.loaders
            tile, slot = run.first_tile + index, self.ring.slot(run.step + index)
            pages = [address(mCache, page) for page in self.pages_of(mCache, mTable, run.table_row, tile)]
            for turn in cutlass.range(cutlass.min(WARP, count - start), unroll=1):
                if lane == turn:
                    sync.await_phase(self.ring.empty(slot), slot.phase - 1)
                    self.copy_tile(pages, tile, slot, run.whole)
                cute.arch.sync_warp()

    def stage_queries(self, heads: Heads) -> None:
        threads = self.scorers * WARPGROUP
        chunks = queries.load_chunks(heads, self.next_n * self.heads, threads)
        sync.sync_group(1, threads)  # the last request's MMAs are done
        queries.store_chunks(self.keys, self.sQ[0], chunks)
        sync.sync_group(1, threads)

    def store_logits(self, dots: list[Float32], gates: list[Float32], scale: Float32, targets: list[Int64]) -> None:
        # Four lanes trade the quarters of two draft tokens, and each ends with one logit. An odd last token repeats.
        tokens = [min(token, self.tokens - 1) for token in range(2 * len(targets))]
        own = [(dots[t * self.heads // 2 :][: self.heads // 2], gates[t * self.heads // 4 :]) for t in tokens]
        quarters = [quarter for token in own for quarter in scoring.sum_heads(self.keys, *token)]
        for (_, total), target in zip(sync.scatter_reduce(add, quarters, (1, 2)), targets, strict=True):
            memory.store_float(self.out_type, target, total * scale)

    @cute.jit
    def score_run(
        self,
        mQ: cute.Tensor,
        mQScales: cute.Tensor | None,
        mCache: cute.Tensor,
        mWeights: cute.Tensor,
        mTable: cute.Tensor,
        mOut: cute.Tensor,
        warp: Int32,
        run: Run,
    ) -> None:
        request, table_row, first_row, first_tile, step, count, whole = run
        lane, scorer = sync.lane_index(), warp >> 2
        # With an odd number of draft tokens to share, both scorers write the middle one, to the same bits.
        token = scorer * (self.next_n - self.tokens)
        row = first_row + token
        skip = tiles_before_turn(scorer, self.turns, step)
        scales = None if const_expr(mQScales is None) else address(mQScales, 0, first_row)
        heads = Heads(address(mQ, 0, first_row), scales, address(mWeights, first_row))
        weights = queries.load_columns(Float32, address(mWeights, row), self.columns)
        self.stage_queries(heads)
        gates, wide_tokens = scoring.gates_of(self.keys, weights), Int32(0)
        if const_expr(mQScales is not None):
            scales = queries.load_columns(Int32, address(mQScales, 0, row), self.columns)
            gates, wide_tokens = queries.fold_scales(gates, scales, self.tokens)
        columns = wgmma.descriptor(self.sQ[token])
        position = first_tile * TILE + own_key(warp)[0] + 8 * (lane & 1)
        tokens = [cutlass.min(t + ((lane >> 1) & 1), self.tokens - 1) for t in range(0, self.tokens, 2)]
        targets = ptx.pin([address(mOut, request * self.next_n + token + t, position + skip * TILE) for t in tokens])
        slot, drop = self.ring.slot(step + skip), Int32(0)
        loaded = []
        if const_expr(self.loads_ahead):
            self.ring.await_tile(slot, skip < count)
            loaded = self.keys.load(slot.at, *own_key(warp), whole)
        for i in cutlass.range(skip, count, self.turns, unroll=1):
            if const_expr(self.loads_ahead):
                rows = self.keys.rows(loaded, *own_key(warp))
            else:
                self.ring.await_tile(slot, True)
                rows = self.keys.rows(self.keys.load(slot.at, *own_key(warp), whole), *own_key(warp))
            dots = scoring.start_dots(self.keys, rows, columns, self.columns)
            sync.arrive_for_warp(self.ring.empty(slot))
            slot, drop = self.ring.after(slot, self.turns), cutlass.max(drop, rows.drop)
            if const_expr(self.loads_ahead):
                self.ring.await_tile(slot, i + self.turns < count)
            dots = wgmma.finish(dots)
            if const_expr(self.loads_ahead):  # into the MMA's own registers; garbage after the last tile
                loaded = self.keys.load(slot.at, *own_key(warp), whole)
            self.store_logits(dots, gates, rows.scale, targets)
            targets = [target + self.turns * TILE * mOut.element_type.width // 8 for target in targets]
        if const_expr(isinstance(self.keys, Mxfp4Keys)):  # noqa: SIM102 (only the outer test is made while compiling)
            if (sync.ballot(drop > mxfp4.MAX_DROP) | wide_tokens) != 0:
                cute.arch.sync_warp()  # orders the new stores after the other lanes' first ones
                for i in cutlass.range(skip, count, self.turns, unroll=1):
                    place = request, table_row, position + i * TILE, wide_tokens, token
                    wide.score_again(mCache, mTable, mOut, heads, *place, self.tokens, self.next_n, self.heads)


def build(
    heads: int, next_n: int, page_size: int, dtype: str, index_format: str, query_format: str, batching: str
) -> tuple[Any, ...]:
    out_type = {"float32": Float32, "bfloat16": cutlass.BFloat16, "float16": cutlass.Float16}[dtype]
    byte_type = cutlass.Int8 if index_format == "split8" else cutlass.Float8E4M3FN
    q_type = byte_type if query_format == "fp8" else cutlass.Uint8
    # A ragged batch's queries come as those of one long request.
    tokens, dense = (None, 0) if batching == "ragged" else (next_n, 1)
    width = INDEX_DIM // VALUES_PER_BYTE[query_format]
    return (
        PagedLogits(heads, next_n, page_size, out_type, index_format, batching),
        fake_tensor(q_type, None, tokens, heads, width, dense_dims=3 + dense, align=16),
        None if query_format == "fp8" else fake_tensor(Int32, None, tokens, heads, dense_dims=2 + dense, align=16),
        fake_tensor(cutlass.Uint8, None, page_size, 1, token_bytes(index_format), align=16),
        fake_tensor(Float32, None, heads, dense_dims=2, align=16),
        fake_tensor(Int32, None, None, dense_dims=0),
        fake_tensor(Int32, None, None),
        fake_tensor(Int32, None) if batching == "windowed" else None,
        fake_tensor(Int32, None, None, align=8) if batching == "ragged" else None,
        fake_tensor(out_type, None, None),
        Int32(1),
        Boolean(True),
    )
