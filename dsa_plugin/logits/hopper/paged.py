"""Paged FP8 logits. One warp streams pages into a ring in shared memory, and two warpgroups score them.

Keys are the MMA's rows and (draft token, head) pairs its columns, so the sum over heads stays within four lanes.
"""

from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr

from dsa_plugin.cute import memory, ptx, sync, wgmma
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.memory import address
from dsa_plugin.cute.sync import WARP, WARPGROUP
from dsa_plugin.formats.index_cache import INDEX_DIM, SCALE_BYTES, token_bytes
from dsa_plugin.logits.hopper.share import TILE, Batch, block_share, tile_count

# Enough to saturate memory. With more, the queries and the first tiles queue behind the rest.
STAGES = 6
TOKEN_BYTES = token_bytes("fp8")
SCORERS = 2
MAX_COLUMNS = 256
_SHORT_FLOATS = {"bfloat16": "bf16", "float16": "f16"}


class PagedLogits:
    def __init__(self, heads: int, next_n: int, page_size: int, dtype: str) -> None:
        self.heads, self.next_n, self.page_size, self.dtype = heads, next_n, page_size, dtype
        # Scorers take tiles in turn. If one MMA cannot hold all draft tokens, both take each tile, for half of them.
        self.take_turns = heads * next_n <= MAX_COLUMNS
        self.tokens = next_n if self.take_turns else -(-next_n // SCORERS)
        self.columns = heads * self.tokens
        assert self.columns <= MAX_COLUMNS
        self.shared = memory.SharedMemory()
        self.sQ = self.shared.take(next_n, heads * INDEX_DIM, wgmma.ALIGNMENT)
        self.sKeys = self.shared.take(STAGES, TILE * TOKEN_BYTES, 128)
        self.full = self.shared.take(STAGES, 8)
        self.empty = self.shared.take(STAGES, 8)

    @cute.jit
    def __call__(
        self,
        mQ: cute.Tensor,
        mCache: cute.Tensor,
        mWeights: cute.Tensor,
        mLengths: cute.Tensor,
        mTable: cute.Tensor,
        mOut: cute.Tensor,
        blocks: Int32,
        use_pdl: cutlass.Boolean,
        stream: Any,
    ) -> None:
        self.dsa_paged_logits(mQ, mCache, mWeights, mLengths, mTable, mOut).launch(
            grid=(blocks, 1, 1),
            block=((SCORERS + 1) * WARPGROUP, 1, 1),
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
        mCache: cute.Tensor,
        mWeights: cute.Tensor,
        mLengths: cute.Tensor,
        mTable: cute.Tensor,
        mOut: cute.Tensor,
    ) -> None:
        thread, warp = sync.thread_index(), sync.warp_index()
        if thread < STAGES:
            sync.init_mbarrier(self.full[thread], 1)
            sync.init_mbarrier(self.empty[thread], 4 if self.take_turns else 4 * SCORERS)
        sync.sync_block()
        batch = Batch(mLengths, self.next_n, cutlass.min(mOut.shape[1], mTable.shape[1] * self.page_size))
        if warp >= 4 * SCORERS:
            if const_expr(self.columns > 128):
                cute.arch.setmaxregister_decrease(40)
            if warp == 4 * SCORERS:
                self.walk(batch, self.load_run, (mCache, mTable))
        else:
            if const_expr(self.columns > 128):
                cute.arch.setmaxregister_increase(232)
            self.walk(batch, self.score_run, (mQ, mWeights, mOut, warp))

    @cute.jit
    def walk(self, batch: Batch, visit: cutlass.Constexpr, context: tuple[Any, ...]) -> None:
        """Visit each run of this block's tiles that lies in one request. `step` numbers the block's tiles."""
        sync.await_earlier_kernels()
        request, first_tile, tiles, total = block_share(batch)
        step = Int32(0)
        while step < total:
            count = cutlass.min(tiles - first_tile, total - step)
            if count > 0:
                visit(*context, request, first_tile, step, count)
            request, first_tile, step = request + 1, Int32(0), step + count
            tiles = tile_count(batch, request)

    def pages_of(self, mCache: cute.Tensor, mTable: cute.Tensor, request: Int32, tile: Int32) -> list[Int32]:
        """Entries past a request's length may be anything, so they are held inside the table and the cache."""
        columns = [ptx.divide(tile * TILE + token, self.page_size) for token in range(0, TILE, self.page_size)]
        entries = [memory.load(Int32, address(mTable, request, cutlass.min(c, mTable.shape[1] - 1))) for c in columns]
        return [cutlass.min(cutlass.max(page, 0), mCache.shape[0] - 1) for page in entries]

    def copy_tile(self, pages: list[Int64], tile: Int32, stage: Int32) -> None:
        """A stage has the layout of a page of 64."""
        keys, full = self.sKeys[stage], self.full[stage]
        sync.expect_bytes(full, TILE * TOKEN_BYTES)
        if self.page_size == TILE:
            memory.bulk_copy(keys, pages[0], TILE * TOKEN_BYTES, full, memory.EVICT_FIRST)
            return
        tokens, first = min(TILE, self.page_size), (tile * TILE) & (self.page_size - 1)
        for part, page in enumerate(pages):
            for plane, width in ((0, INDEX_DIM), (INDEX_DIM, SCALE_BYTES)):
                target = keys + (TILE * plane + part * tokens * width)
                source = page + Int64(self.page_size * plane + first * width)
                memory.bulk_copy(target, source, tokens * width, full, memory.EVICT_FIRST)

    @cute.jit
    def load_run(
        self, mCache: cute.Tensor, mTable: cute.Tensor, request: Int32, first_tile: Int32, step: Int32, count: Int32
    ) -> None:
        """The lanes look up 32 tiles at once, then take turns to copy theirs."""
        lane = sync.lane_index()
        for start in cutlass.range(0, count, WARP, unroll=1):
            tile, (stage, phase) = first_tile + start + lane, sync.ring_place(step + start + lane, STAGES)
            pages = [address(mCache, page) for page in self.pages_of(mCache, mTable, request, tile)]
            for turn in cutlass.range(cutlass.min(WARP, count - start), unroll=1):
                if lane == turn:
                    sync.await_phase(self.empty[stage], phase - 1)
                    self.copy_tile(pages, tile, stage)
                cute.arch.sync_warp()

    def stage_queries(self, q: Int64) -> None:
        """A dot product ignores the order of its terms, so the queries are permuted to the order of `load_keys`."""
        threads, chunks = SCORERS * WARPGROUP, self.next_n * self.heads * INDEX_DIM // 16
        # Where a round has threads to spare, they copy a chunk a second time.
        mine = [
            first + (sync.thread_index() & (min(threads, chunks - first) - 1)) for first in range(0, chunks, threads)
        ]
        vectors = [memory.load_vector(Int32, q + Int64(16 * chunk)) for chunk in mine]
        sync.sync_group(1, threads)  # the last request's MMAs are done
        for chunk, words in zip(mine, vectors, strict=True):
            for i, word in enumerate(words):
                memory.store(self.sQ[0] + wgmma.swizzled(chunk >> 3, (chunk & 4) + i) + 4 * (chunk & 3), word)
        memory.publish_to_async_proxy()
        sync.sync_group(1, threads)

    def load_keys(self, keys: Int32, row: Int32, quad: Int32) -> list[list[Int32]]:
        """A fragments for rows `row` and `row + 8`. Odd rows load their halves in reverse, or banks would conflict."""
        odd = row & 1
        words = []
        for r in (0, 8):
            start = keys + (row + r) * INDEX_DIM + 16 * quad
            first, second = (memory.load_vector(Int32, start + 64 * half) for half in (odd, odd ^ 1))
            words.append([ptx.where(odd, b, a) for a, b in zip(first + second, second + first, strict=True)])
        return [[words[r][2 * k + half] for half in (0, 1) for r in (0, 1)] for k in range(wgmma.STEPS_PER_ROW)]

    def sum_heads(self, dots: list[Float32], gates: list[Float32], token: int) -> list[Float32]:
        """This lane's quarter of the sum over heads, for each of its two keys."""
        sums = [Float32(0), Float32(0)]
        for octet in range(token * self.heads // 8, (token + 1) * self.heads // 8):
            for i, dot in enumerate(dots[4 * octet : 4 * octet + 4]):
                # x + |x| is twice relu(x), on the pipe that runs at full rate. The gates are halved.
                sums[i // 2] = ptx.fma(gates[2 * octet + i % 2], dot + ptx.fabs(dot), sums[i // 2])
        return sums

    def score_tile(self, gates: list[Float32], queries: Int32, step: Int32, warp: Int32, targets: list[Int64]) -> None:
        lane, (stage, phase) = sync.lane_index(), sync.ring_place(step, STAGES)
        row, quad = 16 * (warp & 3) + (lane >> 2), lane & 3
        sync.await_phase(self.full[stage], phase)
        fragments = self.load_keys(self.sKeys[stage], row, quad)
        scale = memory.load(Float32, self.sKeys[stage] + TILE * INDEX_DIM + SCALE_BYTES * (row + 8 * (quad & 1)))
        dots = None
        for k, fragment in enumerate(wgmma.begin(fragments)):
            dots = wgmma.multiply("e4m3", fragment, queries, k * wgmma.STEP_BYTES, self.columns, dots)
        wgmma.commit()
        sync.arrive_for_warp(self.empty[stage])
        dots = wgmma.finish(dots or [])
        # Four lanes trade the quarters of two draft tokens, and each ends with one logit. An odd last token repeats.
        tokens = [min(token, self.tokens - 1) for token in range(2 * len(targets))]
        quarters = [quarter for token in tokens for quarter in self.sum_heads(dots, gates, token)]
        for (_, total), target in zip(sync.scatter_reduce(add, quarters, (1, 2)), targets, strict=True):
            logit = total * scale
            if self.dtype in _SHORT_FLOATS:
                memory.store_u16(target, ptx.pack(_SHORT_FLOATS[self.dtype], logit, logit))
            else:
                memory.store(target, logit)

    @cute.jit
    def score_run(
        self,
        mQ: cute.Tensor,
        mWeights: cute.Tensor,
        mOut: cute.Tensor,
        warp: Int32,
        request: Int32,
        first_tile: Int32,
        step: Int32,
        count: Int32,
    ) -> None:
        lane, scorer = sync.lane_index(), warp >> 2
        # With an odd number of draft tokens to share, both scorers write the middle one, to the same bits.
        token = scorer * (self.next_n - self.tokens)
        row = request * self.next_n + token
        skip = (step ^ scorer) & 1 if const_expr(self.take_turns) else Int32(0)
        weights = address(mWeights, row, 2 * (lane & 3))
        pairs = [memory.load_vector(Float32, weights + 4 * column, 2) for column in range(0, self.columns, 8)]
        self.stage_queries(address(mQ, request))
        gates = [0.5 * weight for pair in pairs for weight in pair]
        queries = wgmma.descriptor(self.sQ[token])
        position = first_tile * TILE + 16 * (warp & 3) + (lane >> 2) + 8 * (lane & 1)
        tokens = [cutlass.min(t + ((lane >> 1) & 1), self.tokens - 1) for t in range(0, self.tokens, 2)]
        targets = [address(mOut, row + t, position) for t in tokens]
        for i in cutlass.range(skip, count, SCORERS if self.take_turns else 1, unroll=1):
            offset = Int64(i * (TILE * mOut.element_type.width // 8))
            self.score_tile(gates, queries, step + i, warp, [target + offset for target in targets])


def build(heads: int, next_n: int, page_size: int, dtype: str) -> tuple[Any, ...]:
    out_type = {"float32": Float32, "bfloat16": cutlass.BFloat16, "float16": cutlass.Float16}[dtype]
    return (
        PagedLogits(heads, next_n, page_size, dtype),
        fake_tensor(cutlass.Float8E4M3FN, None, next_n, heads, INDEX_DIM, dense_dims=4, align=16),
        fake_tensor(cutlass.Uint8, None, page_size, 1, TOKEN_BYTES, align=16),
        fake_tensor(Float32, None, heads, dense_dims=2, align=16),
        fake_tensor(Int32, None, None, dense_dims=0),
        fake_tensor(Int32, None, None),
        fake_tensor(out_type, None, None),
        Int32(1),
        cutlass.Boolean(True),
    )
