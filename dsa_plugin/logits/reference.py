"""The logits in plain torch and float64, on any device. Its time follows the table's width."""

import torch

from dsa_plugin.formats import mxfp4
from dsa_plugin.formats.index_cache import read_index_pages
from dsa_plugin.logits.interface import LogitsProblem, PagedInputs

NAME = "torch"
_CHUNK_VALUES = 1 << 24


def refusal(problem: LogitsProblem) -> str | None:
    return None


def max_next_n(problem: LogitsProblem) -> int:
    return 8


def schedule_size(device: torch.device) -> int:
    return 0


def refresh_schedule(context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None:
    """Every position is scored, so there is nothing to schedule."""


def run(
    problem: LogitsProblem,
    inputs: PagedInputs,
    schedule: torch.Tensor | None,
    width: int,
    dtype: torch.dtype,
    use_pdl: bool,
) -> torch.Tensor:
    q, q_scales, kv_cache, weights, _, block_table, _ = inputs
    batch, next_n, heads, _ = q.shape
    page_size = kv_cache.shape[1]
    out = torch.empty(batch * next_n, width, dtype=dtype, device=q.device)
    table = block_table[:, : -(-width // page_size)].long().clamp(0, len(kv_cache) - 1)
    queries = (q.double() if q_scales is None else mxfp4.dequantize(q, q_scales)).flatten(1, 2)
    gates = weights.double().unsqueeze(1)
    step = max(1, _CHUNK_VALUES // (batch * page_size * max(problem.dim, next_n * heads)))
    for first in range(0, table.shape[1], step):
        keys = read_index_pages(kv_cache, table[:, first : first + step], problem.index_format)
        logits = (gates @ (queries @ keys.mT).relu_().view(batch * next_n, heads, -1)).squeeze(1)
        window = out[:, first * page_size : (first + step) * page_size][:, : logits.shape[1]]
        window.copy_(logits[:, : window.shape[1]])
    return out
