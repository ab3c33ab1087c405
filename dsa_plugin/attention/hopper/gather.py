"""Brings tiles into the ring. A missing token becomes zeros, since a weight of zero would not cancel a stale NaN."""

from typing import Protocol, runtime_checkable

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.attention.hopper.block import PANEL_BYTES, Barrier, Block, Work
from dsa_plugin.cute import memory, ptx, sync, wgmma


@runtime_checkable
class Source(Protocol):
    """Where a row's tokens are. A position may lie past the row's end."""

    def entry(self, position: Int32) -> Int32:
        """The one word that the others need from memory. It is fetched a tile ahead."""

    def has(self, position: Int32, entry: Int32) -> Boolean: ...

    def address(self, position: Int32, entry: Int32) -> Int64: ...


@runtime_checkable
class TileSource(Source, Protocol):
    """All of a tile's tokens have one entry, and they are there if the last one is."""

    def copy_tile(self, target: Int32, position: Int32, entry: Int32, barrier: Int32, policy: Int64) -> None: ...


@cute.jit
def gather(block: cutlass.Constexpr, work: Work, source: Source, policy: Int64) -> None:
    """A warpgroup's role: one bulk copy for each picked token."""
    warp, lane = sync.warp_index() & 3, sync.lane_index()
    token = 16 * warp + (lane & 15)
    entry = source.entry(work.first_tile * TILE + token)
    for tile in cutlass.range(work.tiles, unroll=1):
        upcoming = source.entry((work.first_tile + (tile + 1)) * TILE + token)
        stage, phase = sync.ring_place(tile, block.stages)
        target = block.sTokens[stage] + token * block.tokens.pitch
        position = (work.first_tile + tile) * TILE + token
        picked = source.has(position, entry)
        mask = sync.ballot(picked) & 0xFFFF
        if cutlass.const_expr(block.queries_in_ring):  # noqa: SIM102 (only the outer test is made while compiling)
            if tile == block.stages - 1:
                sync.sync_group(Barrier.QUERIES_HELD, 2 * sync.WARPGROUP)
        sync.await_phase(block.empty[stage], phase - 1)
        if ~picked:
            for byte in cutlass.range(lane & 16, block.tokens.size, 32, unroll=1):
                memory.store(target + byte, 0, 0, 0, 0)
            memory.publish_to_async_proxy()
        cute.arch.sync_warp()
        if lane == 0:
            memory.store(block.sPicked[stage] + 4 * warp, mask)
            sync.expect_bytes(block.full[stage], ptx.popcount(mask) * block.tokens.size)
        if picked & (lane < 16):
            memory.bulk_copy(target, source.address(position, entry), block.tokens.size, block.full[stage], policy)
        entry = upcoming


def own_position(work: Work, tile: Int32 | int, warp: Int32) -> Int32:
    """For `fill_stage`, in which each of the eight value warps has eight tokens."""
    return (work.first_tile + tile) * TILE + 8 * warp + (sync.lane_index() & 7)


def _copy_vectors(
    block: Block, stage: Int32, position: Int32, warp: Int32, source: Source, entry: Int32, policy: Int64
) -> None:
    """A bulk copy cannot swizzle, so eight lanes copy each token's row of a panel."""
    lane, mask, start = sync.lane_index(), sync.ballot(source.has(position, entry)), source.address(position, entry)
    for half in (0, 1):
        owner = 4 * half + (lane >> 3)
        origin = cute.arch.shuffle_sync(start, owner) + Int64(16 * (lane & 7))
        target = block.sTokens[stage] + wgmma.swizzled(8 * warp + owner, lane & 7)
        for panel in range(block.tokens.size // wgmma.ROW_BYTES):
            at = target + panel * PANEL_BYTES
            memory.async_copy_vector(at, origin + panel * wgmma.ROW_BYTES, (mask >> owner) & 1, policy)
    memory.store_u8(block.sPicked[stage] + warp, mask)
    memory.count_async_copies(block.full[stage])
    sync.arrive_for_warp(block.full[stage])


@cute.jit
def _copy_tile(
    block: cutlass.Constexpr, stage: Int32, first: Int32, warp: Int32, source: TileSource, entry: Int32, policy: Int64
) -> None:
    memory.store_u8(block.sPicked[stage] + warp, Int32(0xFF))
    if warp == 0:
        if sync.lane_index() == 0:
            sync.expect_bytes(block.full[stage], TILE * block.tokens.size)
        source.copy_tile(block.sTokens[stage], first, entry, block.full[stage], policy)
    else:
        sync.arrive_for_warp(block.full[stage])


@cute.jit
def fill_stage(
    block: cutlass.Constexpr, work: Work, tile: Int32, warp: Int32, source: Source, entry: Int32, policy: Int64
) -> None:
    """For a wide block."""
    if tile < work.tiles:
        stage, _ = sync.ring_place(tile, block.stages)
        first, position = (work.first_tile + tile) * TILE, own_position(work, tile, warp)
        if cutlass.const_expr(not isinstance(source, TileSource)):
            _copy_vectors(block, stage, position, warp, source, entry, policy)
        elif source.has(first + TILE - 1, entry):
            _copy_tile(block, stage, first, warp, source, entry, policy)
        else:
            _copy_vectors(block, stage, position, warp, source, entry, policy)
