"""The portable top-k kernels.

The best `k` scores lie in the `k` groups of neighbours with the best maxima, if ties among groups also go to the lower
position. So a long row becomes a pyramid of maxima, and a program walks down it with a level's candidates in registers.
Their number does not depend on the scores, so nothing can overflow.
"""

import triton
import triton.language as tl

from dsa_plugin.checks import MAX_CONTEXT
from dsa_plugin.topk import triton_backend
from dsa_plugin.topk.triton_select import find_winners, list_winners
from dsa_plugin.triton_common.device import follow_previous_kernel, row_length

_GROUP = tl.constexpr(triton_backend.GROUP)
_CHUNK = tl.constexpr(triton_backend.CHUNK)
_MOST = tl.constexpr(triton_backend.MOST_CANDIDATES)
_NO_GROUP = tl.constexpr(MAX_CONTEXT)
_SIZES = [
    *("logits_stride", "maxima_stride", "request_stride", "start_stride", "token_stride"),
    *("length_columns", "next_n", "width", "capacity"),
]


@triton.jit
def _window(lengths: tl.tensor, starts: tl.tensor, strides: tl.tuple, sizes: tl.tuple, row: tl.tensor) -> tl.tuple:
    """A row's first column, its length, and how many levels of maxima it needs."""
    length_columns, next_n, width, capacity = sizes
    length = row_length(lengths, strides, length_columns, next_n, row.to(tl.int32))
    start = 0 if starts is None else tl.maximum(tl.load(starts + row * strides[2]), 0)
    length = tl.maximum(tl.minimum(length, tl.minimum(capacity, width - start)), 0)
    return start, length, (length > _MOST).to(tl.int32) + (length > _MOST * _GROUP).to(tl.int32)


