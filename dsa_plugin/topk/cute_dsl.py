"""Launches our Hopper top-k kernel."""

import functools

import torch

from dsa_plugin.backends import hopper_refusal, sm_count
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.lengths import as_matrix
from dsa_plugin.topk.hopper import MAX_CLUSTER
from dsa_plugin.topk.interface import TopkProblem

NAME = "cute_dsl"
# Whether a pick is paged, and whether it has an offset: slots, positions, and positions plus offsets.
MEANINGS = (True, False), (False, False), (False, True)


def refusal(problem: TopkProblem) -> str | None:
    if problem.page_size.bit_count() != 1:
        return f"takes a page size that is a power of two, not {problem.page_size}"
    return hopper_refusal(problem.device)


@functools.cache
def kernel(paged: bool, has_starts: bool, has_offsets: bool, grouped: bool, /) -> Kernel:
    return Kernel("topk.hopper.kernel", paged, has_starts, has_offsets, grouped)


@functools.lru_cache(maxsize=4096)
def cluster_size(rows: int, sms: int) -> int:
    """The most blocks a row with which all rows still run in one wave.

    A cluster cannot span two GPCs, so each block past the second strands about six more SMs.
    """
    return max((size for size in range(2, MAX_CLUSTER + 1) if rows * size <= sms - 6 * (size - 2)), default=1)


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
    groups: torch.Tensor | None = None,
) -> None:
    launch = kernel(block_table is not None, starts is not None, offsets is not None, groups is not None).launch
    cluster = cluster_size(context_lens.shape[0] * next_n, sm_count(out.device))
    page_bits = page_size.bit_length() - 1
    launch(
        logits,
        as_matrix(context_lens),
        starts,
        block_table,
        offsets,
        groups,
        out,
        next_n,
        page_bits,
        cluster,
        follows_logits,
        use_pdl,
    )
