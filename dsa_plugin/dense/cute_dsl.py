"""Launches our Hopper dense MLA kernels: one splits a large batch, one attends, and one merges."""

import functools
from collections.abc import Callable

import torch

from dsa_plugin.attention.hopper import BLOCK_HEADS, MERGE_TEAMS, RECORD_BYTES, SMALL_BATCH, SPLITS_PER_REQUEST, TILE
from dsa_plugin.attention.partition import block_head_counts, merge_blocks_per_sm, merge_teams
from dsa_plugin.backends import hopper_refusal, sm_count
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.dense.interface import DenseProblem
from dsa_plugin.formats.kv_cache import kv_format_of
from dsa_plugin.lengths import as_matrix

NAME = "cute_dsl"


def refusal(problem: DenseProblem) -> str | None:
    return hopper_refusal(problem.device)


def _block_heads(kv_format: str, heads: int) -> int:
    """A wide block's copies stream 16-bit tokens 3% faster, however many of its heads are padding."""
    return block_head_counts(heads)[-1] if kv_format == "fp8" else BLOCK_HEADS[-1]


def _is_mapped(kv_format: str, heads: int, page_size: int) -> bool:
    """A tensor map's copies are faster only where several blocks read each tile."""
    return kv_format != "fp8" and heads > BLOCK_HEADS[-1] and page_size % TILE == 0


def kernels(kv_format: str, heads: int, page_size: int) -> list[Kernel]:
    variant = _block_heads(kv_format, heads), _is_mapped(kv_format, heads, page_size)
    attend = Kernel("attention.hopper.dense", kv_format, *variant)
    merges = [Kernel("attention.hopper.dense_merge", teams, kv_format == "fp16") for teams in MERGE_TEAMS]
    return [Kernel("attention.hopper.dense_splits"), attend, *merges]


@functools.cache
def _launchers(kv_format: str, heads: int, page_size: int) -> list[Callable[..., None]]:
    """All at once, so that no later batch size compiles."""
    return [kernel.launch for kernel in kernels(kv_format, heads, page_size)]


def _split_count(batch: int, splits_per_wave: int) -> int:
    """Whole waves. A few balance mixed lengths poorly, so up to four of them have room for twice as many splits."""
    needed, doubled = (-(-factor * SPLITS_PER_REQUEST * batch // splits_per_wave) for factor in (1, 2))
    return max(needed, min(doubled, 4)) * splits_per_wave


def _merge_blocks(heads: int, teams: int, sms: int) -> int:
    """About two waves, with up to a warp's lanes of heads in a block: a large batch has few heads to merge."""
    return max(min(heads, 16 * sms // teams), -(-heads // 32))


def run(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    next_n, q, out = q.shape[1], q.flatten(1, 2), out.flatten(1, 2)
    (batch, heads, _), lengths, sms = out.shape, as_matrix(context_lens), sm_count(q.device)
    kv_format = kv_format_of(kv_cache.dtype)
    groups = -(-heads // _block_heads(kv_format, heads))
    per_wave = max(1, sms // groups)
    splits = _split_count(batch, per_wave)
    firsts, owners = lengths.new_empty(batch + 1), lengths.new_empty(splits)
    partials = q.new_empty(splits, heads, RECORD_BYTES, dtype=torch.uint8)

    split, attend, *merges = _launchers(kv_format, heads, kv_cache.shape[1])
    if batch > SMALL_BATCH:
        split(lengths, firsts, owners, next_n, block_table.shape[1] * kv_cache.shape[1], per_wave, use_pdl)
    attend(q, kv_cache, lengths, block_table, firsts, owners, partials, out, softmax_scale, next_n, per_wave, use_pdl)
    teams = merge_teams(splits // batch)
    blocks = _merge_blocks(batch * heads, teams, sms)
    merges[MERGE_TEAMS.index(teams)](partials, firsts, out, blocks, merge_blocks_per_sm(blocks * teams, sms), use_pdl)
