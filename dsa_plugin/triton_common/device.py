"""Device functions that several Triton kernels use."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dsa_plugin.checks import VECTOR_BYTES

_VECTOR_BITS = tl.constexpr(8 * VECTOR_BYTES)
_WIDEN_PAIR = tl.constexpr("{ .reg .b32 both; cvt.rn.f16x2.e4m3x2 both, $2; mov.b32 {$0, $1}, both; }")


@triton.jit
def follow_previous_kernel(use_pdl: tl.constexpr) -> None:
    if use_pdl:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def advance(pointer: tl.tensor, index: tl.tensor, vector_stride: tl.tensor) -> tl.tensor:
    """By a stride from `launch.vector_stride`, in 64 bits."""
    return pointer + index.to(tl.int64) * vector_stride * (_VECTOR_BITS // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def row_length(
    lengths: tl.tensor, strides: tl.tuple, columns: tl.tensor, next_n: tl.tensor, row: tl.tensor
) -> tl.tensor:
    """A single column is the last token's length, and each token before it sees one key less."""
    request, token = (row // next_n).to(tl.int64), row % next_n
    stored = tl.load(lengths + request * strides[0] + tl.minimum(token, columns - 1) * strides[1])
    return tl.maximum(stored, 0) - tl.minimum(next_n - columns, next_n - 1 - token)


@triton.jit
def widen_e4m3(codes: tl.tensor, has_fp8: tl.constexpr) -> tl.tensor:
    """The exact float16 values of e4m3 bytes."""
    if has_fp8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # With a zero atop its exponent, a code is the float16 of its value over 256, subnormal or not.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        small = bits.to(tl.float16, bitcast=True)
        # NaN's code now reads 1.875, and the largest number 1.75. Only the first overflows, and infinity * 0 is NaN.
        values = tl.fma(small * 36_000.0, tl.zeros_like(small), small * 256.0)
    return values


@triton.jit
def widen_e4m3_pairs(pairs: tl.tensor, has_fp8: tl.constexpr, once: tl.constexpr) -> tl.tensor:
    """Likewise for uint16 `pairs` of them, which doubles the last dimension."""
    if has_fp8:
        # Triton repeats pure code for each layout that its values are used in, and shares the others' in memory.
        low, high = tl.inline_asm_elementwise(
            _WIDEN_PAIR, "=h,=h,h", [pairs], (tl.float16, tl.float16), is_pure=not once, pack=1
        )
    else:
        low, high = widen_e4m3(pairs.to(tl.uint8), has_fp8), widen_e4m3((pairs >> 8).to(tl.uint8), has_fp8)
    return tl.interleave(low, high)


@triton.jit
def low_e4m3_as_bf16(words: tl.tensor, has_fp8: tl.constexpr) -> tl.tensor:
    """The exact value of each word's low byte."""
    return widen_e4m3(words.to(tl.uint8), has_fp8).to(tl.float32).to(tl.bfloat16)
