"""Merges the splits of a row. As a kernel of its own it never waits for a block that is not resident."""

import math
from collections.abc import Callable
from operator import add
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsa_plugin.attention.hopper import MAX_SPLITS, RECORD_BYTES, SPLITS_PER_THREAD
from dsa_plugin.attention.hopper.outputs import inverse_or_zero, pack_outputs
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.memory import address
from dsa_plugin.cute.sync import WARP
from dsa_plugin.formats.kv_cache import LATENT_DIM

THREADS = LATENT_DIM // 8
assert MAX_SPLITS <= WARP, "a lane weighs each split"


class Share(NamedTuple):
    """A thread's part: eight dimensions of a head, over every `teams`-th split."""

    row: Int32
    head: Int32
    team: Int32
    vector: Int32
    splits: list[Int32]


class Mean(NamedTuple):
    """Of some tokens' values. Their weights add up to `total` times 2^`peak`."""

    peak: Float32
    total: Float32
    values: list[Float32]


class Merger:
    """A thread sums eight dimensions over up to eight splits. With more, `teams` lanes and blocks share a head."""

    def __init__(self, teams: int) -> None:
        self.teams, self.team_lanes = teams, WARP // teams

    def launch_options(self, blocks: Int32, blocks_per_sm: Int32) -> dict[str, Any]:
        return {
            "grid": (blocks, self.teams, 1),
            "block": (THREADS, 1, 1),
            # Unused. Without it, dependent launch piles all blocks onto the few SMs that are free first.
            "smem": ptx.divide(memory.SHARED_LIMIT, blocks_per_sm) - 1024,
            "min_blocks_per_mp": 1,
            "preferred_smem_carveout": 100,
        }

    def own_share(self, mOut: cute.Tensor, index: Int32) -> Share:
        """`index` counts the heads of all rows."""
        row, part, lane = ptx.divide(index, mOut.shape[1]), cute.arch.block_idx()[1], sync.lane_index()
        head, team = index - row * mOut.shape[1], ptx.divide(lane, self.team_lanes)
        vector = ((part * THREADS + sync.thread_index()) >> 5) * self.team_lanes + (lane & (self.team_lanes - 1))
        return Share(row, head, team, vector, [team + self.teams * i for i in range(SPLITS_PER_THREAD)])

    def average(self, share: Share, place: Callable[[Int32, Any], Int64], splits: Int32) -> Mean:
        """`place` gives the address of a byte in a split's record."""
        lane = sync.lane_index()

        def read(split: Int32, kind: type, offset: Any) -> list[Any]:
            return memory.load_vector_if(split < splits, kind, place(split, offset), 4)

        peak, total, unit, _ = read(lane, Float32, 2 * LATENT_DIM)
        packed = [read(split, Int32, 16 * share.vector) for split in share.splits]
        partials = [[value for pair in pairs for value in ptx.unpack_f16(pair)] for pairs in packed]
        peak = ptx.where(lane < splits, peak, -math.inf)
        highest = ptx.from_order_key(sync.warp_reduce("max.s32", ptx.order_key(peak)))
        weight = ptx.exp2(peak - highest)
        total = sync.butterfly(add, weight * total, (1, 2, 4, 8, 16))
        inverse = inverse_or_zero(total)
        weights = [cute.arch.shuffle_sync(weight * unit, split) for split in share.splits]
        other_teams = [distance for distance in (8, 16) if distance >= self.team_lanes]
        sums = []
        for values in zip(*partials, strict=True):
            own = ptx.tree(add, [w * value for w, value in zip(weights, values, strict=True)])
            sums.append(sync.butterfly(add, own, other_teams) * inverse)
        return Mean(highest, total, sums)

    def target(self, share: Share, mOut: cute.Tensor) -> Int64:
        return address(mOut, share.row, share.head, 64 * (share.vector >> 3) + 2 * (share.vector & 7))

    def write(self, share: Share, values: list[Float32], mOut: cute.Tensor, target: Int64) -> None:
        for i in range(0, len(values), 2):
            memory.store_if(share.team == 0, target + 16 * i, pack_outputs(mOut, *values[i : i + 2]))


class SparseMerge(Merger):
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
        options = self.launch_options(mOut.shape[0] * mOut.shape[1], blocks_per_sm)
        self.dsa_merge_splits(mPartials, mOut, splits).launch(**options, use_pdl=use_pdl, stream=stream)

    @cute.kernel
    def dsa_merge_splits(self, mPartials: cute.Tensor, mOut: cute.Tensor, splits: Int32) -> None:
        share = self.own_share(mOut, cute.arch.block_idx()[0])
        records, target = address(mPartials, share.row, share.head), self.target(share, mOut)
        sync.await_earlier_kernels()
        mean = self.average(share, lambda split, byte: records + Int64(split * RECORD_BYTES + byte), splits)
        self.write(share, mean.values, mOut, target)


def build(teams: int) -> tuple[Any, ...]:
    return (
        SparseMerge(teams),
        fake_tensor(cutlass.Uint8, None, None, None, align=16),
        fake_tensor(cutlass.BFloat16, None, None, LATENT_DIM, align=16),
        Int32(1),
        Int32(1),
        cutlass.Boolean(True),
    )
