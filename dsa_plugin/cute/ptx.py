"""Inline PTX, and the arithmetic instructions that the DSL has no exact spelling for.

Plain functions in the kernels run while tracing, so their Python loops unroll and their lists are registers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32
from cutlass._mlir.dialects import llvm


def _typed(value: Any) -> Any:
    if isinstance(value, Float32 | Int64):
        return value
    return Float32(value) if isinstance(value, float) else Int32(value)


def _constraint(kind: type) -> str:
    return {Float32: "f", Int64: "l", Int32: "r"}[kind]


def asm(text: str, results: Sequence[type], *operands: Any, pure: bool = False, tied: int = 0) -> list[Any]:
    """`$0` on are the results, then the operands. The last `tied` operands are the results' initial values."""
    values = [_typed(operand) for operand in operands]
    constraints = [f"={_constraint(kind)}" for kind in results]
    constraints += [_constraint(type(value)) for value in values[: len(values) - tied]]
    constraints += [*map(str, range(tied)), *([] if pure else ["~{memory}"])]
    types = [kind.mlir_type for kind in results]  # type: ignore[attr-defined]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    inputs = [value.ir_value() for value in values]
    output = llvm.inline_asm(returned, inputs, text, ",".join(constraints), has_side_effects=not pure)
    if len(results) == 1:
        return [results[0](output)]
    return [kind(llvm.extractvalue(types[i], output, [i])) for i, kind in enumerate(results)]


def compute(text: str, result: type, *operands: Any) -> Any:
    return asm(text, [result], *operands, pure=True)[0]


def vector(first: int, count: int) -> str:
    return "{" + ",".join(f"${first + i}" for i in range(count)) + "}"


def pin(values: Sequence[Any]) -> list[Any]:
    """The same values, which the compiler may now neither compute later nor use earlier than this point."""
    return [asm("", [type(_typed(value))], value, tied=1)[0] for value in values]


def tree(combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else combine(tree(combine, values[::2]), tree(combine, values[1::2]))


def chain(combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """Like `tree`, but in four running results, so that it needs few registers."""
    return tree(combine, [functools.reduce(combine, values[i::4]) for i in range(4)])


def where(condition: Any, chosen: Any, other: Any) -> Any:
    chosen = _typed(chosen)
    suffix = {Float32: "f32", Int64: "b64", Int32: "b32"}[type(chosen)]
    text = f"{{.reg .pred p; setp.ne.b32 p, $1, 0; selp.{suffix} $0, $2, $3, p;}}"
    return compute(text, type(chosen), Int32(condition), chosen, other)


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return compute("fma.rn.f32 $0, $1, $2, $3;", Float32, a, b, c)


def fmax(a: Float32, b: Float32) -> Float32:
    """Ignores a NaN."""
    return compute("max.f32 $0, $1, $2;", Float32, a, b)


def fabs(x: Float32) -> Float32:
    return compute("abs.f32 $0, $1;", Float32, x)


def exp2(x: Float32) -> Float32:
    return compute("ex2.approx.ftz.f32 $0, $1;", Float32, x)


def reciprocal(x: Float32) -> Float32:
    return compute("rcp.approx.ftz.f32 $0, $1;", Float32, x)


def floor(x: Float32) -> Float32:
    return compute("cvt.rmi.f32.f32 $0, $1;", Float32, x)


def square_root(x: Float32) -> Float32:
    return compute("sqrt.approx.ftz.f32 $0, $1;", Float32, x)


def power_of_two(biased_exponent: Int32) -> Float32:
    return (biased_exponent << 23).bitcast(Float32)


def pack(kind: str, low: Float32, high: Float32) -> Int32:
    """Two floats as a pair of `f16`, `satfinite.f16` or `bf16`."""
    return compute(f"cvt.rn.{kind}x2.f32 $0, $2, $1;", Int32, low, high)


def unpack_bf16(pair: Int32) -> tuple[Float32, Float32]:
    return (pair << 16).bitcast(Float32), (pair & -65536).bitcast(Float32)


def unpack_f16(pair: Int32) -> list[Float32]:
    text = "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}"
    return asm(text, [Float32] * 2, pair, pure=True)


def unpack(kind: str, pair: Int32) -> Sequence[Float32]:
    return unpack_bf16(pair) if kind == "bf16" else unpack_f16(pair)


def widen_e4m3(word: Int32) -> list[Int32]:
    """Four e4m3 values as two pairs of f16."""
    text = "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;}"
    return asm(text, [Int32] * 2, word, pure=True)


def warp_multiply(kind: str, a: Sequence[Int32], b: Sequence[Int32], sums: Sequence[Float32]) -> list[Float32]:
    """A warp's MMA of 16 x 16 by 16 x 8, in `f16` or `bf16`."""
    shape = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    return asm(
        f"{shape} {vector(0, 4)}, {vector(4, 4)}, {vector(8, 2)}, {vector(10, 4)};", [Float32] * 4, *a, *b, *sums
    )


def multiply_pairs(kind: str, a: Int32, b: Int32) -> Int32:
    return compute(f"mul.rn.{kind}x2 $0, $1, $2;", Int32, a, b)


def permute(low: Any, high: Any, selectors: Int32) -> Int32:
    """Four of the eight bytes, one for each low nibble. The nibbles must be under 8."""
    return compute("prmt.b32 $0, $1, $2, $3;", Int32, low, high, selectors)


def popcount(bits: Int32) -> Int32:
    return compute("popc.b32 $0, $1;", Int32, bits)


def top_bit(bits: Int32) -> Int32:
    return compute("bfind.u32 $0, $1;", Int32, bits)


def low_bits(count: Int32) -> Int32:
    """A mask of `count` ones, for any count from 0 up."""
    return compute("bmsk.clamp.b32 $0, 0, $1;", Int32, count)


def shift_right(bits: Int32, count: Int32) -> Int32:
    return compute("shr.u32 $0, $1, $2;", Int32, bits, count)


def divide(a: Int32, b: Int32) -> Int32:
    """For operands that are not negative: the DSL's `//` pays for rounding negative ones down."""
    return Int32(Uint32(a) // Uint32(b))


def ceil_divide(a: Int32, b: Int32 | int) -> Int32:
    return divide(a + (b - 1), b)


def remainder(a: Int32, b: Int32 | int) -> Int32:
    return a & (b - 1) if isinstance(b, int) and b.bit_count() == 1 else a - b * divide(a, b)


def _flip(bits: Int32) -> Int32:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def order_key(x: Float32) -> Int32:
    """An integer in the order of the floats, with -0 equal to +0 and NaN lowest.

    Adding zero turns -0 into +0 and any NaN into 0x7FFFFFFF, which the increment wraps round.
    """
    return _flip(compute("add.rn.f32 $0, $1, 0f00000000;", Float32, x).bitcast(Int32)) + 1


def from_order_key(key: Int32) -> Float32:
    return _flip(key - 1).bitcast(Float32)
