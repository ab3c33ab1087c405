// Checks every address, and delays copies.
#include <stdlib.h>

#include "machine.h"

struct Storage *storages;
int storage_count;

static void *global_range(u64 address, u32 size, u32 alignment) {
  require((address | size) % alignment == 0, "misaligned global access of %u bytes at %#lx", size, address);
  for (struct Storage *storage = storages; storage < storages + storage_count; storage++)
    if (size <= storage->size && address - storage->start <= storage->size - size) return (void *)address;
  fail("global access of %u bytes at %#lx is outside the arguments' storage", size, address);
}

static void *shared_range(u32 address, u32 size, u32 alignment) {
  u32 rank = address / BLOCK_WINDOW, offset = address % BLOCK_WINDOW - SHARED_START;
  require(((address | size) & (alignment - 1)) == 0, "misaligned shared access of %u bytes at %d", size, offset);
  require(rank < cluster.size && (u64)offset + size <= cluster.shared_bytes,
          "shared access of %u bytes at %#x is outside the launch's %u bytes", size, address, cluster.shared_bytes);
  require(cluster.blocks[rank].running, "shared access to block %u of the cluster, which has exited", rank);
  return cluster.blocks[rank].shared + offset;
}

void *in_global(u64 address, u32 size) { return global_range(address, size, size); }
void *in_global_vectors(u64 address, u32 size) { return global_range(address, size, 16); }
void *in_cluster(u32 address, u32 size) { return shared_range(address, size, size); }

void *in_shared(u32 address, u32 size) {
  require(address / BLOCK_WINDOW == self->cluster_ctarank, "shared access at %#x is outside the block", address);
  return in_cluster(address, size);
}

// A real copy may land at any time from now on, so the target's old contents are lost at once.
static void enqueue(Copy **list, void *target, void *source, u32 size, Barrier *barrier) {
  Copy *copy = malloc(sizeof *copy);
  *copy = (Copy){memset(target, POISON, size), source, size, barrier, *list};
  *list = copy;
}

static void land(Copy **list) {
  Copy *copy = *list;
  memcpy(copy->target, copy->source, copy->size);
  if (copy->barrier) copy->barrier->bytes -= copy->size, release_if_complete(copy->barrier);
  *list = copy->next;
  free(copy);
}

void start_bulk_copy(u32 target, u64 source, u32 size, u32 mbarrier) {
  enqueue(&cluster.bulk_copies, shared_range(target, size, 16), in_global_vectors(source, size), size,
          mbarrier_at(mbarrier));
}

// The fields of the opaque `CUtensorMap` that the DSL's host code fills. Sizes are stored less one.
typedef struct __attribute__((packed)) {
  u64 start;
  u32 mode, stride_vectors[4], strides_high, last[5];
  u8 element_steps[3], box_last[5];
} TensorMap;

// Only 16-bit items in rows of 128 bytes, under their swizzle, and a box that lies within the tensor.
void start_box_copy(u32 target, u64 tensor_map, u32 x, u32 y, u32 z, u32 w, u32 mbarrier) {
  const TensorMap *map = (void *)tensor_map;
  u32 corner[] = {x, y, z, w}, rows = map->box_last[1] + 1;
  require(map->box_last[0] == 63 && !map->box_last[3] && !map->strides_high && target % 1024 == 0, "box not modelled");
  u64 start = map->start + 2 * x;
  for (int i = 0; i < 4; i++) {
    require((u64)corner[i] + map->box_last[i] <= map->last[i], "the box leaves dimension %d of its tensor map", i);
    if (i) start += 16ul * corner[i] * map->stride_vectors[i - 1];
  }
  for (u32 row = 0; row < rows * (map->box_last[2] + 1); row++) {
    u64 source = start + 16ul * (row % rows * map->stride_vectors[0] + row / rows * map->stride_vectors[1]);
    for (u32 vector = 0; vector < 8; vector++)
      start_bulk_copy(target + 128 * row + 16 * (vector ^ row % 8), source + 16 * vector, 16, mbarrier);
  }
}

void land_some_bulk_copies(void) {
  for (Copy **list = &cluster.bulk_copies; *list;)
    if (random_below(16) == 0) land(list);
    else list = &(*list)->next;
}

void start_own_copy(u32 target, u64 source, u32 size, bool zeros) {
  static u8 nothing[16];
  enqueue(&self->copies, in_shared(target, size), zeros ? nothing : in_global(source, size), size, NULL);
}

// From here on they are bulk copies whose bytes the barrier expects.
void count_own_copies(u32 mbarrier) {
  for (Copy *copy; (copy = self->copies); cluster.bulk_copies = copy) {
    self->copies = copy->next, copy->next = cluster.bulk_copies;
    copy->barrier = mbarrier_at(mbarrier), copy->barrier->bytes += copy->size;
  }
}

void finish_own_copies(void) {
  while (self->copies) land(&self->copies);
}
