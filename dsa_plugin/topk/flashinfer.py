"""Adapter for FlashInfer's top-k, in its deterministic mode."""

import importlib

import torch

from dsa_plugin.backends import Caveat, capability, gpu_refusal, package_refusal
from dsa_plugin.checks import MAX_CONTEXT
from dsa_plugin.lengths import row_lengths
from dsa_plugin.topk.interface import TopkProblem

NAME = "flashinfer"
_FILTERED_MAX_K = 2048
_FILTERED_CAVEAT = Caveat("may rank NaN first, and ranks -0 below +0")
_RADIX_CAVEAT = Caveat(
    f"{_FILTERED_CAVEAT}; with this k or GPU it also breaks ties and orders picks in a way that can change with the "
    "batch, and its blocks wait for one another, so it can hang on a shared GPU"
)


def _filters(device: torch.device, k: int) -> bool:
    """Whether its one kernel that breaks ties by position can run. That takes 128 KiB of shared memory."""
    found = capability(device) or (0, 0)
    return k <= _FILTERED_MAX_K and (found == (8, 0) or 9 <= found[0] <= 11)


def refusal(problem: TopkProblem) -> str | None:
    return (
        gpu_refusal(problem.device, "a GPU of compute capability 8.0 or later", lambda found: found >= (8, 0))
        or (None if problem.page_size.bit_count() == 1 else f"takes pages of a power of two, not {problem.page_size}")
        or package_refusal("flashinfer", "flashinfer-python", "0.7.7")
        or (_FILTERED_CAVEAT if _filters(problem.device, problem.k) else _RADIX_CAVEAT)
    )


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
    (rows, width), k = logits.shape, out.shape[1]
    if width == 0:
        out.fill_(-1)
        return
    if logits.stride(0) < width:
        logits = logits.clone(memory_format=torch.contiguous_format)
    requests = None
    if block_table is None:
        # Only its paged transform takes strided logits. In one huge page 0, a slot is a position.
        block_table, page_size = out.new_zeros(rows, 1), MAX_CONTEXT
    elif next_n > 1:
        requests = torch.arange(rows, dtype=torch.int32, device=out.device) // next_n
    # It checks no bounds, and may read a length as unsigned.
    lengths = row_lengths(context_lens, next_n).flatten().clamp(0, min(width, block_table.shape[1] * page_size))
    if starts is not None:
        starts = starts.clamp(0, width)
        lengths = lengths.minimum(width - starts)

    topk, filters = importlib.import_module("flashinfer.topk"), _filters(out.device, k)
    picks = topk.top_k_page_table_transform(
        logits,
        block_table,
        lengths,
        k,
        row_to_batch=requests,
        deterministic=True,
        tie_break=topk.TopKTieBreak.SMALL if filters else topk.TopKTieBreak.NONE,
        dsa_graph_safe=filters,
        row_starts=starts,
        page_table_row_starts=None if starts is None else torch.zeros_like(starts),
        page_size=page_size,
        out=out if out.is_contiguous() else None,
    )
    if offsets is not None:
        picks = torch.where(picks < 0, picks, picks + offsets.unsqueeze(1))
    if picks is not out:
        out.copy_(picks)
