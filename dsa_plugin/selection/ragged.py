"""Selection for prefill, where each request has its own number of query rows.

A request's rows go through the paged kernels in groups, as draft tokens do, so its keys are read in place. Groups are
taken a chunk at a time, which bounds the memory for logits. A row's picks depend on neither.
"""

import torch

from dsa_plugin.formats.slots import scatter_tokens
from dsa_plugin.logits.call import padded_width
from dsa_plugin.logits.interface import PagedInputs
from dsa_plugin.selection import cute_dsl
from dsa_plugin.selection.groups import HEADER, group_rows
from dsa_plugin.selection.selector import Selector, has_own_kernels

# For a chunk. The rest of the promised 512 MiB is for the allocator's rounding and for the table of groups.
CHUNK_BYTES = 448 << 20
# The chunk's picks, and the temporaries of `scatter_tokens`.
_COPIES_OF_PICKS = 4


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
    if has_own_kernels(select.score.backend, select.topk.NAME):
        cute_dsl.select_ragged(
            select.score.problem, inputs, query_starts, select.returns_slots, offsets, out, CHUNK_BYTES, use_pdl
        )
    else:
        _select_on_copies(select, inputs, query_starts, offsets, out, use_pdl)


def _select_on_copies(
    select: Selector,
    inputs: PagedInputs,
    query_starts: torch.Tensor,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    """Each chunk's queries are gathered into a decode batch, which any backend takes."""
    size = select.score.expansion.native
    groups = group_rows(query_starts, inputs.context_lens, len(out), size)
    for chunk in groups.split(_groups_per_chunk(inputs, out.shape[1], size)):
        requests, first_rows, lengths = chunk[:, 0], chunk[:, 1:HEADER], chunk[:, HEADER:].contiguous()
        rows = (first_rows + torch.arange(size, device=out.device)).masked_fill(lengths <= 0, -1)
        batch = PagedInputs(
            inputs.q.view(torch.uint8)[rows].view(inputs.q.dtype),
            None if inputs.q_scales is None else inputs.q_scales[rows],
            inputs.kv_cache,
            inputs.weights[rows.flatten()],
            lengths,
            inputs.block_table[requests],
        )
        picks = out.new_empty(rows.numel(), out.shape[1])
        select(batch, None, None if offsets is None else offsets[rows.flatten()], picks, use_pdl)
        scatter_tokens(out.unsqueeze(1), rows.flatten(), picks)
