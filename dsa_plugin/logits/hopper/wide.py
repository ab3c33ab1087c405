"""Scores again the MXFP4 keys and queries whose blocks differ too much to share e4m3's range.

Any block times its scale is exact in bf16, so this uses a warp's bf16 MMA. It is several times slower, and only
vectors that skipped the Hadamard transform can need it.
"""

from operator import add

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.memory import address
from dsa_plugin.logits.hopper import mxfp4, queries
from dsa_plugin.logits.hopper.keys import Mxfp4Keys, fragments_of
from dsa_plugin.logits.hopper.queries import BLOCKS, CHUNK_BYTES, Heads
from dsa_plugin.logits.hopper.share import pages_at


def _as_bf16(e4m3: list[Int32], factor: Float32 | float) -> list[Int32]:
    pairs = [ptx.unpack_f16(pair) for word in e4m3 for pair in ptx.widen_e4m3(word)]
    return [ptx.pack("bf16", low * factor, high * factor) for low, high in pairs]


def _exact(codes: list[Int32], scales: Int32) -> list[Int32]:
    """Of this lane's block."""
    scale = mxfp4.scale_value(mxfp4.block_scale(scales, sync.lane_index() & 3))
    return _as_bf16(mxfp4.widen(codes, 0), scale * (1 / mxfp4.GAIN))


def _eight_heads(fragments: list[list[Int32]], heads: Heads, first: Int32) -> list[Float32]:
    """This lane's terms of the sum over heads, for each of its two keys."""
    block = BLOCKS * first + sync.lane_index()
    if heads.scales is None:
        halves = [heads.codes + Int64(CHUNK_BYTES * (2 * block + half)) for half in (0, 1)]
        query = _as_bf16([word for half in halves for word in memory.load_vector(Int32, half)], 1.0)
    else:
        query = _exact(*queries.load_block(heads, block))
    dots = [Float32(0)] * 4
    for step, fragment in enumerate(fragments):
        dots = ptx.warp_multiply("bf16", fragment, query[2 * step : 2 * step + 2], dots)
    weights = queries.load_columns(Float32, heads.weights + Int64(4 * first), 8)
    terms = [0.5 * weights[i % 2] * (dot + ptx.fabs(dot)) for i, dot in enumerate(dots)]
    return [terms[0] + terms[1], terms[2] + terms[3]]


@cute.jit
def score_again(
    mCache: cute.Tensor,
    mTable: cute.Tensor,
    mOut: cute.Tensor,
    heads: Heads,
    request: Int32,
    table_row: Int32,
    position: Int32,
    wide_tokens: Int32,
    first_token: Int32,
    tokens: cutlass.Constexpr,
    next_n: cutlass.Constexpr,
    head_count: cutlass.Constexpr,
) -> None:
    """A warp's 16 keys, of which this lane has the logit at `position`.

    Only a wide key's or query's logits are replaced, so that no logit's bits depend on its neighbours.
    """
    lane, page_size = sync.lane_index(), mCache.shape[1]
    page = address(mCache, *pages_at(mCache, mTable, table_row, [ptx.divide(position, page_size)]))
    offset = position & (page_size - 1) & ~8
    upper = Mxfp4Keys.load_block(page, page_size, offset, lane & 3)
    lower = Mxfp4Keys.load_block(page, page_size, offset + 8, lane & 3)
    wide_key = mxfp4.is_wide(ptx.where(lane & 1, lower[1], upper[1]))
    if (sync.ballot(wide_key) | wide_tokens) != 0:
        fragments = fragments_of(_exact(*upper), _exact(*lower))
        for token in cutlass.range(first_token, first_token + tokens, unroll=1):
            upper_sum, lower_sum = Float32(0), Float32(0)
            for head in cutlass.range(token * head_count, (token + 1) * head_count, 8, unroll=1):
                terms = _eight_heads(fragments, heads, head)
                upper_sum, lower_sum = upper_sum + terms[0], lower_sum + terms[1]
            logit = sync.scatter_reduce(add, [upper_sum, lower_sum], (1, 2))[0][1]
            if wide_key | ((wide_tokens >> (token - first_token)) & 1 != 0):
                target = address(mOut, request * next_n + token, position)
                memory.store_float(mOut.element_type, target, logit)
