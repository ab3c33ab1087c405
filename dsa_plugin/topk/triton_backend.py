"""Launches the portable top-k kernels. Triton is imported at the first launch."""

import torch

from dsa_plugin.checks import MAX_K
from dsa_plugin.lengths import as_matrix
from dsa_plugin.topk.interface import TopkProblem
from dsa_plugin.triton_common import launch

NAME = "triton"
# The scores under one maximum: a memory sector.
GROUP = 8
CHUNK = 2048
# What a program holds in registers. Two levels of maxima bring the longest row within it.
MOST_CANDIDATES = GROUP * MAX_K
# For the maxima: as many programs of four warps as an SM can hold.
_PROGRAMS_PER_SM = 16


def refusal(problem: TopkProblem) -> str | None:
    return launch.refusal(problem.device)


def _maxima_count(size: int) -> int:
    """In all the levels above `size` values."""
    groups = -(-size // GROUP)
    return groups + _maxima_count(groups) if size > MOST_CANDIDATES else 0


def _row_strides(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.stride(0) for tensor in tensors]


def run(
    logits: torch.Tensor,
    context_lens: torch.Tensor,
    next_n: int,
    starts: torch.Tensor | None,
    block_table: torch.Tensor | None,
    page_size: int,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    use_pdl: bool,
    follows_logits: bool = False,
) -> None:
    from dsa_plugin.topk.triton_kernels import dsa_group_maxima, dsa_topk

    lengths, (rows, width) = as_matrix(context_lens), logits.shape
    capacity = width if block_table is None else min(width, block_table.shape[1] * page_size)
    maxima = logits.new_empty(rows, _maxima_count(capacity))
    shared = (
        *(logits, maxima, lengths, starts),
        *_row_strides(logits, maxima, starts),
        *lengths.stride(),
        *(lengths.shape[1], next_n, width, capacity),
    )
    parts = max(1, min(capacity // CHUNK, _PROGRAMS_PER_SM * launch.gpu_of(out.device).sms // rows))
    launch.start(dsa_group_maxima, rows * parts, *shared, parts, use_pdl=use_pdl, num_warps=4)
    launch.start(
        dsa_topk,
        rows,
        *shared,
        *(out, block_table, offsets),
        *_row_strides(out, block_table, offsets),
        k=out.shape[1],
        page_size=None if block_table is None else page_size,
        use_pdl=use_pdl,
        num_warps=16,
    )
