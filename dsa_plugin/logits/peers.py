"""What the adapters for other libraries' logits kernels share."""

import torch

from dsa_plugin.lengths import row_lengths


def request_lengths(context_lens: torch.Tensor, next_n: int) -> torch.Tensor:
    """`[B, 1]`. Kernels like DeepGEMM's scan a request's rows equally far, and run out of bounds on a length of 0."""
    return row_lengths(context_lens, next_n).amax(1, keepdim=True).clamp(min=1)


def bounded_table(block_table: torch.Tensor, kv_cache: torch.Tensor) -> torch.Tensor:
    """Kernels like DeepGEMM's load keys in groups of pages, so they may follow entries past a request's length."""
    return block_table.clamp(0, len(kv_cache) - 1).contiguous()
