"""The portable MLA kernels.

Latent values are tuples of planes: one for a 16-bit cache, and one for each scale group of an FP8 cache, so that scales
multiply scores and weights, not codes. Codes widen to float16, so queries and weights are scaled into its range.
"""

import triton
import triton.language as tl

from dsa_plugin.attention import triton_backend
from dsa_plugin.formats import kv_cache
from dsa_plugin.triton_common.device import advance, follow_previous_kernel, row_length, widen_e4m3_pairs

_LATENT_DIM = tl.constexpr(kv_cache.LATENT_DIM)
_ROPE_DIM = tl.constexpr(kv_cache.ROPE_DIM)
_SCALE_GROUPS = tl.constexpr(kv_cache.SCALE_GROUPS)
_SCALES_OFFSET = tl.constexpr(kv_cache.FP8_SCALES_OFFSET)
_ROPE_OFFSET = tl.constexpr(kv_cache.FP8_ROPE_OFFSET)
_RECORD = tl.constexpr(triton_backend.RECORD_FLOATS)
_MERGE_FLOATS = tl.constexpr(triton_backend.MERGE_FLOATS)
_PART_SIZES = tl.constexpr(triton_backend.merge_parts(triton_backend.MAX_SPLITS).bit_length())
# Its inverse is finite.
_LEAST_UNIT = tl.constexpr(2.0**-120)
# Finite, so that while there is no pick the weights are 0 and not NaN.
_NO_PEAK = tl.constexpr(-3e38)
_FP16_MAX = tl.constexpr(65504.0)


