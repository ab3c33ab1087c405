// The state of a simulated cluster, and the operations that the templates in instructions.py use.
#include <setjmp.h>
#include <string.h>

#include "numbers.h"

#define WARP 32
#define ALL_LANES 0xFFFFFFFF
// A shared address has its block's rank in the top byte, and the first kilobyte is the system's.
#define BLOCK_WINDOW (1 << 24)
#define SHARED_START 1024
#define POISON 0xFF  // NaN in every format

typedef struct { u32 x, y, z; } Dim3;
typedef u32 Lanes[WARP][4];

// Serves warps, named barriers, the cluster and mbarriers alike.
typedef struct { u32 phase; int members, arrived, bytes, votes, verdict; bool whole_block; } Barrier;

typedef struct {
  Barrier barrier;
  const char *at;
  Lanes offers[2];  // by phase, since a lane may be one exchange ahead of another
} Warp;

typedef struct {
  u8 *shared;
  Barrier *mbarriers;  // one for each 8 bytes of shared memory
  Barrier named[16];
  int running;
} Block;

typedef struct Copy { void *target, *source; u32 size; Barrier *barrier; struct Copy *next; } Copy;

typedef struct {
  Barrier *awaited;
  u32 awaited_phase, cluster_phase, branches, shared_base;
  bool started, exited;
  const char *at;
  Dim3 tid, ntid, ctaid, nctaid, clusterid, nclusterid;
  u32 laneid, cluster_ctarank, cluster_nctarank;
  Warp *warp;
  Block *block;
  Copy *copies;
  jmp_buf context;
} Thread;

typedef struct { u32 shared_bytes, size; Block blocks[8]; Barrier barrier; Copy *bulk_copies; } Cluster;

extern Thread *self;
extern Cluster cluster;

// scheduler.c
void kernel(void **parameters);
void simulate(Dim3 grid, Dim3 block, Dim3 cluster_shape, u64 shared_bytes, void **parameters);
_Noreturn void fail(const char *format, ...);
void await_phase(Barrier *barrier, u32 phase);
void count_branch(void);
u32 random_below(u32 limit);
#define require(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))

// memory.c
extern struct Storage { u64 start, size; } *storages;
extern int storage_count;
void *in_global(u64 address, u32 size), *in_global_vectors(u64 address, u32 size);
void *in_shared(u32 address, u32 size), *in_cluster(u32 address, u32 size);
void start_bulk_copy(u32 target, u64 source, u32 size, u32 mbarrier), land_some_bulk_copies(void);
void start_box_copy(u32 target, u64 tensor_map, u32 x, u32 y, u32 z, u32 w, u32 mbarrier);
void start_own_copy(u32 target, u64 source, u32 size, bool zeros), count_own_copies(u32 mbarrier), finish_own_copies(void);
#define in_param(address, size) (address)
#define STORE(in_space, address, items) memcpy(in_space(address, sizeof items), items, sizeof items)

// barriers.c
void release_if_complete(Barrier *barrier), leave_barriers(void);
Lanes *exchange(const u32 *words, int count, u32 mask);
u32 arrive_in_block(u32 name, u32 threads, bool vote), sync_block(u32 name, u32 threads, bool vote);
void arrive_in_cluster(void), await_cluster(void);
Barrier *mbarrier_at(u32 address);
void init_mbarrier(u32 address, u32 arrivals), arrive_at_mbarrier(u32 address, u32 bytes);
bool try_mbarrier(u32 address, u32 parity);
#define sync_warp(mask) exchange(NULL, 0, mask)

// collectives.c
typedef enum { shuffle_up, shuffle_down, shuffle_bfly, shuffle_idx } Shuffle;
u32 *shuffle(Shuffle mode, u32 value, u32 distance, u32 limits, u32 mask);
u32 ballot(bool vote, u32 mask);
u32 *load_matrices(u32 address, int count, bool transposed);
void store_matrices(u32 address, int count, const u32 *words, bool transposed);
u32 *multiply_warp(Format format, const u32 *a, const u32 *b, u32 *sums);
u32 *multiply_warpgroup(Format format, int columns, bool adds, u32 *sums, const u32 *a, u64 b, bool transposed);
u32 *shared_fragment(u64 descriptor, bool transposed);
#define ONE(value) ((u32[]){value})
#define REDUCE_WARP(op, type, value, mask) ({                                   \
  Lanes *lanes = exchange(ONE(value), 1, mask);                                 \
  type total = (*lanes)[0][0];                                                  \
  for (int i = 1; i < WARP; i++) total = op(total, (type)(*lanes)[i][0]);       \
  total; })
