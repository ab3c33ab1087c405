#include "numbers.h"

#include <fenv.h>

// The GPU's arithmetic gives one NaN only, and `order_key` relies on it.
u32 float_bits(float x) { return isnan(x) ? 0x7FFFFFFF : (Word){.value = x}.bits; }

// Of the lowest item in `bits`.
float widen(Format format, u32 bits) {
  if (format == bf16) return FLOAT(bits << 16);
  if (format == f16) return *(_Float16 *)&bits;
  // An e4m3 code is an f16 with a shorter exponent, whose bias is 8 less.
  return (bits & 0x7F) == 0x7F ? NAN : 256 * widen(f16, (bits & 0x80) << 8 | (bits & 0x7F) << 7);
}

// To f16 or bf16, with ties to even.
u16 narrow(Format format, float x) {
  _Float16 half = x;
  u32 bits = float_bits(x);
  return isnan(x) ? 0x7FFF : format == f16 ? *(u16 *)&half : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float fma_down(float a, float b, float c) {
  volatile float held = c;  // or the compiler may compute outside the change of mode
  fesetround(FE_DOWNWARD);
  held = fmaf(a, b, held);
  fesetround(FE_TONEAREST);
  return held;
}

u32 permute(u64 bytes, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    s8 byte = bytes >> 8 * (selector & 7);
    result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

u32 look_up_bits(u32 a, u32 b, u32 c, u8 table) {
  u32 result = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

u32 dot_bytes(u32 a, u32 b) { return a ? (a & 255) * (b & 255) + dot_bytes(a >> 8, b >> 8) : 0; }

s32 signed_field(s32 a, u8 start, u8 length) {
  int spare = 32 - op_min(length, 32);
  return length ? a >> op_min(start, 31) << spare >> spare : 0;
}
