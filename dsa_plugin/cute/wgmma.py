"""Warpgroup MMA with 64 rows of A in registers and B in shared memory.

B is stored a row of 128 bytes for each output column, under the 128-byte swizzle; one MMA consumes 32 of those bytes.
In the accumulator, item `4 * i + 2 * r + c` of a thread is row `16 * warp + 8 * r + lane // 4` and column
`8 * i + 2 * (lane % 4) + c`.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64

from dsa_plugin.cute.ptx import asm, pin, shift_right, vector

ROW_BYTES = 128
STEP_BYTES = 32
STEPS_PER_ROW = ROW_BYTES // STEP_BYTES
ALIGNMENT = 1024
# 128-byte swizzle, and 1024 bytes from one group of 8 rows to the next.
_DESCRIPTOR_HIGH = 1 << 30 | ALIGNMENT >> 4


def swizzled(row: Any, chunk: Any) -> Int32:
    """The offset in B of a row's 16-byte `chunk`."""
    return row * ROW_BYTES + ((chunk ^ (row & 7)) << 4)


def descriptor(b: Int32) -> Int32:
    """The low word of B's descriptor."""
    return shift_right(b & 0x3FFFF, 4) | 1 << 16


def multiply(
    kind: str, a: Sequence[Int32], b: Int32, b_offset: int, columns: int, accumulator: Sequence[Float32] | None
) -> list[Float32]:
    """Start one MMA of `e4m3`, `f16` or `bf16`. `b` is a descriptor, and the accumulator is None for zeros."""
    items = columns // 2
    low = b + (b_offset >> 4)
    (full,) = asm(f"mov.b64 $0, {{$1, {_DESCRIPTOR_HIGH}}};", [Int64], low, pure=True)
    depth, transposes = (32, "") if kind == "e4m3" else (16, ", 0")
    text = (
        f"{{.reg .pred p; setp.ne.b32 p, {int(accumulator is not None)}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind} "
        f"{vector(0, items)}, {vector(items, 4)}, ${items + 4}, p, 1, 1{transposes};}}"
    )
    return asm(text, [Float32] * items, *a, full, *(accumulator or []), tied=len(accumulator or []))


def begin(fragments: Sequence[Sequence[Int32]]) -> list[list[Int32]]:
    """Open a batch of MMAs, whose A fragments must be complete by now."""
    pinned = [pin(fragment) for fragment in fragments]
    asm("wgmma.fence.sync.aligned;", [])
    return pinned


def commit() -> None:
    """Close a batch, and wait for the one before it. With two batches left running, ptxas serializes every MMA."""
    asm("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;", [])


def finish(accumulator: Sequence[Float32]) -> list[Float32]:
    asm("wgmma.wait_group.sync.aligned 0;", [])
    return pin(accumulator)
