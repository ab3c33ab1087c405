"""`selection.groups.group_rows` in one launch, a thread a group."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_plugin.cute import memory, ptx, sync
from dsa_plugin.cute.compiler import fake_tensor
from dsa_plugin.cute.memory import address

THREADS = 128


def _start(mStarts: cute.Tensor, request: Int32, rows: Int32) -> Int32:
    return cutlass.min(cutlass.max(memory.load(Int32, address(mStarts, request)), 0), rows)


@cute.kernel
def dsa_group_rows(mStarts: cute.Tensor, mLengths: cute.Tensor, mGroups: cute.Tensor, rows: Int32) -> None:
    group, size = cute.arch.block_idx()[0] * THREADS + sync.thread_index(), mGroups.shape[1] - 2
    sync.await_earlier_kernels()
    request, beyond = Int32(0), Int32(mLengths.shape[0])
    while beyond - request > 1:
        middle = (request + beyond) >> 1
        reached = ptx.divide(_start(mStarts, middle, rows), size) + middle <= group
        request, beyond = ptx.where(reached, middle, request), ptx.where(reached, beyond, middle)
    start, end = _start(mStarts, request, rows), _start(mStarts, request + 1, rows)
    first = start + (group - request - ptx.divide(start, size)) * size
    window = cutlass.max(cutlass.min(first, rows - size), 0)
    context = memory.load(Int32, address(mLengths, request))
    entries = [request, window]
    for member in cutlass.range_constexpr(size):
        row = window + member
        entries.append(ptx.where((first >= start) & (row >= first) & (row < end), context - (end - 1 - row), 0))
    for column in cutlass.range_constexpr(len(entries)):
        memory.store_if(group < mGroups.shape[0], address(mGroups, group, column), entries[column])


@cute.jit
def launch(
    mStarts: cute.Tensor, mLengths: cute.Tensor, mGroups: cute.Tensor, rows: Int32, use_pdl: Boolean, stream: Any
) -> None:
    dsa_group_rows(mStarts, mLengths, mGroups, rows).launch(
        grid=(cute.ceil_div(mGroups.shape[0], THREADS), 1, 1), block=(THREADS, 1, 1), use_pdl=use_pdl, stream=stream
    )


def build(size: int) -> tuple[Any, ...]:
    starts, lengths = (fake_tensor(Int32, None, dense_dims=0) for _ in range(2))
    return launch, starts, lengths, fake_tensor(Int32, None, 2 + size), Int32(1), Boolean(True)
