#include "machine.h"

void release_if_complete(Barrier *barrier) {
  if (barrier->arrived < barrier->members || barrier->bytes) return;
  *barrier = (Barrier){.phase = barrier->phase + 1, .members = barrier->members, .verdict = barrier->votes};
}

// Returns the phase that was joined.
static u32 arrive(Barrier *barrier) {
  u32 phase = barrier->phase;
  barrier->arrived++;
  release_if_complete(barrier);
  return phase;
}

// Barriers of a whole block or cluster do not wait for threads that have exited.
void leave_barriers(void) {
  Block *block = self->block;
  for (Barrier *barrier = block->named; barrier < block->named + 16; barrier++)
    if (barrier->whole_block) barrier->members--, release_if_complete(barrier);
  block->running--;
  cluster.barrier.members--;
  cluster.barrier.arrived -= self->cluster_phase > cluster.barrier.phase;
  if (cluster.barrier.arrived) release_if_complete(&cluster.barrier);
}

// Waits for the whole warp, and returns the words of each lane.
Lanes *exchange(const u32 *words, int count, u32 mask) {
  Warp *warp = self->warp;
  require(mask == ALL_LANES, "collectives of part of a warp are not modelled");
  require(!warp->barrier.arrived || warp->at == self->at, "the warp has diverged, with other lanes at %s", warp->at);
  warp->at = self->at;
  Lanes *offers = &warp->offers[warp->barrier.phase & 1];
  for (int i = 0; i < count; i++) (*offers)[self->laneid][i] = words[i];
  await_phase(&warp->barrier, arrive(&warp->barrier));
  return offers;
}

// No count of `threads` means the whole block.
u32 arrive_in_block(u32 name, u32 threads, bool vote) {
  require(name < 16 && threads % WARP == 0, "invalid barrier %u of %u threads", name, threads);
  sync_warp(ALL_LANES);
  Barrier *barrier = &self->block->named[name];
  int members = threads ?: self->block->running;
  require(!barrier->arrived || barrier->members == members, "others wait here for %d threads", barrier->members);
  barrier->members = members, barrier->whole_block = !threads, barrier->votes += vote;
  return arrive(barrier);
}

// Returns the number of votes.
u32 sync_block(u32 name, u32 threads, bool vote) {
  Barrier *barrier = &self->block->named[name % 16];
  await_phase(barrier, arrive_in_block(name, threads, vote));
  return barrier->verdict;
}

void arrive_in_cluster(void) {
  require(self->cluster_phase <= cluster.barrier.phase, "second arrival at the cluster's barrier");
  self->cluster_phase = arrive(&cluster.barrier) + 1;
}

void await_cluster(void) { await_phase(&cluster.barrier, self->cluster_phase - 1); }

static Barrier *mbarrier_slot(u32 address) {
  return &self->block->mbarriers[((u8 *)in_shared(address, 8) - self->block->shared) / 8];
}

void init_mbarrier(u32 address, u32 arrivals) { *mbarrier_slot(address) = (Barrier){.members = arrivals}; }

Barrier *mbarrier_at(u32 address) {
  Barrier *barrier = mbarrier_slot(address);
  require(barrier->members, "the mbarrier is not initialized");
  return barrier;
}

void arrive_at_mbarrier(u32 address, u32 bytes) {
  Barrier *barrier = mbarrier_at(address);
  require(barrier->arrived < barrier->members, "more than %d arrivals in a phase of the mbarrier", barrier->members);
  barrier->bytes += bytes;
  arrive(barrier);
}

// Sleeping instead of spinning lets the scheduler see a deadlock. A thread that wakes two phases late fails again.
bool try_mbarrier(u32 address, u32 parity) {
  Barrier *barrier = mbarrier_at(address);
  if (barrier->phase % 2 == parity) await_phase(barrier, barrier->phase);
  return barrier->phase % 2 != parity;
}
