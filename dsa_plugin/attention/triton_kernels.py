"""The portable MLA kernels.

Both products are batched over four slices of a token, a warp each: one scale group of the latent values, with a quarter
of the RoPE values. So no warp holds another's queries or outputs, and FP8 scales multiply scores and weights, not
codes. Codes widen to bf16, whose range is float32's.
"""

import triton
import triton.language as tl

from dsa_plugin.attention import triton_backend
from dsa_plugin.formats import kv_cache
from dsa_plugin.triton_common.device import advance, follow_previous_kernel, low_e4m3_as_bf16, row_length

_LATENT_DIM = tl.constexpr(kv_cache.LATENT_DIM)
_GROUP = tl.constexpr(kv_cache.SCALE_GROUP)
_SLICES = tl.constexpr(kv_cache.SCALE_GROUPS)
_ROPE_SLICE = tl.constexpr(kv_cache.ROPE_DIM // kv_cache.SCALE_GROUPS)
_SCALES_OFFSET = tl.constexpr(kv_cache.FP8_SCALES_OFFSET)
_ROPE_OFFSET = tl.constexpr(kv_cache.FP8_ROPE_OFFSET)
_RECORD = tl.constexpr(triton_backend.RECORD_FLOATS)
_MAX_SPLITS = tl.constexpr(triton_backend.MAX_SPLITS)
_SPLITS_PER_STEP = tl.constexpr(16)
# Finite, so that while there is no pick the weights are 0 and not NaN.
_NO_PEAK = tl.constexpr(-3e38)
_FP16_MAX = tl.constexpr(65504.0)


@triton.jit
def _sliced(vectors: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """From pointers `[n]` to those of their values, `[slices, n, width]`."""
    return vectors[None, :, None] + (tl.arange(0, _SLICES)[:, None, None] * width + tl.arange(0, width)[None, None, :])


@triton.jit
def _load_sliced(vectors: tl.tensor, present: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return tl.load(_sliced(vectors, width), present[None, :, None], 0)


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
    out_row_stride: tl.int64,
    out_head_stride: tl.int64,
    latent_row_stride: tl.int64,
    latent_head_stride: tl.int64,
    rope_row_stride: tl.int64,
    rope_head_stride: tl.int64,
    slot_stride: tl.int64,
    offset_stride: tl.int64,
    request_stride: tl.int64,
    token_stride: tl.int64,
    length_columns: tl.int32,
    next_n: tl.int32,
    index_stride: tl.int64,
    slots: tl.int64,
    k: tl.int32,
    splits: tl.int32,
    log2_scale: tl.float32,
    heads: tl.constexpr,
    page_size: tl.constexpr,
    block_heads: tl.constexpr,
    tile: tl.constexpr,
    stages: tl.constexpr,
    has_fp8: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """A program takes `block_heads` of a row's heads and one split of its picks. Neighbours share tokens in L2.

    With `lengths` it is dense: `indices` are each request's pages, and a row picks all the tokens that it sees.
    """
    fp8_cache: tl.constexpr = cache.dtype.element_ty == tl.uint8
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
    query = _load_sliced(advance(advance(q_latent, row, latent_row_stride), head, latent_head_stride), real, _GROUP)
    query_rope = _load_sliced(advance(advance(q_rope, row, rope_row_stride), head, rope_head_stride), real, _ROPE_SLICE)

    peak, total = tl.full((block_heads,), _NO_PEAK, tl.float32), tl.zeros((block_heads,), tl.float32)
    values = tl.zeros((_SLICES, block_heads, _GROUP), tl.float32)
    tiles = tl.cdiv(k, tile)
    for index in tl.range(tiles * split // splits, tiles * (split + 1) // splits, num_stages=stages):
        pick = index * tile + tl.arange(0, tile)
        slot = tl.load(indices + tl.minimum(pick, k - 1) // page_size)
        present = (pick < k) & (slot >= 0) & (slot < slots)
        token = advance(cache, slot, slot_stride)
        if page_size > 1:
            token = advance(token, pick % page_size, offset_stride)
        if fp8_cache:
            # Triton would not prefetch single bytes, since the two products want them in different layouts.
            pairs = _load_sliced(token.to(tl.pointer_type(tl.uint16)), present, _GROUP // 2)
            latent = tl.interleave(low_e4m3_as_bf16(pairs, has_fp8), low_e4m3_as_bf16(pairs >> 8, has_fp8))
            token_scales = (token + _SCALES_OFFSET).to(tl.pointer_type(tl.float32))
            scales = tl.load(token_scales[None, :] + tl.arange(0, _SLICES)[:, None], present[None, :], 0.0)[:, None, :]
            rope = _load_sliced((token + _ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16)), present, _ROPE_SLICE)
        else:
            latent = _load_sliced(token, present, _GROUP)
            rope = _load_sliced(token + _LATENT_DIM, present, _ROPE_SLICE)

        products = tl.dot(query, latent.trans(0, 2, 1))
        if fp8_cache:
            products *= scales
        scores = tl.sum(tl.dot(query_rope, rope.trans(0, 2, 1), products), 0) * log2_scale
        scores = tl.where(present[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, tl.fma(total, decay, tl.sum(weights, 1))

        values *= decay[None, :, None]
        weights = tl.broadcast_to(weights[None, :, :], products.shape)
        if fp8_cache:
            # Two bf16 terms keep 16 bits of each weight, so that only the output is rounded.
            weights *= scales
            values = tl.dot((weights - weights.to(tl.bfloat16).to(tl.float32)).to(tl.bfloat16), latent, values)
        values = tl.dot(weights.to(latent.dtype), latent, values)

    if splits == 1:
        outputs = _sliced(advance(advance(out, row, out_row_stride), head, out_head_stride), _GROUP)
        _store_mean(outputs, values, total[None, :, None], real[None, :, None])
    else:
        record = records + ((row * heads + head) * splits + split) * _RECORD
        tl.store(_sliced(record, _GROUP), values, real[None, :, None])
        tl.store(record + _LATENT_DIM, peak, real)
        tl.store(record + _LATENT_DIM + 1, total, real)


@triton.jit(do_not_specialize=["row_stride", "head_stride", "splits"])
def dsa_merge_splits(
    out: tl.tensor,
    records: tl.tensor,
    row_stride: tl.int64,
    head_stride: tl.int64,
    splits: tl.int32,
    heads: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """A warp takes one slice of one head's output."""
    row_and_head = (tl.program_id(0) // _SLICES).to(tl.int64)
    column = tl.program_id(0) % _SLICES * _GROUP + tl.arange(0, _GROUP)
    records += row_and_head * splits * _RECORD
    follow_previous_kernel(use_pdl)
    every = tl.arange(0, _MAX_SPLITS)
    peaks = tl.load(records + every * _RECORD + _LATENT_DIM, every < splits, _NO_PEAK)
    totals = tl.load(records + every * _RECORD + _LATENT_DIM + 1, every < splits, 0.0)
    peak = tl.max(peaks)

    values = tl.zeros((_GROUP,), tl.float32)
    for first in range(0, splits, _SPLITS_PER_STEP):
        split = first + tl.arange(0, _SPLITS_PER_STEP)[:, None]
        record = records + split * _RECORD
        decay = tl.exp2(tl.load(record + _LATENT_DIM, split < splits, _NO_PEAK) - peak)
        values += tl.sum(tl.load(record + column[None, :], split < splits, 0.0) * decay, 0)
    output = advance(advance(out, row_and_head // heads, row_stride), row_and_head % heads, head_stride)
    _store_mean(output + column, values, tl.sum(totals * tl.exp2(peaks - peak)), None)
