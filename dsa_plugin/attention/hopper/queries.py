"""Brings a block's queries into shared memory as the B operand. The value warps do it while the first tile arrives."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_plugin.attention.hopper.block import MATH_THREADS, VALUE_THREADS, Barrier, Block, Work
from dsa_plugin.attention.hopper.tokens import TOP_EXPONENT, share_exponent, to_f16_range
from dsa_plugin.cute import memory, ptx, sync, wgmma
from dsa_plugin.cute.memory import address
from dsa_plugin.formats.kv_cache import LATENT_DIM, ROPE_DIM


def query_unit(block: Block) -> Float32:
    """For FP8 tokens the queries are f16, divided by this power of two. All within 2^31 of the largest are exact."""
    if not block.tokens.scaled:
        return Float32(1)
    return ptx.power_of_two(memory.load(Int32, block.sQueryExponent[0]) - TOP_EXPONENT)


def _largest_exponent(pairs: list[Int32]) -> Int32:
    """A head with an infinity or a NaN is lost anyway, and must not flush the others to zero."""
    largest = ptx.tree(lambda a, b: ptx.compute("max.xorsign.abs.bf16x2 $0, $1, $2;", Int32, a, b), pairs)
    exponent = cutlass.max((largest >> 7) & 255, (largest >> 23) & 255)
    return ptx.where(exponent == 255, 0, exponent)


def _to_f16(pair: Int32, factor: Float32) -> Int32:
    return ptx.pack("f16", *(value * factor for value in ptx.unpack_bf16(pair)))


def stage_queries(block: Block, work: Work, mLatent: cute.Tensor, mRope: cute.Tensor, warp: Int32) -> None:
    """A warp takes a head at a time; heads past the last repeat it. Both tensors may be the whole query."""
    lane = sync.lane_index()
    places = [warp + first for first in range(0, block.heads, 8)]
    heads = [cutlass.min(work.first_head + place, mLatent.shape[1] - 1) for place in places]
    starts = [address(mLatent, work.row, head, 8 * lane) for head in heads]
    latents = [memory.load_vector(Int32, start) + memory.load_vector(Int32, start + LATENT_DIM) for start in starts]
    ropes = [memory.load(Int32, address(mRope, work.row, head, mRope.shape[2] - ROPE_DIM + 2 * lane)) for head in heads]
    if block.tokens.scaled:
        exponents = [_largest_exponent(pairs) for pairs in latents]
        if work.common_tokens is not None:  # a head that sees no token is padding, and may hold anything
            limits = [memory.load(Int32, block.sLimits[place]) for place in places]
            exponents = [ptx.where(limit > 0, exponent, 0) for limit, exponent in zip(limits, exponents, strict=True)]
        share_exponent(block.sQueryExponent[0], ptx.tree(cutlass.max, exponents))
        sync.sync_group(Barrier.QUERY_RANGE, VALUE_THREADS)
        factor = to_f16_range(block.sQueryExponent[0])
        latents = [[_to_f16(pair, factor) for pair in pairs] for pairs in latents]
        ropes = [ptx.multiply_pairs("bf16", pair, ptx.pack("bf16", factor, factor)) for pair in ropes]
    for place, pairs, rope in zip(places, latents, ropes, strict=True):
        for half in (0, 1):
            row, words = block.sQ[4 * half + (lane >> 3)], pairs[4 * half :][:4]
            if block.tokens.scaled:  # in the order of `Fp8Tokens.keys`
                for odd in (0, 1):
                    memory.store(row + wgmma.swizzled(place, (lane & 6) + odd) + 8 * (lane & 1), *words[odd::2])
            else:
                memory.store(row + wgmma.swizzled(place, lane & 7), *words)
        memory.store(block.sQ[LATENT_DIM // 64] + wgmma.swizzled(place, lane >> 2) + 4 * (lane & 3), rope)
    memory.publish_to_async_proxy()
    sync.signal_group(Barrier.QUERIES, MATH_THREADS)
