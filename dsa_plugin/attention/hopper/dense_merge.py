"""Merges a dense request's splits, of which there may be any number. A single one has written the result already."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.attention.hopper import SPLITS_PER_THREAD
from dsa_plugin.attention.hopper.block import NO_PEAK
from dsa_plugin.attention.hopper.merge import Mean, Merger, Share
from dsa_plugin.attention.hopper.outputs import inverse_or_zero
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.memory import address
from dsa_plugin.formats.kv_cache import LATENT_DIM


def _joined(a: Mean, b: Mean) -> Mean:
    peak = ptx.fmax(a.peak, b.peak)
    weight_a, weight_b = (mean.total * ptx.exp2(mean.peak - peak) for mean in (a, b))
    inverse = inverse_or_zero(weight_a + weight_b)
    share_a, share_b = weight_a * inverse, weight_b * inverse
    return Mean(peak, weight_a + weight_b, [share_a * x + share_b * y for x, y in zip(a.values, b.values, strict=True)])


class DenseMerge(Merger):
    @cute.jit
    def __call__(
        self,
        mPartials: cute.Tensor,
        mFirsts: cute.Tensor,
        mOut: cute.Tensor,
        blocks: Int32,
        blocks_per_sm: Int32,
        use_pdl: Boolean,
        stream: Any,
    ) -> None:
        options = self.launch_options(blocks, blocks_per_sm)
        self.dsa_merge_dense_splits(mPartials, mFirsts, mOut).launch(**options, use_pdl=use_pdl, stream=stream)

    def average_from(self, share: Share, mPartials: cute.Tensor, first: Int32, end: Int32) -> Mean:
        def place(split: Int32, byte: Any) -> Int64:
            return address(mPartials, first + split, share.head, byte)

        return self.average(share, place, cutlass.min(end - first, self.teams * SPLITS_PER_THREAD))

    @cute.kernel
    def dsa_merge_dense_splits(self, mPartials: cute.Tensor, mFirsts: cute.Tensor, mOut: cute.Tensor) -> None:
        """A lane looks up each of the block's heads. They lie far apart, so that blocks share a long request."""
        own = cute.arch.block_idx()[0] + sync.lane_index() * cute.arch.grid_dim()[0]
        row = ptx.divide(own, mOut.shape[1])
        sync.await_earlier_kernels()
        bounds = [memory.load_vector_if(row < mOut.shape[0], Int32, address(mFirsts, row + i), 1, i)[0] for i in (0, 1)]
        pending = sync.ballot(bounds[1] - bounds[0] != 1)
        while pending != 0:
            lane = ptx.top_bit(pending)
            index, first, end = (cute.arch.shuffle_sync(value, lane) for value in (own, *bounds))
            share = self.own_share(mOut, index)
            mean = Mean(Float32(NO_PEAK), Float32(0), [Float32(0)] * 8)
            for start in cutlass.range(first, end, self.teams * SPLITS_PER_THREAD, unroll=1):
                mean = _joined(mean, self.average_from(share, mPartials, start, end))
            self.write(share, mean.values, mOut, self.target(share, mOut))
            pending ^= 1 << lane


def build(teams: int, fp16: bool) -> tuple[Any, ...]:
    return (
        DenseMerge(teams),
        fake_tensor(cutlass.Uint8, None, None, None, align=16),
        fake_tensor(Int32, None),
        fake_tensor(cutlass.Float16 if fp16 else cutlass.BFloat16, None, None, LATENT_DIM, align=16),
        Int32(1),
        Int32(1),
        Boolean(True),
    )
