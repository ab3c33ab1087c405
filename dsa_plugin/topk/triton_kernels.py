"""The portable top-k kernel: a radix select finds the cutoff, and one more pass lists the winners in order.

A program takes a row and keeps nothing but counts, so there is no buffer to overflow.
"""

import triton
import triton.language as tl

from dsa_plugin.triton_common.device import follow_previous_kernel, row_length

# Under 2^15, so that two counts of a chunk share an int32.
_CHUNK = tl.constexpr(4096)
_DIGIT_BITS = tl.constexpr(5)
_BINS = tl.constexpr(1 << 5)
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _keys(scores: tl.tensor, position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Unsigned integers in the scores' order, with -0 equal to +0 and NaN below -inf."""
    bits = tl.load(scores + position, position < length, 0.0).to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    keys = tl.where(bits < 0, -magnitude, magnitude).to(tl.uint32, bitcast=True) ^ 0x80000000
    return tl.where(magnitude > _INFINITY_BITS, 0, keys)


@triton.jit
def _cutoff(scores: tl.tensor, length: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Cut to their `known` bits, the winners are the keys above `cutoff` and the first `wanted` that equal it."""
    known, cutoff = tl.zeros((), tl.uint32), tl.zeros((), tl.uint32)
    tied, shift, digit = length, 32, tl.arange(0, _BINS)
    while (tied > wanted) & (shift > 0):
        # The last digit overlaps the one before, in bits that all the tied keys share.
        shift = tl.maximum(shift - _DIGIT_BITS, 0)
        counts = tl.zeros_like(digit)
        for first in tl.range(0, length, _CHUNK, num_stages=3):
            position = first + tl.arange(0, _CHUNK)
            keys = _keys(scores, position, length)
            digits = (keys >> shift.to(tl.uint32)).to(tl.int32) & (_BINS - 1)
            counts += tl.histogram(digits, _BINS, (position < length) & (keys & known == cutoff))
        above = tl.sum(counts) - tl.cumsum(counts, 0)
        chosen = tl.sum((above >= wanted).to(tl.int32))
        wanted -= tl.sum(tl.where(digit == chosen, above, 0))
        tied = tl.sum(tl.where(digit == chosen, counts, 0))
        cutoff |= (chosen << shift).to(tl.uint32)
        known = (-1 << shift).to(tl.uint32)
    return known, cutoff, wanted


@triton.jit(
    do_not_specialize=[
        *("out_stride", "logits_stride", "request_stride", "token_stride"),
        *("start_stride", "table_stride", "offset_stride", "length_columns", "next_n", "width", "capacity", "k"),
    ],
    do_not_specialize_on_alignment=["out", "logits", "lengths", "starts", "table", "offsets"],
)
def dsa_topk(
    out: tl.tensor,
    logits: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    out_stride: tl.int64,
    logits_stride: tl.int64,
    request_stride: tl.int64,
    start_stride: tl.int64,
    table_stride: tl.int64,
    offset_stride: tl.int64,
    token_stride: tl.int64,
    length_columns: tl.int32,
    next_n: tl.int32,
    width: tl.int32,
    capacity: tl.int32,
    k: tl.int32,
    page_size: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request = (tl.program_id(0) // next_n).to(tl.int64)
    follow_previous_kernel(use_pdl)
    length = row_length(lengths, (request_stride, token_stride), length_columns, next_n, tl.program_id(0))
    start = 0 if starts is None else tl.maximum(tl.load(starts + row * start_stride), 0)
    length = tl.maximum(tl.minimum(length, tl.minimum(capacity, width - start)), 0)
    scores, picks = logits + row * logits_stride + start, out + row * out_stride
    known, cutoff, wanted_ties = _cutoff(scores, length, tl.minimum(k, length))

    above_before, tied_before = 0, 0
    for first in tl.range(0, length, _CHUNK, num_stages=3):
        position = first + tl.arange(0, _CHUNK)
        keys = _keys(scores, position, length) & known
        above, tied = (position < length) & (keys > cutoff), (position < length) & (keys == cutoff)
        flags = above.to(tl.int32) | tied.to(tl.int32) << 16
        earlier, counts = tl.cumsum(flags, 0) - flags, tl.sum(flags)
        earlier_ties = tied_before + (earlier >> 16)
        wins = above | tied & (earlier_ties < wanted_ties)
        pick = position
        if table is not None:
            pick = tl.load(table + request * table_stride + position // page_size, wins) * page_size
            pick += position % page_size
        if offsets is not None:
            pick += tl.load(offsets + row * offset_stride)
        tl.store(picks + above_before + (earlier & 0xFFFF) + tl.minimum(earlier_ties, wanted_ties), pick, wins)
        above_before += counts & 0xFFFF
        tied_before += counts >> 16

    for first in range(length, k, _CHUNK):
        place = first + tl.arange(0, _CHUNK)
        tl.store(picks + place, -1, place < k)
