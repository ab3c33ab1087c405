// Runs a grid one cluster at a time. Each thread is a coroutine, which runs until it has to wait.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "machine.h"

#define STACK_BYTES (FRAME_BYTES + 32768)
#define MAX_THREADS (8 * 1024)
#define MAX_BRANCHES (1 << 20)

Thread *self;
Cluster cluster;
char *fault;

static Thread threads[MAX_THREADS];
static Warp warps[MAX_THREADS / WARP];
static u32 thread_count;
static char (*stacks)[STACK_BYTES];
static void **arguments;
static jmp_buf scheduler, launcher;

void prepare(struct Storage *spans, int count, int seed) {
  storages = spans, storage_count = count, fault = NULL;
  srand48(seed);
}

u32 random_below(u32 limit) { return lrand48() % limit; }

static void describe(FILE *out, Thread *thread) {
  Dim3 block = thread->ctaid;
  fprintf(out, "\n  thread %u of block (%u, %u, %u) at %s", thread->tid.x, block.x, block.y, block.z, thread->at);
}

// Names the running thread, or else the first that waits at each place.
void fail(const char *format, ...) {
  size_t size;
  FILE *out = open_memstream(&fault, &size);
  va_list values;
  va_start(values, format);
  vfprintf(out, format, values);
  va_end(values);
  if (self) describe(out, self);
  for (Thread *thread = threads; !self && thread < threads + thread_count; thread++) {
    Thread *first = threads;
    while (first < thread && (first->exited || first->at != thread->at)) first++;
    if (first == thread && !thread->exited) describe(out, thread);
  }
  fclose(out);
  _longjmp(launcher, 1);
}

void count_branch(void) { require(++self->branches < MAX_BRANCHES, "endless loop"); }

void await_phase(Barrier *barrier, u32 phase) {
  self->awaited = barrier, self->awaited_phase = phase;
  if (barrier->phase == phase && !_setjmp(self->context)) _longjmp(scheduler, 1);
}

static void thread_main(void) {
  kernel(arguments);
  self->exited = true;
  finish_own_copies();
  leave_barriers();
  _longjmp(scheduler, 1);
}

// A context only starts a thread: `swapcontext` would make a system call at every switch.
static bool resume(Thread *thread) {
  if (thread->exited || (thread->started && thread->awaited->phase == thread->awaited_phase)) return false;
  self = thread;
  if (_setjmp(scheduler)) return self = NULL, true;
  if (thread->started) _longjmp(thread->context, 1);
  thread->started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = (stack_t){.ss_sp = stacks[thread - threads], .ss_size = STACK_BYTES};
  makecontext(&start, thread_main, 0);
  return setcontext(&start);
}

static bool run_warp(Thread *lanes, u32 turns) {
  bool ran = false, moving = true;
  for (; moving && turns; turns--, ran |= moving) {
    u32 first = random_below(WARP), stride = random_below(WARP) | 1;
    moving = false;
    for (u32 i = 0; i < WARP; i++) moving |= resume(&lanes[(first + i * stride) % WARP]);
  }
  return ran;
}

// Some warps take 128 turns to another's one, so that a missing barrier lets them get far ahead.
static void run_cluster(void) {
  u32 count = thread_count / WARP, order[count], turns[count];
  for (u32 i = 0; i < count; i++) turns[i] = 1 << random_below(8);
  for (bool ran = true; ran || cluster.bulk_copies;) {
    for (u32 i = 0; i < count; i++) {
      u32 place = random_below(i + 1);
      order[i] = order[place], order[place] = i;
    }
    ran = cluster.bulk_copies;
    land_some_bulk_copies();
    for (u32 i = 0; i < count; i++) ran |= run_warp(&threads[order[i] * WARP], turns[order[i]]);
  }
  require(cluster.barrier.members == 0, "deadlock");
}

static u32 volume(Dim3 shape) { return shape.x * shape.y * shape.z; }
static Dim3 place_in(Dim3 shape, u32 i) { return (Dim3){i % shape.x, i / shape.x % shape.y, i / shape.x / shape.y}; }

static void free_blocks(void) {
  for (Block *block = cluster.blocks; block < cluster.blocks + cluster.size; block++)
    free(block->shared), free(block->mbarriers);
  cluster = (Cluster){};
}

static void start_cluster(Dim3 grid, Dim3 block, u32 size, u32 index, u32 shared_bytes) {
  Dim3 clusters = {grid.x / size, grid.y, grid.z};
  thread_count = size * volume(block);
  cluster = (Cluster){.shared_bytes = shared_bytes, .size = size, .barrier.members = thread_count};
  for (u32 rank = 0; rank < size; rank++)
    cluster.blocks[rank] = (Block){.shared = memset(malloc(shared_bytes), POISON, shared_bytes),
                                   .mbarriers = calloc(shared_bytes / 8, sizeof(Barrier)), .running = volume(block)};
  for (u32 i = 0; i < thread_count; i++) {
    u32 rank = i / volume(block);
    if (i % WARP == 0) warps[i / WARP] = (Warp){.barrier.members = WARP};
    threads[i] = (Thread){
        .tid = place_in(block, i % volume(block)), .ntid = block, .laneid = i % WARP,
        .ctaid = place_in(grid, index * size + rank), .nctaid = grid,
        .clusterid = place_in(clusters, index), .nclusterid = clusters,
        .cluster_ctarank = rank, .cluster_nctarank = size,
        .shared_base = rank * BLOCK_WINDOW + SHARED_START, .warp = &warps[i / WARP], .block = &cluster.blocks[rank]};
  }
}

void simulate(Dim3 grid, Dim3 block, Dim3 cluster_shape, u64 shared_bytes, void **parameters) {
  u32 size = cluster_shape.x;
  self = NULL, thread_count = 0, arguments = parameters;
  stacks = calloc(op_min(size * volume(block), MAX_THREADS), STACK_BYTES);
  if (!_setjmp(launcher)) {
    require(volume(grid) && grid.y < 65536 && grid.z < 65536, "invalid grid (%u, %u, %u)", grid.x, grid.y, grid.z);
    require(volume(block) <= 1024 && volume(block) % WARP == 0, "invalid block of %u threads", volume(block));
    require(size && size <= 8 && size == volume(cluster_shape) && grid.x % size == 0, "invalid cluster of %u", size);
    require(shared_bytes <= 227 * 1024, "invalid launch with %lu bytes of shared memory", shared_bytes);
    for (u32 index = 0; index < volume(grid) / size; index++) {
      start_cluster(grid, block, size, index, shared_bytes);
      run_cluster();
      free_blocks();
    }
  }
  free_blocks();
  free(stacks);
}
