"""Lengths and tables made safe for DeepGEMM's kernels and for those that follow its scheduler."""

import torch

from dsa_plugin.lengths import row_lengths


def request_lengths(context_lens: torch.Tensor, next_n: int, most: int | None = None) -> torch.Tensor:
    """`[B, 1]`. They scan all of a request's rows equally far, and hang or read out of bounds on an empty request."""
    return row_lengths(context_lens, next_n).amax(1, keepdim=True).clamp(1, most)


def bounded_table(block_table: torch.Tensor, kv_cache: torch.Tensor) -> torch.Tensor:
    """They load keys in groups of pages, so they may follow table entries past a request's length."""
    return block_table.clamp(0, len(kv_cache) - 1).contiguous()
