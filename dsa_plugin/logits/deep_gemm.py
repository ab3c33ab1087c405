"""Adapter for DeepGEMM's paged kernel."""

import importlib
import importlib.util

import torch

from dsa_plugin.backends import choice_refusal, hopper_refusal, sm_count
from dsa_plugin.formats.index_cache import INDEX_DIM
from dsa_plugin.lengths import row_lengths
from dsa_plugin.logits.interface import LogitsProblem, PagedInputs

NAME = "deep_gemm"
_PAGE_SIZE = 64


def refusal(problem: LogitsProblem) -> str | None:
    return (
        hopper_refusal(problem.device)
        or choice_refusal("heads", problem.heads, (32, 64))
        or choice_refusal("page size", problem.page_size, (_PAGE_SIZE,))
        or choice_refusal("dimension", problem.dim, (INDEX_DIM,))
        or choice_refusal("index format", problem.index_format, ("fp8",))
        or (None if importlib.util.find_spec("deep_gemm") else "needs the sgl-deep-gemm package")
    )


def _lengths(context_lens: torch.Tensor, next_n: int) -> torch.Tensor:
    """DeepGEMM scans as far as a request's last row says, and reads out of bounds when lengths are 0."""
    longest = row_lengths(context_lens, next_n).amax(1, keepdim=True)
    return longest.clamp(min=1).expand(-1, next_n).contiguous()


def max_next_n(problem: LogitsProblem) -> int:
    return 2


def schedule_size(device: torch.device) -> int:
    return 2 * (sm_count(device) + 1)


def refresh_schedule(context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None:
    build = importlib.import_module("deep_gemm").get_paged_mqa_logits_metadata
    out.copy_(build(_lengths(context_lens, next_n), _PAGE_SIZE, sm_count(out.device)).flatten())


def run(
    problem: LogitsProblem,
    inputs: PagedInputs,
    schedule: torch.Tensor | None,
    width: int,
    dtype: torch.dtype,
    use_pdl: bool,
) -> torch.Tensor:
    q, _, kv_cache, weights, context_lens, block_table = inputs
    assert schedule is not None
    # It loads keys in groups of pages, so it may follow table entries past a request's length.
    table = block_table.clamp(0, len(kv_cache) - 1).contiguous()
    logits = importlib.import_module("deep_gemm").fp8_paged_mqa_logits(
        q, kv_cache, weights, _lengths(context_lens, q.shape[1]), table, schedule.view(-1, 2), width, clean_logits=False
    )
    return logits.to(dtype).contiguous()
