// The types and arithmetic that the templates in instructions.py use.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef bool pred;
typedef enum { e4m3, f16, bf16, int8 } Format;
typedef union { u32 bits; float value; } Word;

#define FLOAT(bits) ((Word){bits}.value)
#define JOIN(low, high) ((u64)(high) << 32 | (low))
#define MASK(count) ((count) < 64 ? (1ULL << ((count) & 63)) - 1 : ~0ULL)
#define PAIR(format, low, high) (narrow(format, low) | (u32)narrow(format, high) << 16)
#define PAIRWISE(op, format, a, b) \
  PAIR(format, op(widen(format, a), widen(format, b)), op(widen(format, (a) >> 16), widen(format, (b) >> 16)))

#define op_add(a, b) ((a) + (b))
#define op_sub(a, b) ((a) - (b))
#define op_mul(a, b) ((a) * (b))
#define op_div(a, b) ((a) / (b))
#define op_rem(a, b) ((a) % (b))
#define op_and(a, b) ((a) & (b))
#define op_or(a, b) ((a) | (b))
#define op_xor(a, b) ((a) ^ (b))
#define op_min(a, b) ((a) < (b) ? (a) : (b))
#define op_max(a, b) ((a) > (b) ? (a) : (b))
#define op_eq(a, b) ((a) == (b))
#define op_ne(a, b) ((a) < (b) || (a) > (b))  // false for NaN, unlike !=
#define op_lt(a, b) ((a) < (b))
#define op_le(a, b) ((a) <= (b))
#define op_gt(a, b) ((a) > (b))
#define op_ge(a, b) ((a) >= (b))
#define op_nan(a, b) isunordered(a, b)
#define op_num(a, b) !isunordered(a, b)
#define op_ex2 exp2f
#define op_rcp(a) (1 / (a))
#define op_sqrt sqrtf

// A NaN loses, even a signalling one, and -0 is below +0.
static inline float op_fmax(float a, float b) { return isnan(b) || a > b || (a == b && signbit(b)) ? a : b; }
static inline float op_fmin(float a, float b) { return -op_fmax(-a, -b); }
static inline float within_f16(float x) { return fabsf(x) > 65504 ? copysignf(65504, x) : x; }
static inline float flush(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }

u32 float_bits(float x);
float widen(Format format, u32 bits);
u16 narrow(Format format, float x);
float fma_down(float a, float b, float c);
u32 permute(u64 bytes, u32 selector);
u32 look_up_bits(u32 a, u32 b, u32 c, u8 table);
u32 dot_bytes(u32 a, u32 b);
s32 signed_field(s32 a, u8 start, u8 length);