@triton.jit
def _load(vectors: tl.tensor, present: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return tl.load(vectors[:, None] + tl.arange(0, width)[None, :], present[:, None], 0)


@triton.jit
def _load_planes(vectors: tl.tensor, present: tl.tensor, count: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    planes: tl.tuple = ()
    for plane in tl.static_range(count):
        planes += (_load(vectors + plane * width, present, width),)
    return planes


@triton.jit
def _load_fp8_tokens(
    tokens: tl.tensor, present: tl.tensor, has_fp8: tl.constexpr, widen_once: tl.constexpr
) -> tl.tuple:
    """Planes of widened codes, their scales `[1, tokens]`, and the RoPE values."""
    # Triton would not prefetch single bytes, since the two products want them in different layouts.
    pairs = _load_planes(
        tokens.to(tl.pointer_type(tl.uint16)), present, _SCALE_GROUPS, _LATENT_DIM // _SCALE_GROUPS // 2
    )
    latent: tl.tuple = ()
    scales: tl.tuple = ()
    for plane in tl.static_range(_SCALE_GROUPS):
        scales += (tl.load((tokens + _SCALES_OFFSET).to(tl.pointer_type(tl.float32)) + plane, present, 0.0)[None, :],)
    rope = _load((tokens + _ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16)), present, _ROPE_DIM)
    for plane in tl.static_range(_SCALE_GROUPS):
        latent += (widen_e4m3_pairs(pairs[plane], has_fp8, widen_once),)
    return latent, scales, rope


@triton.jit
def _largest_magnitudes(planes: tl.tuple) -> tl.tensor:
    largest = tl.abs(planes[0].to(tl.float32))
    for plane in tl.static_range(1, len(planes)):
        largest = tl.maximum(largest, tl.abs(planes[plane].to(tl.float32)))
    return largest


@triton.jit
def _as_fp16(query: tl.tuple) -> tl.tuple:
    """The planes in float16, and each head's unit: the power of two that brings its largest value to 2^14."""
    largest = tl.max(_largest_magnitudes(query), 1)
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)[:, None]
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    planes: tl.tuple = ()
    for plane in tl.static_range(len(query)):
        planes += ((query[plane] * inverse).to(tl.float16),)
    return planes, (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _store_mean(outputs: tl.tensor, values: tl.tensor, total: tl.tensor, mask: tl.tensor) -> None:
    mean = values * tl.where(total == 0, 0.0, 1.0 / total)
    if outputs.dtype.element_ty == tl.float16:  # only rounding takes a mean of such values out of their range
        mean = tl.where(tl.abs(mean) > _FP16_MAX, tl.where(mean < 0, -_FP16_MAX, _FP16_MAX), mean)
    tl.store(outputs, mean, mask)


@triton.jit(
    do_not_specialize=[
        *("out_row_stride", "out_head_stride", "latent_row_stride", "latent_head_stride"),
        *("rope_row_stride", "rope_head_stride", "slot_stride", "index_stride", "slots", "k", "splits"),
        *("offset_stride", "request_stride", "token_stride", "length_columns", "next_n"),
    ],
    do_not_specialize_on_alignment=["indices", "lengths"],
)
def dsa_sparse_mla(
    out: tl.tensor,
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    cache: tl.tensor,
    indices: tl.tensor,
    lengths: tl.tensor,
    records: tl.tensor,
    out_row_stride: tl.int32,
    out_head_stride: tl.int32,
    latent_row_stride: tl.int32,
    latent_head_stride: tl.int32,
    rope_row_stride: tl.int32,
    rope_head_stride: tl.int32,
    slot_stride: tl.int32,
    offset_stride: tl.int32,
    request_stride: tl.int64,
    token_stride: tl.int64,
    length_columns: tl.int32,
    next_n: tl.int32,
    index_stride: tl.int64,
    slots: tl.int32,
    k: tl.int32,
    splits: tl.int32,
    log2_scale: tl.float32,
    heads: tl.constexpr,
    page_size: tl.constexpr,
    block_heads: tl.constexpr,
    tile: tl.constexpr,
    stages: tl.constexpr,
    has_fp8: tl.constexpr,
    widen_once: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """A program takes `block_heads` of a row's heads and one split of its picks. Neighbours share tokens in L2.

    With `lengths` it is dense: `indices` are each request's pages, and a row picks all the tokens that it sees.
    """
    fp8_cache: tl.constexpr = cache.dtype.element_ty == tl.uint8
    planes: tl.constexpr = _SCALE_GROUPS if fp8_cache else 1
    width: tl.constexpr = _LATENT_DIM // planes
    head_blocks: tl.constexpr = (heads + block_heads - 1) // block_heads
    head = tl.program_id(0) % head_blocks * block_heads + tl.arange(0, block_heads)
    split = tl.program_id(0) // head_blocks % splits
    row = (tl.program_id(0) // head_blocks // splits).to(tl.int64)
    real = head < heads
    follow_previous_kernel(use_pdl)
    if lengths is None:
        indices += row * index_stride
    else:
        indices += row // next_n * index_stride
        length = row_length(lengths, (request_stride, token_stride), length_columns, next_n, row.to(tl.int32))
        k = tl.minimum(tl.maximum(length, 0), k)
    tiles = tl.cdiv(k, tile)
    first, end = tiles * split // splits, tiles * (split + 1) // splits
    query = _load_planes(
        advance(advance(q_latent, row, latent_row_stride), head, latent_head_stride), real, planes, width
    )
    query_rope = _load(advance(advance(q_rope, row, rope_row_stride), head, rope_head_stride), real, _ROPE_DIM)
    if fp8_cache:
        query, query_unit = _as_fp16(query)

    peak, totals = tl.full((block_heads, 1), _NO_PEAK, tl.float32), tl.zeros((block_heads, tile), tl.float32)
    unit = tl.zeros_like(peak)
    values: tl.tuple = ()
    for _ in tl.static_range(planes):
        values += (tl.zeros((block_heads, width), tl.float32),)
    for index in tl.range(first, end, num_stages=stages):
        pick = index * tile + tl.arange(0, tile)
        slot = tl.load(indices + tl.minimum(pick, k - 1) // page_size)
        present = (pick < k) & (slot.to(tl.uint32) < slots.to(tl.uint32))
        token = advance(cache, slot, slot_stride)
        if page_size > 1:
            token = advance(token, pick % page_size, offset_stride)
        if fp8_cache:
            latent, scales, rope = _load_fp8_tokens(token, present, has_fp8, widen_once)
            scores = tl.dot(query[0], latent[0].T) * scales[0]
            for plane in tl.static_range(1, planes):
                scores = tl.fma(tl.dot(query[plane], latent[plane].T), scales[plane], scores)
            scores = tl.dot(query_rope, rope.T, scores * query_unit)
        else:
            latent, rope = _load_planes(token, present, planes, width), _load(token + _LATENT_DIM, present, _ROPE_DIM)
            scores = tl.dot(query_rope, rope.T)
            scores = tl.dot(query[0], latent[0].T, scores)
        scores = tl.where(present[None, :], scores * log2_scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        peak, totals = new_peak, tl.fma(totals, decay, weights)

        if fp8_cache:
            # Values are counted in a unit that keeps the largest scaled weight so far at 2^15.
            largest = tl.max(weights * _largest_magnitudes(scales), 1, keep_dims=True)
            decay *= unit
            unit = tl.maximum(tl.maximum(decay, _LEAST_UNIT), largest * 2.0**-15)
            inverse = 1.0 / unit
            weights, decay = weights * inverse, decay * inverse
        sums: tl.tuple = ()
        for plane in tl.static_range(planes):
            scaled = weights * scales[plane] if fp8_cache else weights
            sums += (tl.dot(scaled.to(latent[plane].dtype), latent[plane], values[plane] * decay),)
        values = sums

    total, stored, column = tl.sum(totals, 1, keep_dims=True), real[:, None], tl.arange(0, width)[None, :]
    if splits == 1:
        outputs = advance(advance(out, row, out_row_stride), head, out_head_stride)[:, None] + column
        for plane in tl.static_range(planes):
            _store_mean(outputs + plane * width, values[plane] * unit if fp8_cache else values[plane], total, stored)
    else:
        record = (records + ((row * heads + head) * splits + split) * _RECORD)[:, None]
        for plane in tl.static_range(planes):
            tl.store(record + plane * width + column, values[plane] * unit if fp8_cache else values[plane], stored)
        tl.store(record + _LATENT_DIM, peak, stored)
        tl.store(record + _LATENT_DIM + 1, total, stored)


@triton.jit
def _merge(output: tl.tensor, records: tl.tensor, splits: tl.tensor, width: tl.constexpr) -> None:
    """A program's `width` columns of every split are all loaded at once."""
    split = tl.arange(0, _MERGE_FLOATS // width)[:, None]
    column = tl.program_id(0) % (_LATENT_DIM // width) * width + tl.arange(0, width)
    record = records + split * _RECORD
    peaks = tl.load(record + _LATENT_DIM, split < splits, _NO_PEAK)
    totals = tl.load(record + _LATENT_DIM + 1, split < splits, 0.0)
    values = tl.load(record + column[None, :], split < splits, 0.0)
    decay = tl.exp2(peaks - tl.max(peaks, 0)[None, :])
    _store_mean(output + column, tl.sum(values * decay, 0), tl.sum(totals * decay, 0), None)


@triton.jit(do_not_specialize=["row_stride", "head_stride", "splits", "parts"])
def dsa_merge_splits(
    out: tl.tensor,
    records: tl.tensor,
    row_stride: tl.int32,
    head_stride: tl.int32,
    splits: tl.int32,
    parts: tl.int32,
    heads: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """A program takes one of the `parts` of a head's output, which are a power of two."""
    row_and_head = tl.program_id(0) // parts
    records += row_and_head.to(tl.int64) * splits * _RECORD
    output = advance(advance(out, row_and_head // heads, row_stride), row_and_head % heads, head_stride)
    follow_previous_kernel(use_pdl)
    for bits in tl.static_range(_PART_SIZES):
        if parts == 1 << bits:
            _merge(output, records, splits, _LATENT_DIM >> bits)
