"""Divides a ragged batch's query rows into groups, which go through the paged kernels as draft tokens do.

A group is a line of an int32 table: its request, the first of `size` consecutive rows, and each of those rows' length.
A row of another group has length 0. Where there are at least `size` rows, no group reaches past the last.
"""

import torch

# The columns before the lengths.
HEADER = 2


def group_count(rows: int, batch: int, size: int) -> int:
    """Request `i` has the groups from `query_starts[i] // size + i` on, so nothing is summed or read on the host."""
    return rows // size + batch


def group_rows(query_starts: torch.Tensor, context_lens: torch.Tensor, rows: int, size: int) -> torch.Tensor:
    batch, device = len(context_lens), context_lens.device
    starts = query_starts.clamp(0, rows)
    first_groups = starts[:-1] // size + torch.arange(batch, device=device)
    group = torch.arange(group_count(rows, batch, size), device=device)[:, None]
    request = (torch.searchsorted(first_groups, group, right=True) - 1).clamp(min=0)
    start, end = starts[request], starts[request + 1]
    first = start + (group - first_groups[request]) * size
    window = first.clamp(max=rows - size).clamp(min=0)
    row = window + torch.arange(size, device=device)
    lengths = (context_lens[request] - (end - 1 - row)).where((first >= start) & (row >= first) & (row < end), 0)
    return torch.cat([request, window, lengths], 1).int()
