"""The Triton kernels. They write the bytes of SGLang's separate kernels, or for split8 those of `formats.split8`.

So every rounding here is deliberate. Each kernel is launched with `enable_fp_fusion=False`: a multiply-add is fused
only where it says `tl.fma`.
"""

import triton
import triton.language as tl

from dsa_plugin.formats import fp8, index_cache, kv_cache, split8
from dsa_plugin.prologue.interface import INDEX_ROPE_DIM
from dsa_plugin.triton_common.device import follow_previous_kernel

_E4M3_MAX = tl.constexpr(fp8.E4M3_MAX)
_INDEX_DIM = tl.constexpr(index_cache.INDEX_DIM)
_INDEX_MIN_AMAX = tl.constexpr(index_cache.MIN_AMAX)
_INDEX_ROPE_DIM = tl.constexpr(INDEX_ROPE_DIM)
_INDEX_SCALE = tl.constexpr(index_cache.INDEX_DIM**-0.5)
_HADAMARD_STAGES = tl.constexpr(index_cache.INDEX_DIM.bit_length() - 1)
_INDEX_SCALE_BYTES = tl.constexpr(index_cache.SCALE_BYTES)
_MAX_CODE = tl.constexpr(float(split8.MAX_CODE))
_INFINITY_BITS = tl.constexpr(0x7F800000)
_NAN_BITS = tl.constexpr(0x7FC00000)
# Adding this rounds a float32 to the nearest even integer, and leaves that in the low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_KV_GROUP = tl.constexpr(kv_cache.SCALE_GROUP)
_KV_GROUPS = tl.constexpr(kv_cache.SCALE_GROUPS)
_KV_ROPE_DIM = tl.constexpr(kv_cache.ROPE_DIM)
_KV_ROPE_OFFSET = tl.constexpr(kv_cache.FP8_ROPE_OFFSET)
_KV_SCALES_OFFSET = tl.constexpr(kv_cache.FP8_SCALES_OFFSET)


