"""Launches our Hopper logits kernel."""

import functools

import torch

from dsa_plugin.backends import choice_refusal, hopper_refusal, sm_count
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.formats.index_cache import INDEX_DIM
from dsa_plugin.lengths import as_matrix
from dsa_plugin.logits.interface import LogitsProblem, PagedInputs

NAME = "cute_dsl"
MAX_NEXT_N = 8
HEADS = (16, 32, 64)
PAGE_SIZES = (32, 64, 128)


def refusal(problem: LogitsProblem) -> str | None:
    return (
        hopper_refusal(problem.device)
        or choice_refusal("heads", problem.heads, HEADS)
        or choice_refusal("page size", problem.page_size, PAGE_SIZES)
        or choice_refusal("dimension", problem.dim, (INDEX_DIM,))
    )


def max_next_n(problem: LogitsProblem) -> int:
    return MAX_NEXT_N


def schedule_size(device: torch.device) -> int:
    return 0


def refresh_schedule(context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None:
    """Each block finds its own share of the keys from the lengths, so no schedule can go stale."""


# With defaults or keywords, one variant could have several keys, and be loaded again while serving.
@functools.cache
def kernel(
    heads: int, next_n: int, page_size: int, dtype: torch.dtype, index_format: str, query_format: str, batching: str, /
) -> Kernel:
    """`batching` is `paged`; `windowed`, with `starts`; `ragged`, with groups; or `scanned`, for a first pass."""
    dtype_name = str(dtype).removeprefix("torch.")
    return Kernel("logits.hopper.paged", heads, next_n, page_size, dtype_name, index_format, query_format, batching)


def run(
    problem: LogitsProblem,
    inputs: PagedInputs,
    schedule: torch.Tensor | None,
    width: int,
    dtype: torch.dtype,
    use_pdl: bool,
) -> torch.Tensor:
    q, q_scales, kv_cache, weights, context_lens, block_table, starts = inputs
    batch, next_n, heads, _ = q.shape
    out = weights.new_empty(batch * next_n, width, dtype=dtype)
    formats, lengths = (problem.index_format, problem.query_format), as_matrix(context_lens)
    launch = kernel(heads, next_n, problem.page_size, dtype, *formats, "paged" if starts is None else "windowed").launch
    launch(q, q_scales, kv_cache, weights, lengths, block_table, starts, None, out, sm_count(q.device), use_pdl)
    return out
