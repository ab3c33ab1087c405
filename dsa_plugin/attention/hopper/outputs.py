"""Writes what the value warps have added up: a row's result, or one split's records."""

import math
from collections.abc import Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_plugin.attention.hopper import wide
from dsa_plugin.attention.hopper.block import Block, Work
from dsa_plugin.attention.hopper.scores import await_totals, final_peak, final_total, final_totals, own_heads
from dsa_plugin.attention.hopper.tokens import share_exponent, to_f16_range
from dsa_plugin.attention.hopper.values import Outputs
from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.memory import address
from dsa_plugin.formats.kv_cache import LATENT_DIM


def _flat(outputs: Outputs) -> list[Float32]:
    return [item for part in outputs for item in part]


def _by_head(block: Block, outputs: Outputs) -> Iterator[tuple[Int32, list[Float32]]]:
    """Each of this thread's heads, with two adjacent dimensions from each part of 16."""
    for octet, head in enumerate(own_heads(block)):
        for c in (0, 1):
            pairs = [block.tokens.adjacent_outputs(part[4 * octet + c], part[4 * octet + c + 2]) for part in outputs]
            yield head + c, [value for pair in pairs for value in pair]


def _record_vectors(block: Block, warp: Int32, outputs: Outputs) -> Iterator[tuple[Int32, Int32, int, list[Float32]]]:
    """Each one's head, its byte in the record as a varying and a fixed part, and its values."""
    if not block.wide:
        place = 2 * (64 * warp + 4 * block.tokens.output_dimension())
        yield from ((head, place, 0, values) for head, values in _by_head(block, outputs))
        return
    sums, place = _flat(outputs), LATENT_DIM * (warp >> 2) + 16 * (sync.lane_index() & 3)
    for row, head in enumerate(wide.own_rows(warp)):
        for half_panel in range(len(sums) // 16):
            first = 32 * (half_panel // 2) + 4 * (half_panel % 2) + 2 * row
            yield head, place, 64 * half_panel, [sums[first + 8 * pair + c] for pair in range(4) for c in (0, 1)]


def inverse_or_zero(total: Float32) -> Float32:
    return ptx.where(total == 0, Float32(0), ptx.reciprocal(total))


def pack_outputs(mOut: cute.Tensor, low: Float32, high: Float32) -> Int32:
    """A mean of f16 values is within their range, so only rounding could take it to infinity."""
    return ptx.pack("bf16" if mOut.element_type is cutlass.BFloat16 else "satfinite.f16", low, high)


def _write_wide_result(block: Block, work: Work, warp: Int32, sums: list[Float32], mOut: cute.Tensor) -> None:
    dimension = LATENT_DIM // 2 * (warp >> 2) + 8 * (sync.lane_index() & 3)
    for row, head in enumerate(wide.own_rows(warp)):
        inverse, target = (
            inverse_or_zero(final_total(block, head)),
            address(mOut, work.row, work.first_head + head, dimension),
        )
        pairs = [pack_outputs(mOut, sums[i] * inverse, sums[i + 1] * inverse) for i in range(2 * row, len(sums), 4)]
        for i in range(0, len(pairs), 4):
            adjacent = sync.transpose_in_quad(pairs[i : i + 4])
            memory.store_if(work.first_head + head < mOut.shape[1], target + 16 * i, *adjacent)


def write_result(block: Block, work: Work, warp: Int32, outputs: Outputs, mOut: cute.Tensor) -> None:
    await_totals()
    if block.wide:
        _write_wide_result(block, work, warp, _flat(outputs), mOut)
        return
    dimension = 64 * warp + block.tokens.output_dimension()
    for (head, values), total in zip(_by_head(block, outputs), final_totals(block), strict=True):
        inverse = inverse_or_zero(total)
        target = address(mOut, work.row, work.first_head + head, dimension)
        for i in range(0, len(values), 2):
            pair = pack_outputs(mOut, values[i] * inverse, values[i + 1] * inverse)
            memory.store_if(work.first_head + head < mOut.shape[1], target + 16 * i, pair)


def write_partial(
    block: Block,
    warp: Int32,
    outputs: Outputs,
    mPartials: cute.Tensor,
    *first_record: Int32,
    heads: Int32 | None = None,
) -> None:
    """This split's record for each of the block's heads, or for its first `heads`, from that index on."""

    def has_record(head: Int32) -> Boolean | bool:
        return heads is None or head < heads

    largest = ptx.chain(ptx.fmax, [ptx.fabs(item) for item in _flat(outputs)])
    share_exponent(block.sOutputExponent[0], ptx.where(largest < math.inf, largest.bitcast(Int32) >> 23, 0))
    records, head_bytes = address(mPartials, *first_record), Int32(mPartials.stride[1])
    await_totals()  # also completes the maximum
    factor = to_f16_range(block.sOutputExponent[0])
    for head, place, offset, values in _record_vectors(block, warp, outputs):
        pairs = [ptx.pack("f16", values[i] * factor, values[i + 1] * factor) for i in range(0, len(values), 2)]
        memory.store_if(has_record(head), records + Int64(head * head_bytes + place) + offset, *pairs)
    own_head = cutlass.min(32 * warp + sync.lane_index(), block.heads - 1)
    statistics = final_peak(block, own_head), final_total(block, own_head), ptx.reciprocal(factor), 0.0
    target = records + Int64(own_head * head_bytes) + 2 * LATENT_DIM
    memory.store_if((warp < 2) & has_record(own_head), target, *statistics)