@triton.jit
def _partners(values: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """`values[:, i ^ distance]`. A sum over each pair's bits stays in registers and warp shuffles."""
    pairs = values.to(tl.int32, bitcast=True).reshape(values.shape[0], _INDEX_DIM // (2 * distance), 2, distance)
    return (tl.sum(pairs, 2, keep_dims=True) - pairs).reshape(values.shape).to(values.dtype, bitcast=True)


@triton.jit
def _rope_and_hadamard(vectors: tl.tensor, angles: tl.tensor, interleaved: tl.constexpr) -> tl.tensor:
    """Of bf16 `[n, 128]`. The result is float32, rounded to bf16 after each of the two."""
    column = tl.arange(0, _INDEX_DIM)[None, :]
    distance: tl.constexpr = 1 if interleaved else _INDEX_ROPE_DIM // 2
    frequency = (column // 2 if interleaved else column) % (_INDEX_ROPE_DIM // 2)
    cos = tl.load(angles + frequency)
    sin = tl.load(angles + _INDEX_ROPE_DIM // 2 + frequency) * tl.where((column & distance) == 0, -1.0, 1.0)
    values = vectors.to(tl.float32)
    turned = tl.fma(values, cos, _partners(values, distance) * sin).to(tl.bfloat16).to(tl.float32)
    values = tl.where(column < _INDEX_ROPE_DIM, turned, values)
    for stage in tl.static_range(_HADAMARD_STAGES):
        values = tl.fma(values, tl.where((column & (1 << stage)) == 0, 1.0, -1.0), _partners(values, 1 << stage))
    return (values * _INDEX_SCALE).to(tl.bfloat16).to(tl.float32)


@triton.jit
def _index_amax(values: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), _INDEX_MIN_AMAX)


@triton.jit
def _int8_codes(values: tl.tensor) -> tl.tuple:
    """Each code's byte in an int32, and the scales."""
    # Magnitudes order as their bits do, where a maximum of floats would pass over NaN.
    amax_bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    finite = amax_bits < _INFINITY_BITS
    scale = tl.div_rn(tl.maximum(amax_bits.to(tl.float32, bitcast=True), _INDEX_MIN_AMAX), _MAX_CODE)
    codes = (values * tl.div_rn(1.0, scale) + _ROUNDER).to(tl.int32, bitcast=True) & 0xFF
    scale_bits = tl.where(finite, scale.to(tl.int32, bitcast=True), _NAN_BITS)
    return tl.where(finite, codes, 0), scale_bits.to(tl.float32, bitcast=True)


@triton.jit
def _store_key(
    key: tl.tensor,
    cache: tl.tensor,
    slot: tl.tensor,
    capacity: tl.tensor,
    page_stride: tl.tensor,
    page_size: tl.constexpr,
    index_format: tl.constexpr,
) -> None:
    """Quantizes float32 `[1, 128]`."""
    column = tl.arange(0, _INDEX_DIM)[None, :]
    # Of a key's bytes, those that come before the page's scales.
    key_bytes: tl.constexpr = _INDEX_DIM // 2 if index_format == "split8" else _INDEX_DIM
    if index_format == "split8":
        codes, scale = _int8_codes(key)
        # Of two values that share their bytes, the first stores the high plane's and the second the low plane's.
        others, is_first = _partners(codes, key_bytes), column < key_bytes
        data = tl.where(is_first, codes & 0xF0 | others >> 4, others << 4 | codes & 0x0F).to(tl.uint8)
        place = column % key_bytes + column // key_bytes * page_size * (key_bytes + _INDEX_SCALE_BYTES)
    else:
        scale = tl.div_rn(_index_amax(key), _E4M3_MAX)
        data = tl.minimum(key * tl.div_rn(1.0, scale), _E4M3_MAX).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
        place = column
    stored = (slot >= 0) & (slot < capacity)
    page = cache + slot // page_size * page_stride
    tl.store(page + slot % page_size * key_bytes + place, data, stored)
    scales = (page + page_size * key_bytes).to(tl.pointer_type(tl.float32))
    tl.store(scales + slot % page_size, tl.reshape(scale, ()), stored)


@triton.jit(
    do_not_specialize=["table_rows", "capacity", "position_stride", "slot_stride"],
    do_not_specialize_on_alignment=["gates", "positions", "slots", "weights"],
)
def dsa_prepare_index(
    q: tl.tensor,
    keys: tl.tensor,
    gates: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    q_codes: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    table_rows: tl.int64,
    capacity: tl.int64,
    page_stride: tl.int64,
    position_stride: tl.int64,
    slot_stride: tl.int64,
    heads: tl.constexpr,
    tile_heads: tl.constexpr,
    page_size: tl.constexpr,
    interleaved: tl.constexpr,
    index_format: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """A warp takes a row's query heads `tile_heads` at a time, or, as the row's first program, its key."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, _INDEX_DIM)[None, :]
    follow_previous_kernel(use_pdl)
    position = tl.load(positions + row * position_stride).to(tl.int64)
    angles = cos_sin + tl.minimum(tl.maximum(position, 0), table_rows - 1) * _INDEX_ROPE_DIM

    if tl.program_id(1) == 0:
        slot = tl.load(slots + row * slot_stride).to(tl.int64)
        key = _rope_and_hadamard(tl.load(keys + row * _INDEX_DIM + column), angles, interleaved)
        _store_key(key, cache, slot, capacity, page_stride, page_size, index_format)
    else:
        for tile in range(tl.program_id(1) - 1, heads // tile_heads, tl.num_programs(1) - 1):
            head = row * heads + tile * tile_heads + tl.arange(0, tile_heads)[:, None]
            gate = tl.load(gates + head)
            query = _rope_and_hadamard(tl.load(q + head * _INDEX_DIM + column), angles, interleaved)
            if index_format == "split8":
                codes, scale = _int8_codes(query)
            else:
                # Any mantissa bit carries into the exponent: the scale is rounded up to a power of two.
                scale_bits = (_index_amax(query) * (1.0 / _E4M3_MAX)).to(tl.int32, bitcast=True)
                scale = ((scale_bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
                codes = tl.minimum(tl.maximum(query / scale, -_E4M3_MAX), _E4M3_MAX)
            tl.store(q_codes + head * _INDEX_DIM + column, codes.to(q_codes.dtype.element_ty))
            tl.store(weights + head, gate * heads**-0.5 * scale * _INDEX_SCALE)


@triton.jit(do_not_specialize=["capacity", "slot_stride"], do_not_specialize_on_alignment=["slots"])
def dsa_store_index_keys(
    cache: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    capacity: tl.int64,
    page_stride: tl.int64,
    slot_stride: tl.int64,
    page_size: tl.constexpr,
    index_format: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """A warp takes one key."""
    row = tl.program_id(0).to(tl.int64)
    follow_previous_kernel(use_pdl)
    slot = tl.load(slots + row * slot_stride).to(tl.int64)
    key = tl.load(keys + row * _INDEX_DIM + tl.arange(0, _INDEX_DIM)[None, :]).to(tl.float32)
    _store_key(key, cache, slot, capacity, page_stride, page_size, index_format)


@triton.jit(
    do_not_specialize=["reserved_slots", "capacity", "cache_stride", "slot_stride", "latent_stride", "rope_stride"],
    do_not_specialize_on_alignment=["slots", "latent", "rope"],
)
def dsa_store_fp8_kv(
    cache: tl.tensor,
    slots: tl.tensor,
    latent: tl.tensor,
    rope: tl.tensor,
    reserved_slots: tl.int64,
    capacity: tl.int64,
    cache_stride: tl.int64,
    slot_stride: tl.int64,
    latent_stride: tl.int64,
    rope_stride: tl.int64,
    use_pdl: tl.constexpr,
) -> None:
    """A warp takes one token."""
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, _KV_GROUPS)[:, None]
    column = group * _KV_GROUP + tl.arange(0, _KV_GROUP)[None, :]
    rope_column = tl.arange(0, _KV_ROPE_DIM)
    follow_previous_kernel(use_pdl)
    slot = tl.load(slots + row * slot_stride).to(tl.int64)
    values = tl.load(latent + row * latent_stride + column).to(tl.float32)
    rope_values = tl.load(rope + row * rope_stride + rope_column)

    # Triton's approximate divisions, as in SGLang. An all-zero group gets a scale of 0, under saturated codes.
    scale = tl.max(tl.abs(values), 1, keep_dims=True) / _E4M3_MAX
    codes = tl.clamp(values * (1.0 / scale), -_E4M3_MAX, _E4M3_MAX).to(tl.float8e4nv)
    stored = (slot >= reserved_slots) & (slot < capacity)
    token = cache + slot * cache_stride
    tl.store(token + column, codes.to(tl.uint8, bitcast=True), stored)
    tl.store((token + _KV_SCALES_OFFSET).to(tl.pointer_type(tl.float32)) + group, scale, stored)
    tl.store((token + _KV_ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16)) + rope_column, rope_values, stored)
