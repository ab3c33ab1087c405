"""Dense MLA in plain torch and float64, on any device. Its time follows the table's width."""

import torch

from dsa_plugin.attention.reference import attend
from dsa_plugin.dense.interface import DenseProblem
from dsa_plugin.formats.kv_cache import token_values
from dsa_plugin.lengths import row_lengths

NAME = "torch"


def refusal(problem: DenseProblem) -> str | None:
    return None


def run(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    page_size = kv_cache.shape[1]
    positions = torch.arange(block_table.shape[1] * page_size, device=q.device)
    for request, lengths in enumerate(row_lengths(context_lens.clamp(min=0), q.shape[1])):
        pages = block_table[request].clamp(0, len(kv_cache) - 1)
        tokens = token_values(kv_cache[pages].flatten(0, 2))
        outside = (pages != block_table[request]).repeat_interleave(page_size)
        for token, length in enumerate(lengths):
            out[request, token] = attend(q[request, token], tokens, outside | (positions >= length), softmax_scale)
