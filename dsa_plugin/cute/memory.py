"""Loads, stores and copies by byte address: an Int64 is global memory and an Int32 is shared memory."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsa_plugin.cute.ptx import asm, pack, vector

SHARED_LIMIT = 227 * 1024
# L2 policies, as `createpolicy.fractional` encodes them for a fraction of 1.
EVICT_NORMAL = 0x1000000000000000
EVICT_FIRST = 0x12F0000000000000


def address(tensor: cute.Tensor, *index: Any) -> Int64:
    """Of an element, with trailing indices 0. Always 64-bit, even where the strides are small constants."""
    offset = sum((Int64(i) * stride for i, stride in zip(index, tensor.stride, strict=False)), Int64(0))
    return Int64(tensor.iterator.toint()) + offset * (tensor.element_type.width // 8)


@dataclass(frozen=True)
class Region:
    """Part of a block's shared memory. Indexing gives the address of an item."""

    offset: int
    item_bytes: int

    def __getitem__(self, item: Any) -> Int32:
        base = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())
        return base + (self.offset + item * self.item_bytes)


class SharedMemory:
    """Lays regions out in the order of asking, from a base that is aligned to 1024 bytes."""

    def __init__(self, taken: int = 0) -> None:
        self.size = taken

    def take(self, items: int, item_bytes: int = 4, align: int = 16) -> Region:
        offset = -(-self.size // align) * align
        self.size = offset + items * item_bytes
        assert self.size <= SHARED_LIMIT, f"{self.size} bytes of shared memory"
        return Region(offset, item_bytes)


def _access(at: Any, words: int, space: str | None = None) -> str:
    return (space or ("global" if isinstance(at, Int64) else "shared")) + (f".v{words}" if words > 1 else "") + ".b32"


def load_vector(kind: type, at: Any, words: int = 4, space: str | None = None) -> list[Any]:
    return asm(f"ld.{_access(at, words, space)} {vector(0, words)}, [${words}];", [kind] * words, at)


def load_vector_if(condition: Any, kind: type, at: Any, words: int, otherwise: int = 0) -> list[Any]:
    fill = "".join(f"mov.b32 ${i}, {otherwise:#x}; " for i in range(words))
    guarded = f"@p ld.{_access(at, words)} {vector(0, words)}, [${words + 1}];"
    return asm(f"{{.reg .pred p; setp.ne.b32 p, ${words}, 0; {fill}{guarded}}}", [kind] * words, Int32(condition), at)


def load(kind: type, at: Any) -> Any:
    return load_vector(kind, at, 1)[0]


def store(at: Any, *words: Any) -> None:
    asm(f"st.{_access(at, len(words))} [$0], {vector(1, len(words))};", [], at, *words)


def store_if(condition: Any, at: Any, *words: Any) -> None:
    text = f"{{.reg .pred p; setp.ne.b32 p, $0, 0; @p st.{_access(at, len(words))} [$1], {vector(2, len(words))};}}"
    asm(text, [], Int32(condition), at, *words)


def load_s8(at: Int64) -> Int32:
    return asm("ld.global.s8 $0, [$1];", [Int32], at)[0]


def load_u16(at: Int32) -> Int32:
    return asm("ld.shared.u16 $0, [$1];", [Int32], at)[0]


def store_u8(at: Int32, word: Int32) -> None:
    asm("st.shared.u8 [$0], $1;", [], at, word)


def store_u16(at: Any, word: Int32) -> None:
    asm(f"st.{'global' if isinstance(at, Int64) else 'shared'}.u16 [$0], $1;", [], at, word)


def store_float(kind: type, at: Any, value: Float32) -> None:
    """Rounded to `kind`: one of the DSL's floats of 32 or 16 bits."""
    if kind is Float32:
        store(at, value)
    else:
        store_u16(at, pack("bf16" if kind is cutlass.BFloat16 else "f16", value, value))


def reduce_shared(op: str, at: Int32, value: Any, condition: Any = None) -> None:
    """An atomic update with no result, such as `add.u32` or `max.s32`."""
    if condition is None:
        asm(f"red.shared.{op} [$0], $1;", [], at, value)
    else:
        asm(f"{{.reg .pred p; setp.ne.b32 p, $2, 0; @p red.shared.{op} [$0], $1;}}", [], at, value, Int32(condition))


def load_matrices(at: Int32, transposed: bool = False) -> list[Int32]:
    """Four 8 x 8 matrices of 16-bit items. Lane `i` gives the address of row `i % 8` of matrix `i // 8`."""
    return asm(
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {vector(0, 4)}, [$4];", [Int32] * 4, at
    )


def store_matrices(at: Int32, words: list[Int32], transposed: bool = False) -> None:
    """The reverse of `load_matrices`, with a matrix for each word."""
    shape = f"m8n8.x{len(words)}{'.trans' * transposed}"
    asm(f"stmatrix.sync.aligned.{shape}.shared.b16 [$0], {vector(1, len(words))};", [], at, *words)


def bulk_copy(target: Int32, source: Int64, size: Any, barrier: Int32, policy: Any) -> None:
    """Global to shared through the copy engine, which counts the bytes on `barrier`."""
    instruction = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    asm(f"{instruction} [$0], [$1], $2, [$3], $4;", [], target, source, size, barrier, Int64(policy))


def async_copy_word(target: Int32, source: Int64) -> None:
    asm("cp.async.ca.shared.global [$0], [$1], 4;", [], target, source)


def async_copy_vector(target: Int32, source: Int64, exists: Any, policy: Int64) -> None:
    """16 bytes, which are zeros unless the source `exists`."""
    copy = "cp.async.cg.shared.global.L2::cache_hint.L2::128B [$0], [$1], 16, p, $3;"
    asm(f"{{.reg .pred p; setp.eq.b32 p, $2, 0; {copy}}}", [], target, source, Int32(exists), policy)


def count_async_copies(barrier: Int32) -> None:
    """Holds the barrier's phase open until this thread's copies so far have landed."""
    asm("cp.async.mbarrier.arrive.shared.b64 [$0];", [], barrier)


def await_async_copies() -> None:
    asm("cp.async.wait_all;", [])


def prefetch_to_l2(source: Int64, size: Int32) -> None:
    asm("cp.async.bulk.prefetch.L2.global [$0], $1;", [], source, size)


def publish_to_async_proxy() -> None:
    """Order this thread's shared stores before later accesses by the tensor cores or the copy engine."""
    asm("fence.proxy.async.shared::cta;", [])
