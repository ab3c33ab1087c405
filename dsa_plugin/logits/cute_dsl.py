"""Launches our Hopper logits kernel."""

import functools

import torch

from dsa_plugin.backends import choice_refusal, hopper_refusal, sm_count
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.lengths import as_matrix
from dsa_plugin.logits.interface import LogitsProblem

NAME = "cute_dsl"
MAX_NEXT_N = 8
HEADS = (16, 32, 64)
PAGE_SIZES = (32, 64, 128)


def refusal(problem: LogitsProblem) -> str | None:
    return (
        hopper_refusal(problem.device)
        or choice_refusal("heads", problem.heads, HEADS)
        or choice_refusal("page size", problem.page_size, PAGE_SIZES)
    )


def schedule_size(device: torch.device) -> int:
    return 0


def refresh_schedule(context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None:
    """Each block finds its own share of the keys from the lengths, so no schedule can go stale."""


@functools.cache
def kernel(heads: int, next_n: int, page_size: int, dtype: torch.dtype) -> Kernel:
    return Kernel("logits.hopper.paged", heads, next_n, page_size, str(dtype).removeprefix("torch."))


def run(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule: torch.Tensor | None,
    width: int,
    dtype: torch.dtype,
    use_pdl: bool,
) -> torch.Tensor:
    batch, next_n, heads, _ = q.shape
    out = q.new_empty(batch * next_n, width, dtype=dtype)
    launch = kernel(heads, next_n, kv_cache.shape[1], dtype).launch
    launch(q, kv_cache, weights, as_matrix(context_lens), block_table, out, sm_count(q.device), use_pdl)
    return out
