"""What `context_lens` means: `[B]` counts all of a request's new tokens, and `[B, n]` is a length a row."""

import torch


def row_lengths(context_lens: torch.Tensor, next_n: int) -> torch.Tensor:
    """The `[B, n]` form."""
    if context_lens.dim() == 2:
        return context_lens
    return context_lens[:, None] + torch.arange(1 - next_n, 1, dtype=torch.int32, device=context_lens.device)


def as_matrix(context_lens: torch.Tensor) -> torch.Tensor:
    """`[B, 1]` or `[B, n]` with no copy, as `cute.lengths.row_length` reads it on the device."""
    return context_lens if context_lens.dim() == 2 else context_lens.unsqueeze(1)
