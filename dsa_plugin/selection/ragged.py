"""Selection for prefill, where each request has its own number of query rows.

A request's rows go through the paged kernels in groups, as draft tokens do, so its keys are read in place. Groups are
taken a chunk at a time, which bounds the memory for logits. A row's picks depend on neither.
"""

from typing import NamedTuple

import torch

from dsa_plugin.formats.slots import scatter_tokens
from dsa_plugin.logits.call import padded_width
from dsa_plugin.logits.interface import PagedInputs
from dsa_plugin.selection.selector import Selector

# For a chunk. The rest of the promised 512 MiB is for the allocator's rounding and for `Groups`.
CHUNK_BYTES = 448 << 20
# The chunk's picks, and the temporaries of `scatter_tokens`.
_COPIES_OF_PICKS = 4


class Groups(NamedTuple):
    """Each group's request `[G]`, and its query rows and their lengths `[G, size]`. Padding is row -1, of length 0."""

    requests: torch.Tensor
    rows: torch.Tensor
    lengths: torch.Tensor


def group_rows(query_starts: torch.Tensor, context_lens: torch.Tensor, rows: int, size: int) -> Groups:
    """Nothing is read on the host, so there are as many groups as any division of the rows among requests needs."""
    batch, device = len(context_lens), context_lens.device
    starts = query_starts.clamp(0, rows)
    counts = (starts.diff() + (size - 1)) // size
    through = counts.cumsum(0)
    group = torch.arange(min(rows, (rows + batch * (size - 1)) // size), device=device)
    requests = torch.searchsorted(through, group, right=True).clamp(max=batch - 1)
    first_rows = starts[requests] + (group - (through - counts)[requests]) * size
    members = first_rows[:, None] + torch.arange(size, device=device)
    later_rows = starts[requests + 1, None] - 1 - members
    lengths = context_lens[requests, None] - later_rows
    return Groups(requests, members.masked_fill(later_rows < 0, -1), lengths.masked_fill(later_rows < 0, 0).int())


def _groups_per_chunk(inputs: PagedInputs, k: int, size: int) -> int:
    (_, heads, query_bytes), pages = inputs.q.shape, inputs.block_table.shape[1]
    words = padded_width(pages * inputs.kv_cache.shape[1]) + _COPIES_OF_PICKS * k + pages + 2 * heads
    return max(1, CHUNK_BYTES // (size * (4 * words + heads * query_bytes)))


def select_ragged(
    select: Selector,
    inputs: PagedInputs,
    query_starts: torch.Tensor,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    """`inputs` has queries `[R, H, dim]`, and `select` takes groups of its native `next_n`."""
    out.fill_(-1)
    if len(inputs.context_lens) == 0:
        return
    size = select.score.expansion.native
    groups = group_rows(query_starts, inputs.context_lens, len(out), size)
    step = _groups_per_chunk(inputs, out.shape[1], size)
    for requests, rows, lengths in zip(*(part.split(step) for part in groups), strict=True):
        chunk = PagedInputs(
            inputs.q.view(torch.uint8)[rows].view(inputs.q.dtype),
            None if inputs.q_scales is None else inputs.q_scales[rows],
            inputs.kv_cache,
            inputs.weights[rows.flatten()],
            lengths,
            inputs.block_table[requests],
        )
        picks = out.new_empty(rows.numel(), out.shape[1])
        select(chunk, None, None if offsets is None else offsets[rows.flatten()], picks, use_pdl)
        scatter_tokens(out.unsqueeze(1), rows.flatten(), picks)
