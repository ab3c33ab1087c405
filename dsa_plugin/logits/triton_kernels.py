"""The portable logits kernel.

Keys are the rows of an MMA and one draft token's heads its columns. Every token has an MMA of its own, of one shape, so
its logits have the same bits however many tokens share the pass over the keys.

Operands are tuples of planes, and a score is the sum of the planes' products. With MXFP4 keys, plane `p` holds values
`p`, `p + 4`, ..., so that nibbles widen in place and never move between threads. Otherwise the planes are a
vector's halves. Both nibbles of every split8 code are read, in one pass, and multiplied with int8 queries exactly.
"""

import triton
import triton.language as tl

from dsa_plugin.formats import index_cache, mxfp4
from dsa_plugin.triton_common.device import advance, follow_previous_kernel, low_e4m3_as_bf16, widen_e4m3

_SCALE_BYTES = tl.constexpr(index_cache.SCALE_BYTES)
_PLANES = tl.constexpr(4)
_PLANE_BLOCK = tl.constexpr(mxfp4.BLOCK // 4)
_NAN_SCALE = tl.constexpr(mxfp4.NAN_SCALE)
# Under the largest scale, an MXFP4 value fits bf16 only once divided by this. Under the smallest it is still exact.
_HEADROOM = tl.constexpr(4.0)
# A warp's width, so that sums and scans over them need no barrier.
_REQUESTS_PER_STEP = tl.constexpr(32)


@triton.jit
def _mxfp4_planes(vectors: tl.tensor, scales: tl.tensor, dim: tl.constexpr) -> tl.tuple:
    """The bf16 values over `_HEADROOM` of the codes at `vectors` `[n]`, under the int32 `scales` `[n]`."""
    column = tl.arange(0, dim // _PLANES)[None, :]
    codes = tl.load(vectors.to(tl.pointer_type(tl.uint16))[:, None] + column)
    exponents = scales[:, None] >> (column // _PLANE_BLOCK * 8) & 255
    # The top mantissa bit turns zero into 2^-127, and infinity into NaN.
    factor_bits = exponents << 7 | tl.where((exponents == 0) | (exponents == _NAN_SCALE), 64, 0)
    factors = factor_bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    planes: tl.tuple = ()
    for plane in tl.static_range(_PLANES):
        # At the foot of a bf16's exponent, a code reads as its value over 2^126, subnormal or not.
        top = (codes << (12 - 4 * plane)).to(tl.int16, bitcast=True)
        small = (top >> 6 & ~0x7E3F).to(tl.bfloat16, bitcast=True)
        planes += (small * tl.full((), 2.0**126 / _HEADROOM, tl.bfloat16) * factors,)
    return planes


@triton.jit
def _e4m3_planes(vectors: tl.tensor, dim: tl.constexpr, has_fp8: tl.constexpr) -> tl.tuple:
    """The e4m3 `vectors` `[n]`, to go with `_mxfp4_planes`."""
    codes = tl.load(vectors.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, dim // _PLANES)[None, :])
    planes: tl.tuple = ()
    for plane in tl.static_range(_PLANES):
        planes += (low_e4m3_as_bf16(codes >> 8 * plane, has_fp8),)
    return planes


@triton.jit
def _half(vectors: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    return tl.load(vectors[:, None] + tl.arange(0, dim // 2)[None, :])


@triton.jit
def _byte_planes(vectors: tl.tensor, dim: tl.constexpr, is_int8: tl.constexpr, has_fp8: tl.constexpr) -> tl.tuple:
    """Two halves. Triton divides a lone MMA's columns among warps, which changes the order of the sum over heads."""
    planes: tl.tuple = ()
    for half in tl.static_range(2):
        codes = _half(vectors + half * (dim // 2), dim)
        if is_int8:
            planes += (codes.to(tl.int8, bitcast=True),)
        else:
            planes += (codes.to(tl.float8e4nv, bitcast=True) if has_fp8 else widen_e4m3(codes, has_fp8),)
    return planes


@triton.jit
def _split8_planes(high: tl.tensor, low: tl.tensor) -> tl.tuple:
    """The two int8 halves of keys, from their high and low nibbles."""
    return (high & 0xF0 | low >> 4).to(tl.int8, bitcast=True), (high << 4 | low & 0x0F).to(tl.int8, bitcast=True)


@triton.jit
def _query(
    q: tl.tensor,
    q_scales: tl.tensor,
    head: tl.tensor,
    dim: tl.constexpr,
    index_format: tl.constexpr,
    has_fp8: tl.constexpr,
) -> tl.tuple:
    """Heads are the columns. Transposed at the MMA, a query would be stored to shared memory again for each tile."""
    if q_scales is not None:
        planes = _mxfp4_planes(q + head * (dim // 2), tl.load(q_scales + head), dim)
    elif index_format == "mxfp4":
        planes = _e4m3_planes(q + head * dim, dim, has_fp8)
    else:
        planes = _byte_planes(q + head * dim, dim, index_format == "split8", has_fp8)
    return [plane.T for plane in planes]


@triton.jit
def _weighted_scores(keys: tl.tuple, query: tl.tuple, weights: tl.tensor) -> tl.tensor:
    scores = tl.dot(keys[0], query[0])
    for plane in tl.static_range(1, len(keys)):
        scores = tl.dot(keys[plane], query[plane], scores, out_dtype=scores.dtype)
    # A sum of int8 products is at most 2^21, which float32 holds exactly.
    return tl.sum(tl.maximum(scores.to(tl.float32), 0.0, propagate_nan=tl.PropagateNan.ALL) * weights[None, :], 1)


@triton.jit
def _longest_rows(
    lengths: tl.tensor, strides: tl.tuple, shape: tl.tuple, first_request: tl.tensor, capacity: tl.tensor
) -> tl.tensor:
    """Of a step's requests, and 0 past the batch."""
    request = first_request + tl.arange(0, _REQUESTS_PER_STEP)
    longest = tl.zeros_like(request)
    for column in tl.range(shape[1], loop_unroll_factor=1):
        stored = tl.load(lengths + request.to(tl.int64) * strides[0] + column * strides[1], request < shape[0], 0)
        longest = tl.maximum(longest, stored)
    return tl.minimum(longest, capacity)


@triton.jit(
    do_not_specialize=[
        *("batch", "length_columns", "request_stride", "token_stride"),
        *("table_stride", "capacity", "pages", "page_stride", "out_stride"),
    ],
    do_not_specialize_on_alignment=["lengths", "table"],
)
def dsa_paged_logits(
    out: tl.tensor,
    q: tl.tensor,
    q_scales: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    batch: tl.int32,
    length_columns: tl.int32,
    request_stride: tl.int64,
    token_stride: tl.int64,
    table_stride: tl.int64,
    capacity: tl.int32,
    pages: tl.int32,
    page_stride: tl.int64,
    out_stride: tl.int64,
    next_n: tl.constexpr,
    heads: tl.constexpr,
    padded_heads: tl.constexpr,
    dim: tl.constexpr,
    page_size: tl.constexpr,
    index_format: tl.constexpr,
    tile: tl.constexpr,
    stages: tl.constexpr,
    has_fp8: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """With the batch's tiles of keys laid end to end, each program scores an even share of them."""
    # Of a key's bytes, those that come before the page's scales.
    key_bytes: tl.constexpr = dim if index_format == "fp8" else dim // 2
    strides, shape = (request_stride, token_stride), (batch, length_columns)
    follow_previous_kernel(use_pdl)
    total = 0
    for step in range(0, batch, _REQUESTS_PER_STEP):
        total += tl.sum(tl.cdiv(_longest_rows(lengths, strides, shape, step, capacity), tile))
    # The share still to score, counted from the first tile of the step's requests.
    share, extra = total // tl.num_programs(0), total % tl.num_programs(0)
    first = share * tl.program_id(0) + tl.minimum(tl.program_id(0), extra)
    end = first + share + (tl.program_id(0) < extra)

    step = 0
    while first < end:
        longest = _longest_rows(lengths, strides, shape, step, capacity)
        tiles = tl.cdiv(longest, tile)
        through, step_tiles = tl.cumsum(tiles, 0), tl.sum(tiles)
        while first < tl.minimum(end, step_tiles):
            own = (through - tiles <= first) & (first < through)
            # One sum carries all three of the request's numbers.
            numbers = (through - tiles).to(tl.int64) << 32 | longest << 8 | tl.arange(0, _REQUESTS_PER_STEP)
            found = tl.sum(tl.where(own, numbers, 0))
            tiles_before, length, request = (found >> 32).to(tl.int32), found.to(tl.int32) >> 8, step + (found & 255)
            stop = tl.minimum(end - tiles_before, tl.cdiv(length, tile))

            queries: tl.tuple = ()
            gates: tl.tuple = ()
            for token in tl.static_range(next_n):
                # Padding repeats the last head, at no weight.
                column = tl.arange(0, padded_heads)
                head = (request * next_n + token) * heads + tl.minimum(column, heads - 1)
                queries += (_query(q, q_scales, head, dim, index_format, has_fp8),)
                gates += (tl.load(weights + head, column < heads, 0.0),)

            for index in tl.range(first - tiles_before, stop, num_stages=stages):
                position = index * tile + tl.arange(0, tile)
                # A key touches only its own logit, so past the length any key will do, and no load needs a mask.
                entry = tl.load(table + request * table_stride + tl.minimum(position, length - 1) // page_size)
                page = advance(cache, tl.minimum(tl.maximum(entry, 0), pages - 1), page_stride)
                codes = page + position % page_size * key_bytes
                scales = tl.load((page + page_size * key_bytes).to(tl.pointer_type(tl.int32)) + position % page_size)
                if index_format == "mxfp4":
                    keys = _mxfp4_planes(codes, scales, dim)
                    factor = _HEADROOM if q_scales is None else _HEADROOM * _HEADROOM
                else:
                    if index_format == "split8":
                        low_codes = codes + page_size * (key_bytes + _SCALE_BYTES)
                        keys = _split8_planes(_half(codes, dim), _half(low_codes, dim))
                    else:
                        keys = _byte_planes(codes, dim, False, has_fp8)
                    factor = scales.to(tl.float32, bitcast=True)
                for token in tl.static_range(next_n):
                    logits = _weighted_scores(keys, queries[token], gates[token]) * factor
                    # Rows are padded to whole tiles.
                    tl.store(advance(out, request * next_n + token, out_stride) + position, logits)
            first = tiles_before + stop
        first, end, step = first - step_tiles, end - step_tiles, step + _REQUESTS_PER_STEP
