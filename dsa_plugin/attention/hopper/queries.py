"""Brings a block's queries into shared memory as the B operand. The value warps do it while the first tile arrives."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_plugin.attention.hopper.block import MATH_THREADS, VALUE_THREADS, Barrier, Block, Work
from dsa_plugin.attention.hopper.tokens import MIN_EXPONENT
from dsa_plugin.cute import memory, ptx, sync, wgmma
from dsa_plugin.cute.memory import address
from dsa_plugin.formats.kv_cache import LATENT_DIM

# For FP8 tokens the queries are f16, times a power of two that puts the largest in [2^14, 2^15). That is exact for all
# within 2^31 of it.
_TOP_EXPONENT = 14


def query_unit(block: Block) -> Float32:
    """What the staged queries were divided by."""
    if not block.tokens.scaled:
        return Float32(1)
    return ptx.power_of_two(memory.load(Int32, block.sQueryExponent[0]) - _TOP_EXPONENT)


def _largest_exponent(pairs: list[Int32]) -> Int32:
    """A head with an infinity or a NaN is lost anyway, and must not flush the others to zero."""
    largest = ptx.tree(lambda a, b: ptx.compute("max.xorsign.abs.bf16x2 $0, $1, $2;", Int32, a, b), pairs)
    exponent = cutlass.max((largest >> 7) & 255, (largest >> 23) & 255)
    return ptx.where(exponent == 255, 0, exponent)


def _to_f16(pair: Int32, factor: Float32) -> Int32:
    return ptx.pack("f16", *(value * factor for value in ptx.unpack_bf16(pair)))


def stage_queries(block: Block, work: Work, mLatent: cute.Tensor, mRope: cute.Tensor, warp: Int32) -> None:
    """A warp takes a head at a time, and a lane 16 dimensions. Heads past the last repeat it."""
    lane = sync.lane_index()
    places = [warp + first for first in range(0, block.heads, 8)]
    heads = [cutlass.min(work.first_head + place, mLatent.shape[1] - 1) for place in places]
    starts = [address(mLatent, work.row, head, 16 * lane) for head in heads]
    latents = [memory.load_vector(Int32, start) + memory.load_vector(Int32, start + 16) for start in starts]
    ropes = [memory.load(Int32, address(mRope, work.row, head, 2 * lane)) for head in heads]
    if block.tokens.scaled:
        exponent = ptx.tree(cutlass.max, [Int32(MIN_EXPONENT), *map(_largest_exponent, latents)])
        memory.reduce_shared("max.s32", block.sQueryExponent[0], sync.warp_reduce("max.s32", exponent), lane == 0)
        sync.sync_group(Barrier.QUERY_RANGE, VALUE_THREADS)
        factor = ptx.power_of_two(254 + _TOP_EXPONENT - memory.load(Int32, block.sQueryExponent[0]))
        latents = [[_to_f16(pair, factor) for pair in pairs[::2] + pairs[1::2]] for pairs in latents]
        ropes = [ptx.multiply_pairs("bf16", pair, ptx.pack("bf16", factor, factor)) for pair in ropes]
    for place, pairs, rope in zip(places, latents, ropes, strict=True):
        for half in (0, 1):
            memory.store(block.sQ[lane >> 2] + wgmma.swizzled(place, 2 * (lane & 3) + half), *pairs[4 * half :][:4])
        memory.store(block.sQ[LATENT_DIM // 64] + wgmma.swizzled(place, lane >> 2) + 4 * (lane & 3), rope)
    memory.publish_to_async_proxy()
    sync.signal_group(Barrier.QUERIES, MATH_THREADS)
