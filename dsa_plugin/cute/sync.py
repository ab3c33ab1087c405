"""Barriers and warp collectives."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_plugin.cute.ptx import asm, divide, where

WARP = 32
WARPGROUP = 128


def thread_index() -> Int32:
    return cute.arch.thread_idx()[0]


def lane_index() -> Int32:
    return thread_index() & (WARP - 1)


def warp_index() -> Int32:
    """Through a shuffle, which tells the compiler that the whole warp agrees."""
    return cute.arch.make_warp_uniform(thread_index() >> 5)


def await_earlier_kernels() -> None:
    """Under dependent launch, no global memory may be touched before this. The next kernel may then be placed."""
    asm("griddepcontrol.wait; griddepcontrol.launch_dependents;", [])


def sync_block() -> None:
    asm("bar.sync 0;", [])


def sync_group(barrier: Any, threads: int) -> None:
    asm(f"bar.sync $0, {threads};", [], barrier)


def signal_group(barrier: int, threads: int) -> None:
    asm(f"bar.arrive {barrier:d}, {threads};", [])


def any_in_group(barrier: int, threads: int, condition: Boolean) -> Boolean:
    text = (
        f"{{.reg .pred p; setp.ne.b32 p, $1, 0; bar.red.or.pred p, {barrier:d}, {threads}, p; selp.b32 $0, 1, 0, p;}}"
    )
    return asm(text, [Int32], Int32(condition))[0] != 0


def init_mbarrier(barrier: Int32, arrivals: int) -> None:
    asm(f"mbarrier.init.shared.b64 [$0], {arrivals}; fence.mbarrier_init.release.cluster;", [], barrier)


def expect_bytes(barrier: Int32, size: Any) -> None:
    """One arrival, which also announces bulk copies of `size` bytes."""
    asm("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", [], barrier, size)


def arrive_for_warp(barrier: Int32) -> None:
    """One arrival, once all of the warp's lanes are here."""
    text = "{.reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$0];}"
    asm(text, [], barrier)


def await_phase(barrier: Int32, phase: Int32) -> None:
    """Wait until a barrier's `phase`, counted from 0, is complete. Phase -1 always is."""
    text = "{.reg .pred p; WAIT: mbarrier.try_wait.parity.shared.b64 p, [$0], $1; @!p bra WAIT;}"
    asm(text, [], barrier, phase & 1)


def ring_place(step: Int32, stages: int) -> tuple[Int32, Int32]:
    """The stage of a ring that a step uses, and the phase of its barriers; down to a lap before step 0."""
    laps = divide(step + stages, stages)
    return step + stages - laps * stages, laps - 1


def warp_reduce(op: str, value: Int32) -> Int32:
    """`op` is such as `add.s32` or `max.s32`."""
    return asm(f"redux.sync.{op} $0, $1, -1;", [Int32], value)[0]


def sum_first_lanes(value: Int32, lanes: Int32) -> Int32:
    return warp_reduce("add.s32", where(lane_index() < lanes, value, 0))


def butterfly(combine: Callable[[Any, Any], Any], value: Any, distances: Iterable[int]) -> Any:
    for distance in distances:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def scatter_reduce(
    combine: Callable[[Any, Any], Any], values: Sequence[Any], distances: Iterable[int]
) -> list[tuple[Int32, Any]]:
    """Reduce each value over the lanes at `distances`, halving the values that a lane keeps at each exchange.

    Returns this lane's results, each with its index in `values`. With few values, several lanes have the same one.
    """
    kept, first, step = list(values), Int32(0), 1
    for distance in distances:
        if len(kept) == 1:
            kept = [butterfly(combine, kept[0], [distance])]
            continue
        upper = lane_index() & distance
        kept = [
            combine(where(upper, odd, even), cute.arch.shuffle_sync_bfly(where(upper, even, odd), distance))
            for even, odd in zip(kept[::2], kept[1::2], strict=True)
        ]
        first, step = first + where(upper, step, 0), 2 * step
    return [(first + i * step, value) for i, value in enumerate(kept)]


def transpose_in_quad(words: Sequence[Int32]) -> list[Int32]:
    """Among four neighbouring lanes, lane `i` gets word `i` of each."""
    kept = list(words)
    for distance in (1, 2):
        upper = lane_index() & distance
        for low in (0, 3 - distance):
            pair = kept[low], kept[low + distance]
            received = cute.arch.shuffle_sync_bfly(where(upper, *pair), distance)
            kept[low], kept[low + distance] = where(upper, received, pair[0]), where(upper, pair[1], received)
    return kept


def warp_prefix_sum(value: Int32) -> Int32:
    """Inclusive."""
    for distance in (1, 2, 4, 8, 16):
        shuffle = f"shfl.sync.up.b32 below|p, $1, {distance}, 0, -1;"
        text = f"{{.reg .pred p; .reg .b32 below; {shuffle} mov.b32 $0, $1; @p add.s32 $0, $0, below;}}"
        (value,) = asm(text, [Int32], value)
    return value


def ballot(condition: Boolean) -> Int32:
    return Int32(cute.arch.vote_ballot_sync(condition))
