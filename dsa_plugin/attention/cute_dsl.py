"""Launches our Hopper sparse MLA kernels."""

import functools
from typing import NamedTuple

import torch

from dsa_plugin.attention.hopper import MAX_SPLITS, PARTIAL_FLOATS, SPLITS_PER_THREAD, TILE
from dsa_plugin.attention.interface import AttentionProblem
from dsa_plugin.backends import hopper_refusal, sm_count
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.formats.kv_cache import LATENT_DIM, TOKEN_BYTES, kv_format_of

NAME = "cute_dsl"

# Microseconds that a block takes for a tile, by format and heads a block, when memory keeps up.
_TILE_US = {"fp8": {8: 0.65, 16: 0.7, 32: 0.9, 64: 1.5}, "bf16": {8: 1.2, 16: 1.2, 32: 1.3, 64: 1.7}}
_BLOCK_US = 2.0
_MERGE_US = 1.5
_PARTIAL_BYTES_PER_US = 2e6
_GATHER_BYTES_PER_US = 2.8e6


class Partition(NamedTuple):
    """A block takes `block_heads` of a row's heads, and one of `splits` runs of its picks."""

    block_heads: int
    splits: int


def refusal(problem: AttentionProblem) -> str | None:
    return hopper_refusal(problem.device)


@functools.cache
def _attend_kernel(kv_format: str, block_heads: int, split: bool) -> Kernel:
    return Kernel("attention.hopper.sparse", kv_format, block_heads, split)


@functools.cache
def _merge_kernel(many_splits: bool) -> Kernel:
    return Kernel("attention.hopper.merge", MAX_SPLITS // SPLITS_PER_THREAD if many_splits else 1)


def _block_heads(kv_format: str, heads: int) -> list[int]:
    return [size for size in _TILE_US[kv_format] if size == 8 or size < 2 * heads]


def kernels(kv_format: str, heads: int) -> list[Kernel]:
    """Every kernel that some batch size can need."""
    both = (False, True)
    attend = [_attend_kernel(kv_format, size, split) for size in _block_heads(kv_format, heads) for split in both]
    return attend + [_merge_kernel(many) for many in both]


@functools.lru_cache(maxsize=4096)
def partition(kv_format: str, rows: int, heads: int, k: int, sms: int) -> Partition:
    """The partition with the lowest estimated time."""
    tiles = -(-k // TILE)
    gather_us = rows * k * TOKEN_BYTES[kv_format] / _GATHER_BYTES_PER_US

    def microseconds(choice: Partition) -> float:
        waves = -(-rows * -(-heads // choice.block_heads) * choice.splits // sms)
        tile_us = _TILE_US[kv_format][choice.block_heads]
        attend_us = max(waves * (_BLOCK_US + -(-tiles // choice.splits) * tile_us), gather_us + _BLOCK_US + tile_us)
        partial_bytes = 4 * rows * heads * choice.splits * LATENT_DIM
        return attend_us + (choice.splits > 1) * (_MERGE_US + partial_bytes / _PARTIAL_BYTES_PER_US)

    split_counts = range(1, min(tiles, MAX_SPLITS) + 1)
    return min((Partition(size, n) for size in _block_heads(kv_format, heads) for n in split_counts), key=microseconds)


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
    kv_format = kv_format_of(kv_cache.dtype)
    block_heads, splits = partition(kv_format, rows, heads, indices.shape[1], sm_count(out.device))
    attend = _attend_kernel(kv_format, block_heads, splits > 1).launch
    if splits == 1:
        attend(q_latent, q_rope, kv_cache, indices, out, softmax_scale, splits, use_pdl)
    else:
        partials = out.new_empty(rows, heads + -heads % block_heads, splits * PARTIAL_FLOATS, dtype=torch.float32)
        attend(q_latent, q_rope, kv_cache, indices, partials, softmax_scale, splits, use_pdl)
        _merge_kernel(splits > SPLITS_PER_THREAD).launch(partials, out, splits, use_pdl)
