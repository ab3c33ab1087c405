"""Launches our Hopper sparse MLA kernels."""

import functools
from collections.abc import Sequence

import torch

from dsa_plugin.attention.hopper import MERGE_TEAMS, RECORD_BYTES
from dsa_plugin.attention.interface import AttentionProblem
from dsa_plugin.attention.partition import (
    Launch,
    can_pair,
    merge_blocks_per_sm,
    merge_teams,
    partition,
    sparse_head_counts,
)
from dsa_plugin.backends import hopper_refusal, sm_count
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.formats.kv_cache import kv_format_of

NAME = "cute_dsl"


def refusal(problem: AttentionProblem) -> str | None:
    return hopper_refusal(problem.device)


@functools.cache
def _attend_kernel(kv_format: str, block_heads: int, split: bool, paired: bool) -> Kernel:
    return Kernel("attention.hopper.sparse", kv_format, block_heads, split, paired)


@functools.cache
def _merge_kernel(teams: int) -> Kernel:
    return Kernel("attention.hopper.merge", teams)


def kernels(kv_format: str, heads: int) -> list[Kernel]:
    """Every kernel that some batch size can need."""
    sizes = sparse_head_counts(kv_format, heads)
    attend = [_attend_kernel(kv_format, size, split, False) for size in sizes for split in (False, True)]
    if can_pair(kv_format, heads):
        attend.append(_attend_kernel(kv_format, sizes[-1], False, True))
    return attend + [_merge_kernel(teams) for teams in MERGE_TEAMS]


def _launch(
    launch: Launch, tensors: Sequence[torch.Tensor], kv_cache: torch.Tensor, softmax_scale: float, use_pdl: bool
) -> None:
    (rows, block_heads, splits, paired), (q_latent, q_rope, indices, out) = launch, tensors
    attend = _attend_kernel(kv_format_of(kv_cache.dtype), block_heads, splits > 1, paired).launch
    if splits == 1:
        attend(q_latent, q_rope, kv_cache, indices, out, softmax_scale, splits, use_pdl)
        return
    heads, teams = out.shape[1], merge_teams(splits)
    partials = out.new_empty(rows, heads + -heads % block_heads, splits * RECORD_BYTES, dtype=torch.uint8)
    attend(q_latent, q_rope, kv_cache, indices, partials, softmax_scale, splits, use_pdl)
    blocks_per_sm = merge_blocks_per_sm(rows * heads * teams, sm_count(out.device))
    _merge_kernel(teams).launch(partials, out, splits, blocks_per_sm, use_pdl)


def run(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    rows, heads, _ = out.shape
    tensors, first = (q_latent, q_rope, indices, out), 0
    for launch in partition(kv_format_of(kv_cache.dtype), rows, heads, indices.shape[1], sm_count(out.device)):
        own = tensors if launch.rows == rows else [tensor.narrow(0, first, launch.rows) for tensor in tensors]
        _launch(launch, own, kv_cache, softmax_scale, use_pdl)
        first += launch.rows
