// Instructions of a whole warp. Its lanes exchange their operands, and then each works out its own results.
#include "machine.h"

// The caller copies these to registers before another thread can run.
static u32 results[4];

u32 *shuffle(Shuffle mode, u32 value, u32 distance, u32 limits, u32 mask) {
  Lanes *lanes = exchange(&value, 1, mask);
  int lane = self->laneid, b = distance % WARP, segment = (limits >> 8) % WARP;
  int first = lane & segment, bound = first | (limits % WARP & ~segment);
  int source = (int[]){lane - b, lane + b, lane ^ b, first | (b & ~segment)}[mode];
  results[1] = mode == shuffle_up ? source >= bound : source <= bound;
  results[0] = (*lanes)[results[1] ? source : lane][0];
  return results;
}

u32 ballot(bool vote, u32 mask) { return REDUCE_WARP(op_or, u32, (u32)vote << self->laneid, mask); }

u32 *load_matrices(u32 address, int count, bool transposed) {
  int group = self->laneid / 4, quad = self->laneid % 4;
  Lanes *lanes = self->laneid < 8 * count ? exchange(in_shared(address, 16), 4, ALL_LANES) : sync_warp(ALL_LANES);
  for (int i = 0; i < count; i++) {
    u16(*rows)[8] = (void *)(*lanes)[8 * i];
    results[i] = transposed ? rows[2 * quad][group] | rows[2 * quad + 1][group] << 16 : (*lanes)[8 * i + group][quad];
  }
  return results;
}

void store_matrices(u32 address, int count, const u32 *words, bool transposed) {
  Lanes *lanes = exchange(words, count, ALL_LANES);
  int matrix = self->laneid / 8, row = self->laneid % 8;
  if (matrix >= count) return;
  u16 *target = in_shared(address, 16);
  for (int column = 0; column < 8; column++) {
    int item = transposed ? 8 * column + row : 8 * row + column;
    target[column] = (*lanes)[item / 2][matrix] >> 16 * (item % 2);
  }
}

// A row of A or a column of B is 32 bytes, in any format.
typedef struct { float items[32]; } Vector;

static Vector widen_vector(Format format, const void *low, const void *high) {
  static float tables[4][1 << 16];
  float *table = tables[format];
  if (table[1] == 0)
    for (u32 bits = 0; bits < 1 << 16; bits++) table[bits] = format == int8 ? (s8)bits : widen(format, bits);
  Vector vector = {};
  if (format == e4m3 || format == int8)
    for (int i = 0; i < 16; i++) vector.items[i] = table[((u8 *)low)[i]], vector.items[16 + i] = table[((u8 *)high)[i]];
  else
    for (int i = 0; i < 8; i++) vector.items[i] = table[((u16 *)low)[i]], vector.items[8 + i] = table[((u16 *)high)[i]];
  return vector;
}

// The vector that a group of four lanes holds in two of their registers.
static Vector fragment(Format format, Lanes *lanes, int group, int low, int high) {
  u32 words[2][4];
  for (int i = 0; i < 4; i++) words[0][i] = (*lanes)[4 * group + i][low], words[1][i] = (*lanes)[4 * group + i][high];
  return widen_vector(format, words[0], words[1]);
}

static void own_rows(Format format, const u32 *a, Vector rows[2]) {
  Lanes *lanes = exchange(a, 4, ALL_LANES);
  for (int r = 0; r < 2; r++) rows[r] = fragment(format, lanes, self->laneid / 4, r, r + 2);
}

// Floats hold 32 products of int8 exactly.
static void add_column(Format format, u32 *sums, const Vector rows[2], Vector column) {
  for (int r = 0; r < 2; r++) {
    float partial[8] = {}, sum = format == int8 ? 0 : FLOAT(sums[2 * r]);
    for (int i = 0; i < 32; i += 8)
      for (int j = 0; j < 8; j++) partial[j] += rows[r].items[i + j] * column.items[i + j];
    for (int j = 0; j < 8; j++) sum += partial[j];
    sums[2 * r] = format == int8 ? sums[2 * r] + (s32)sum : float_bits(sum);
  }
}

u32 *multiply_warp(Format format, const u32 *a, const u32 *b, u32 *sums) {
  Vector rows[2];
  own_rows(format, a, rows);
  Lanes *lanes = exchange(b, 2, ALL_LANES);
  for (int c = 0; c < 2; c++)
    add_column(format, sums + c, rows, fragment(format, lanes, 2 * (self->laneid % 4) + c, 0, 1));
  return sums;
}

static void *own_chunk(u32 address) { return in_shared(self->cluster_ctarank * BLOCK_WINDOW + address, 16); }
static void *swizzled_chunk(u32 address) { return own_chunk(address ^ (address >> 7 & 7) << 4); }

// A chunk of one of an operand's rows. `block` counts the runs of 64 columns in a transposed operand.
static void *operand_chunk(u64 descriptor, int row, int chunk, int block) {
  u32 start = descriptor & 0x3FFF, block_stride = descriptor >> 16 & 0x3FFF, group_stride = descriptor >> 32 & 0x3FFF;
  if (descriptor >> 46 == 0 && chunk < 2)
    return own_chunk((start + chunk * block_stride + row / 8 * group_stride + row % 8) << 4);
  require(descriptor >> 46 == 1 << 16, "only the 128-byte swizzle, and none, are modelled");
  return swizzled_chunk((start + block * block_stride + row / 8 * group_stride + row % 8 * 8 + chunk) << 4);
}

u32 *shared_fragment(u64 descriptor, bool transposed) {
  require(!transposed, "a transposed A is not modelled");
  int row = self->tid.x / WARP % 4 * 16 + self->laneid / 4;
  static u32 words[4];
  for (int i = 0; i < 4; i++) words[i] = ((u32 *)operand_chunk(descriptor, row + i % 2 * 8, i / 2, 0))[self->laneid % 4];
  return words;
}

static Vector shared_column(Format format, u64 descriptor, int column, bool transposed) {
  if (!transposed)
    return widen_vector(format, operand_chunk(descriptor, column, 0, 0), operand_chunk(descriptor, column, 1, 0));
  u16 items[16];
  for (int i = 0; i < 16; i++) items[i] = ((u16 *)operand_chunk(descriptor, i, column / 8 % 8, column / 64))[column % 8];
  return widen_vector(format, items, items + 8);
}

u32 *multiply_warpgroup(Format format, int columns, bool adds, u32 *sums, const u32 *a, u64 b, bool transposed) {
  Vector rows[2];
  own_rows(format, a, rows);
  if (!adds) memset(sums, 0, columns / 2 * sizeof *sums);
  for (int group = 0; group < columns / 8; group++)
    for (int c = 0; c < 2; c++) {
      Vector column = shared_column(format, b, 8 * group + 2 * (self->laneid % 4) + c, transposed);
      add_column(format, sums + 4 * group + c, rows, column);
    }
  return sums;
}