@triton.jit
def _store_maxima(maxima: tl.tensor, values: tl.tensor, chunk: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Of one chunk of a level of `size` values. A maximum is NaN only if its whole group is."""
    groups: tl.constexpr = values.numel // _GROUP
    # Adding zero quiets signalling NaNs, which not every maximum passes over.
    best, group = tl.max(values.reshape(groups, _GROUP) + 0.0, 1), chunk * groups + tl.arange(0, groups)
    tl.store(maxima + group, best, group * _GROUP < size)
    return best


@triton.jit(do_not_specialize=[*_SIZES, "parts"], do_not_specialize_on_alignment=["logits", "lengths", "starts"])
def dsa_group_maxima(
    logits: tl.tensor,
    maxima: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    logits_stride: tl.int64,
    maxima_stride: tl.int64,
    start_stride: tl.int64,
    request_stride: tl.int64,
    token_stride: tl.int64,
    length_columns: tl.int32,
    next_n: tl.int32,
    width: tl.int32,
    capacity: tl.int32,
    parts: tl.int32,
    use_pdl: tl.constexpr,
) -> None:
    """`parts` programs take a row's chunks in turn. Its second level of maxima follows the first."""
    row = (tl.program_id(0) // parts).to(tl.int64)
    strides, sizes = (request_stride, token_stride, start_stride), (length_columns, next_n, width, capacity)
    follow_previous_kernel(use_pdl)
    start, length, levels = _window(lengths, starts, strides, sizes, row)
    scores, groups = logits + row * logits_stride + start, tl.cdiv(length, _GROUP)
    maxima += row * maxima_stride
    for chunk in range(tl.program_id(0) % parts, tl.where(levels > 0, tl.cdiv(length, _CHUNK), 0), parts):
        position = chunk * _CHUNK + tl.arange(0, _CHUNK)
        best = _store_maxima(maxima, tl.load(scores + position, position < length, float("nan")), chunk, length)
        if levels > 1:
            _store_maxima(maxima + groups, best, chunk, groups)


@triton.jit
def _select(
    picks: tl.tensor,
    values: tl.tensor,
    size: tl.tensor,
    listed: tl.tensor,
    groups: tl.tensor,
    k: tl.tensor,
    bounds: tl.tuple,
    room: tl.constexpr,
) -> tl.tuple:
    """Lists the best `k` of a level's `size` values in `picks`, and returns their bounds.

    If `listed`, only the `groups` now in `picks` can hold them. Padding is NaN and comes last, so it never wins.
    """
    index, place = tl.arange(0, room * _GROUP), tl.arange(0, room)
    if listed:
        group = tl.load(picks + index // _GROUP, index < groups * _GROUP, _NO_GROUP)
        position = group * _GROUP + index % _GROUP
        scores = tl.load(values + position, position < size, float("nan"))
        bottom, top = bounds
    else:
        scores = tl.load(values + index, index < size, float("nan"))
        bottom, top = tl.min(scores), tl.max(scores)
    wins, bottom = find_winners(scores, groups * _GROUP, k, bottom, top, listed)
    # Only now: the search has no registers to spare.
    firsts = tl.where(listed, tl.load(picks + place, listed & (place < groups), 0), place) * _GROUP
    tl.debug_barrier()  # all have read the list that is now replaced
    list_winners(picks, wins, firsts)
    tl.debug_barrier()
    return bottom, top


@triton.jit(
    do_not_specialize=[*_SIZES, "out_stride", "table_stride", "offset_stride", "k"],
    do_not_specialize_on_alignment=["out", "logits", "lengths", "starts", "table", "offsets"],
)
def dsa_topk(
    logits: tl.tensor,
    maxima: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    logits_stride: tl.int64,
    maxima_stride: tl.int64,
    start_stride: tl.int64,
    request_stride: tl.int64,
    token_stride: tl.int64,
    length_columns: tl.int32,
    next_n: tl.int32,
    width: tl.int32,
    capacity: tl.int32,
    out: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    out_stride: tl.int64,
    table_stride: tl.int64,
    offset_stride: tl.int64,
    k: tl.int32,
    page_size: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """A program takes a row. Its part of `out` holds each level's winners in turn."""
    row, request = tl.program_id(0).to(tl.int64), (tl.program_id(0) // next_n).to(tl.int64)
    strides, sizes = (request_stride, token_stride, start_stride), (length_columns, next_n, width, capacity)
    follow_previous_kernel(use_pdl)
    start, length, levels = _window(lengths, starts, strides, sizes, row)
    picks = out + row * out_stride

    bounds = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    # Hoisted out of the loop, the candidates' addresses would spill.
    for level in tl.range(tl.where(length > k, levels, -1), -1, -1, disable_licm=True):
        size = tl.cdiv(length, tl.where(level == 0, 1, tl.where(level == 1, _GROUP, _GROUP * _GROUP)))
        values = maxima + row * maxima_stride + (level - 1) * tl.cdiv(length, _GROUP)
        if level == 0:
            values = logits + row * logits_stride + start
        listed = level < levels
        groups = tl.where(listed, k, tl.cdiv(size, _GROUP))
        # Time follows the room that is set aside, so there are three sizes.
        if groups <= _MOST // _GROUP // 4:
            bounds = _select(picks, values, size, listed, groups, k, bounds, _MOST // _GROUP // 4)
        elif groups <= _MOST // _GROUP // 2:
            bounds = _select(picks, values, size, listed, groups, k, bounds, _MOST // _GROUP // 2)
        else:
            bounds = _select(picks, values, size, listed, groups, k, bounds, _MOST // _GROUP)

    for first in range(0, k, _CHUNK):
        place = first + tl.arange(0, _CHUNK)
        present = place < tl.minimum(k, length)
        pick = tl.where(length > k, tl.load(picks + place, present & (length > k), 0), place)
        if table is not None:
            pick = tl.load(table + request * table_stride + pick // page_size, present) * page_size + pick % page_size
        if offsets is not None:
            pick += tl.load(offsets + row * offset_stride)
        tl.store(picks + place, tl.where(present, pick, -1), place < k)
