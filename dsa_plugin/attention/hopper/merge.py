"""Merges the splits of sparse MLA. As a kernel of its own it never waits for a block that is not resident."""

import math
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsa_plugin.attention.hopper import MAX_SPLITS, RECORD_BYTES, SPLITS_PER_THREAD
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.memory import address
from dsa_plugin.cute.sync import WARP
from dsa_plugin.formats.kv_cache import LATENT_DIM

THREADS = LATENT_DIM // 8
assert MAX_SPLITS <= WARP, "a lane weighs each split"


class Merge:
    """A thread sums eight dimensions over up to eight splits. With more, `teams` lanes and blocks share a head."""

    def __init__(self, teams: int) -> None:
        self.teams = teams

    @cute.jit
    def __call__(
        self,
        mPartials: cute.Tensor,
        mOut: cute.Tensor,
        splits: Int32,
        blocks_per_sm: Int32,
        use_pdl: cutlass.Boolean,
        stream: Any,
    ) -> None:
        self.dsa_merge_splits(mPartials, mOut, splits).launch(
            grid=(mOut.shape[0] * mOut.shape[1], self.teams, 1),
            block=(THREADS, 1, 1),
            # Unused. Without it, dependent launch piles all blocks onto the few SMs that are free first.
            smem=ptx.divide(memory.SHARED_LIMIT, blocks_per_sm) - 1024,
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            use_pdl=use_pdl,
            stream=stream,
        )

    @cute.kernel
    def dsa_merge_splits(self, mPartials: cute.Tensor, mOut: cute.Tensor, splits: Int32) -> None:
        self.merge(mPartials, mOut, splits)

    def merge(self, mPartials: cute.Tensor, mOut: cute.Tensor, splits: Int32) -> None:
        index, part, _ = cute.arch.block_idx()
        row, lane, team_lanes = ptx.divide(index, mOut.shape[1]), sync.lane_index(), WARP // self.teams
        head, team = index - row * mOut.shape[1], ptx.divide(lane, team_lanes)
        vector = ((part * THREADS + sync.thread_index()) >> 5) * team_lanes + (lane & (team_lanes - 1))
        records = address(mPartials, row, head)
        mine = [team + self.teams * i for i in range(SPLITS_PER_THREAD)]

        def read(split: Int32, kind: type, offset: Any) -> list[Any]:
            return memory.load_vector_if(split < splits, kind, records + Int64(split * RECORD_BYTES + offset), 4)

        target = address(mOut, row, head, 64 * (vector >> 3) + 2 * (vector & 7))
        sync.await_earlier_kernels()
        peak, total, unit, _ = read(lane, Float32, 2 * LATENT_DIM)
        packed = [read(split, Int32, 16 * vector) for split in mine]
        partials = [[value for pair in pairs for value in ptx.unpack_f16(pair)] for pairs in packed]
        peak = ptx.where(lane < splits, peak, -math.inf)
        weight = ptx.exp2(peak - ptx.from_order_key(sync.warp_reduce("max.s32", ptx.order_key(peak))))
        total = sync.butterfly(add, weight * total, (1, 2, 4, 8, 16))
        inverse = ptx.where(total == 0, Float32(0), ptx.reciprocal(total))
        weights = [cute.arch.shuffle_sync(weight * unit, split) for split in mine]
        other_teams = [distance for distance in (8, 16) if distance >= team_lanes]
        sums = []
        for values in zip(*partials, strict=True):
            own = ptx.tree(add, [w * value for w, value in zip(weights, values, strict=True)])
            sums.append(sync.butterfly(add, own, other_teams) * inverse)
        for i in range(0, len(sums), 2):
            memory.store_if(team == 0, target + 16 * i, ptx.pack("bf16", *sums[i : i + 2]))


def build(teams: int) -> tuple[Any, ...]:
    return (
        Merge(teams),
        fake_tensor(cutlass.Uint8, None, None, None, align=16),
        fake_tensor(cutlass.BFloat16, None, None, LATENT_DIM, align=16),
        Int32(1),
        Int32(1),
        cutlass.Boolean(True),
    )
