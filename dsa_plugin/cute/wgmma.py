"""Warpgroup MMA with 64 rows of A, in registers or in shared memory, and B in shared memory.

An operand in shared memory has a row of 128 bytes for each output row or column, under the 128-byte swizzle; one MMA
consumes 32 of those bytes. A transposed B has a row for each of the 16 terms instead, which holds 64 columns.
In the accumulator, item `4 * i + 2 * r + c` of a thread is row `16 * warp + 8 * r + lane // 4` and column
`8 * i + 2 * (lane % 4) + c`.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64

from dsa_plugin.cute.ptx import asm, compute, pin, shift_right, vector

ROW_BYTES = 128
STEP_BYTES = 32
STEPS_PER_ROW = ROW_BYTES // STEP_BYTES
ALIGNMENT = 1024
# 128-byte swizzle, and 1024 bytes from one group of 8 rows to the next.
_DESCRIPTOR_HIGH = 1 << 30 | ALIGNMENT >> 4


def swizzled(row: Any, chunk: Any) -> Int32:
    """The offset in B of a row's 16-byte `chunk`."""
    return row * ROW_BYTES + ((chunk ^ (row & 7)) << 4)


def row_of(item: int) -> int:
    """Which of a thread's two rows an accumulator item is in."""
    return item // 2 % 2


def column_of(item: int) -> int:
    """Which of a thread's columns an accumulator item is in."""
    return 2 * (item // 4) + item % 2


def step_offset(rows: int, step: int) -> int:
    """Of an MMA's part of an operand whose rows go on, every 128 bytes, in a further panel."""
    panel, column = divmod(step, STEPS_PER_ROW)
    return panel * rows * ROW_BYTES + column * STEP_BYTES


def descriptor(at: Int32, column_stride: int = 16) -> Int32:
    """The low word of an operand's descriptor. A transposed B has `column_stride` bytes from 64 columns to the next."""
    return shift_right(at & 0x3FFFF, 4) | column_stride >> 4 << 16


def moved(operand: Int32, offset: Any) -> Int32:
    """The descriptor of what lies `offset` bytes on."""
    return operand + (offset >> 4)


def _whole(operand: Int32 | Int64, high: int = _DESCRIPTOR_HIGH) -> Int64:
    return operand if isinstance(operand, Int64) else compute(f"mov.b64 $0, {{$1, {high}}};", Int64, operand)


def lone_step(at: Int32) -> Int64:
    """The descriptor of an A that is only one MMA deep, and so is not swizzled."""
    return _whole(descriptor(at, 128), 256 >> 4)


def in_lone_step(row: Int32, chunk: Int32) -> Int32:
    return 256 * (row >> 3) + 128 * chunk + 16 * (row & 7)


def multiply(
    kind: str,
    a: Sequence[Int32] | Int32 | Int64,
    b: Int32,
    columns: int,
    accumulator: Sequence[Float32] | None,
    transposed: bool = False,
) -> list[Float32]:
    """Start one MMA of `e4m3`, `f16`, `bf16` or `s8`, whose sums are the bits of an int32.

    `a` is a fragment or a descriptor, `b` is a descriptor, and the accumulator is None for zeros.
    """
    items, in_registers = columns // 2, isinstance(a, Sequence)
    operands = [*(a if isinstance(a, Sequence) else [_whole(a)]), _whole(b)]
    depth, sums, options = {"s8": (32, "s32", ""), "e4m3": (32, "f32", ", 1, 1")}.get(
        kind, (16, "f32", f", 1, 1{', 0' * (not in_registers)}, {transposed:d}")
    )
    text = (
        f"{{.reg .pred p; setp.ne.b32 p, {int(accumulator is not None)}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{sums}.{kind}.{kind} {vector(0, items)}, "
        f"{vector(items, 4) if in_registers else f'${items}'}, ${items + len(operands) - 1}, p{options};}}"
    )
    return asm(text, [Float32] * items, *operands, *(accumulator or []), tied=len(accumulator or []))


def begin(fragments: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Open a batch of MMAs, whose operands in registers must be complete by now."""
    pinned = [pin(fragment) for fragment in fragments]
    asm("wgmma.fence.sync.aligned;", [])
    return pinned


def commit() -> None:
    """Close a batch, and wait for the one before it. With two batches left running, ptxas serializes every MMA."""
    asm("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;", [])


def finish(accumulator: Sequence[Float32]) -> list[Float32]:
    asm("wgmma.wait_group.sync.aligned 0;", [])
    return pin(accumulator)
