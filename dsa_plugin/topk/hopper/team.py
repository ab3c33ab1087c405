"""The blocks of a cluster that select together. Each writes only its own shared memory, and reads the others'."""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from dsa_plugin.cute import memory, sync
from dsa_plugin.cute.ptx import asm, compute, tree
from dsa_plugin.topk.hopper import MAX_CLUSTER


class Team(NamedTuple):
    """Either the whole cluster or one block alone. `member` is this block's place in it."""

    size: Int32
    member: Int32


def read_member(team: Team, member: Any, at: Int32, words: int = 1) -> list[Int32]:
    """Words of a member's shared memory; zeros if there is no such member."""
    block = cute.arch.block_idx_in_cluster() - team.member + member
    remote = compute("mapa.shared::cluster.u32 $0, $1, $2;", Int32, at, block)
    return memory.load_vector_if(member < team.size, Int32, remote, words, "shared::cluster")


@cute.jit
def team_sum(team: Team, at: Int32) -> Int32:
    total = Int32(0)
    if team.size == 1:
        total = memory.load(Int32, at)
    else:
        total = tree(lambda a, b: a + b, [read_member(team, member, at)[0] for member in range(MAX_CLUSTER)])
    return total


@cute.jit
def arrive(team: Team) -> None:
    """Only shared memory is exchanged, so the device-wide fence of a plain cluster barrier is left out."""
    if team.size > 1:
        asm("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;", [])


@cute.jit
def wait(team: Team) -> None:
    if team.size > 1:
        asm("barrier.cluster.wait; fence.acquire.sync_restrict::shared::cluster.cluster;", [])


@cute.jit
def sync_team(team: Team) -> None:
    if team.size > 1:
        arrive(team)
        wait(team)
    else:
        sync.sync_block()
