"""The ring of key tiles in shared memory."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_plugin.cute import memory, ptx, sync

_ALIGNMENT = 128


class Slot(NamedTuple):
    """A stage of the ring, and the phase of its barriers for one tile."""

    stage: Int32
    phase: Int32
    at: Int32


class Ring:
    """A stage's barriers follow its keys, so a loop carries one address and recomputes none."""

    def __init__(self, shared: memory.SharedMemory, stages: int, tile_bytes: int) -> None:
        self.stages, self.tile_bytes = stages, tile_bytes
        self.region = shared.take(stages, tile_bytes + _ALIGNMENT, _ALIGNMENT)

    def full(self, slot: Slot) -> Int32:
        return slot.at + self.tile_bytes

    def empty(self, slot: Slot) -> Int32:
        return slot.at + (self.tile_bytes + 8)

    def slot(self, step: Int32) -> Slot:
        stage, phase = sync.ring_place(step, self.stages)
        return Slot(stage, phase, self.region[stage])

    def after(self, slot: Slot, steps: int) -> Slot:
        laps = Int32(slot.stage + steps >= self.stages)
        moved = ptx.where(laps, steps - self.stages, steps)
        return Slot(slot.stage + moved, slot.phase + laps, slot.at + moved * self.region.item_bytes)

    @cute.jit
    def initialize(self, readers: int) -> None:
        if sync.thread_index() < self.stages:
            slot = self.slot(sync.thread_index())
            sync.init_mbarrier(self.full(slot), 1)
            sync.init_mbarrier(self.empty(slot), readers)
        sync.sync_block()

    @cute.jit
    def await_tile(self, slot: Slot, exists: Boolean | bool) -> None:
        if exists:
            sync.await_phase(self.full(slot), slot.phase)
