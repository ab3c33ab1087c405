"""Launches the portable top-k kernel. Triton is imported at the first launch."""

import torch

from dsa_plugin.lengths import as_matrix
from dsa_plugin.topk.interface import TopkProblem
from dsa_plugin.triton_common import launch

NAME = "triton"


def refusal(problem: TopkProblem) -> str | None:
    return launch.refusal(problem.device)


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
    from dsa_plugin.topk.triton_kernels import dsa_topk

    lengths, width = as_matrix(context_lens), logits.shape[1]
    tensors = out, logits, lengths, starts, block_table, offsets
    launch.start(
        dsa_topk,
        len(out),
        *tensors,
        *(0 if tensor is None else tensor.stride(0) for tensor in tensors),
        token_stride=lengths.stride(1),
        length_columns=lengths.shape[1],
        next_n=next_n,
        width=width,
        capacity=width if block_table is None else min(width, block_table.shape[1] * page_size),
        k=out.shape[1],
        page_size=None if block_table is None else page_size,
        use_pdl=use_pdl,
        num_warps=16,
    )
