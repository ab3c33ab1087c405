"""Launches the portable MLA kernels. Triton is imported at the first launch."""

import math

import torch

from dsa_plugin.attention.interface import AttentionProblem
from dsa_plugin.formats.kv_cache import LATENT_DIM, ROPE_DIM
from dsa_plugin.triton_common import launch

NAME = "triton"
MAX_SPLITS = 64
# What a program of the merge holds in registers.
MERGE_FLOATS = 4096
# What a split leaves for a head: its weighted values, peak score and total weight, padded to whole vectors.
RECORD_FLOATS = LATENT_DIM + 4
# One MMA's rows, and its columns for each of a program's four warps.
_BLOCK_HEADS, _TILE = 16, 32


def refusal(problem: AttentionProblem) -> str | None:
    return launch.refusal(problem.device)


def split_count(blocks: int, k: int, gpu: launch.Gpu) -> int:
    """As many as run in one wave, given the blocks of heads in all rows.

    A split of a single tile repays its part of the merge only while it has an SM to itself.
    """
    tiles = k // _TILE
    splits = tiles if blocks * tiles <= gpu.sms else min(gpu.programs // blocks, tiles // 2)
    return max(1, min(splits, MAX_SPLITS))


def merge_parts(splits: int) -> int:
    """Of a head's output. The more splits there are, the fewer of their columns fit one program."""
    return max(1, (LATENT_DIM << (splits - 1).bit_length()) // MERGE_FLOATS)


def run(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    attend(q_latent, q_rope, kv_cache, indices, None, softmax_scale, out, use_pdl)


def attend(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    lengths: torch.Tensor | None,
    softmax_scale: float,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    """With `lengths`, `indices` is a table of pages. A sparse cache's slots are pages of one token."""
    from dsa_plugin.attention.triton_kernels import dsa_merge_splits, dsa_sparse_mla

    (rows, heads, _), page_size, gpu = out.shape, kv_cache.shape[1], launch.gpu_of(out.device)
    k, (request_stride, token_stride) = indices.shape[1] * page_size, (0, 0) if lengths is None else lengths.stride()
    blocks = rows * -(-heads // _BLOCK_HEADS)
    splits = split_count(blocks, k, gpu)
    records = out.new_empty(rows * heads * splits if splits > 1 else 0, RECORD_FLOATS, dtype=torch.float32)
    strides = [launch.vector_stride(tensor, dim) for tensor in (out, q_latent, q_rope) for dim in (0, 1)]
    launch.start(
        dsa_sparse_mla,
        blocks * splits,
        *(out, q_latent, q_rope[..., -ROPE_DIM:], kv_cache, indices, lengths, records),
        *strides,
        slot_stride=launch.vector_stride(kv_cache, 0),
        offset_stride=launch.vector_stride(kv_cache, 1),
        request_stride=request_stride,
        token_stride=token_stride,
        length_columns=0 if lengths is None else lengths.shape[1],
        next_n=rows // len(indices),
        index_stride=indices.stride(0),
        slots=min(len(kv_cache), 2**31 - 1),
        k=k,
        splits=splits,
        log2_scale=softmax_scale * math.log2(math.e),
        heads=heads,
        page_size=page_size,
        block_heads=_BLOCK_HEADS,
        tile=_TILE,
        stages=3,
        has_fp8=gpu.has_fp8,
        # The widened tile takes a program past 99 KB of shared memory, twice which Hopper has.
        widen_once=gpu.capability[0] == 9,
        use_pdl=use_pdl,
        num_warps=4,
    )
    if splits > 1:
        parts = merge_parts(splits)
        arguments = out, records, *strides[:2], splits, parts, heads
        launch.start(dsa_merge_splits, rows * heads * parts, *arguments, use_pdl=use_pdl, num_warps=4)
