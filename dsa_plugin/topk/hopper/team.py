"""The blocks of a cluster that select together. Each writes only its own shared memory, and reads the others'."""

from operator import add
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_plugin.cute import memory, sync
from dsa_plugin.cute.ptx import asm, compute, tree, where
from dsa_plugin.topk.hopper import MAX_CLUSTER


class Team(NamedTuple):
    """Either the whole cluster or one block alone. `member` is this block's place in it."""

    size: Int32
    member: Int32


def read_member(team: Team, member: Any, at: Int32, words: int = 1) -> list[Int32]:
    """Words of the shared memory of a member, which must exist."""
    block = cute.arch.block_idx_in_cluster() - team.member + member
    remote = compute("mapa.shared::cluster.u32 $0, $1, $2;", Int32, at, block)
    return memory.load_vector(Int32, remote, words, "shared::cluster")


def _sum_members(team: Team, at: Int32) -> Int32:
    words = [read_member(team, cutlass.min(team.size - 1, member), at)[0] for member in range(MAX_CLUSTER)]
    return tree(add, [where(member < team.size, word, 0) for member, word in enumerate(words)])


@cute.jit
def team_sum(team: Team, at: Int32) -> Int32:
    return memory.load(Int32, at) if team.size == 1 else _sum_members(team, at)


def sync_cluster() -> None:
    """Only shared memory is exchanged, so the device-wide fence of a plain cluster barrier is left out."""
    release, acquire = "release.sync_restrict::shared::cta", "acquire.sync_restrict::shared::cluster"
    asm(f"fence.{release}.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait; fence.{acquire}.cluster;", [])


@cute.jit
def sync_team(team: Team) -> None:
    if team.size > 1:
        sync_cluster()
    else:
        sync.sync_block()


def finish_reading() -> None:
    """No block of a team may exit while another still reads it."""
    asm("barrier.cluster.arrive.relaxed;", [])


@cute.jit
def await_readers(team: Team) -> None:
    if team.size > 1:
        asm("barrier.cluster.wait;", [])
