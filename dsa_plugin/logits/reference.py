"""The logits in plain torch and float64, on any device. Its time follows the table's width."""

import torch

from dsa_plugin.formats.index_cache import INDEX_DIM, read_index_pages
from dsa_plugin.logits.interface import LogitsProblem

NAME = "torch"
MAX_NEXT_N = 8
_CHUNK_VALUES = 1 << 24


def refusal(problem: LogitsProblem) -> str | None:
    return None


def schedule_size(device: torch.device) -> int:
    return 0


def refresh_schedule(context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None:
    """Every position is scored, so there is nothing to schedule."""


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
    page_size = kv_cache.shape[1]
    out = torch.empty(batch * next_n, width, dtype=dtype, device=q.device)
    table = block_table[:, : -(-width // page_size)].long().clamp(0, len(kv_cache) - 1)
    queries, gates = q.double().flatten(1, 2), weights.double().unsqueeze(1)
    step = max(1, _CHUNK_VALUES // (batch * page_size * max(INDEX_DIM, next_n * heads)))
    for first in range(0, table.shape[1], step):
        keys, scales = read_index_pages(kv_cache, table[:, first : first + step])
        dots = (queries @ keys.double().mT).relu_().view(batch * next_n, heads, -1)
        logits = (gates @ dots).view(batch, next_n, -1) * scales.unsqueeze(1)
        window = out[:, first * page_size : (first + step) * page_size][:, : logits.shape[2]]
        window.copy_(logits.flatten(0, 1)[:, : window.shape[1]])
    return out
