"""Ragged selection on our Hopper kernels, which find a group's queries, pages and picks in place."""

from collections.abc import Iterator

import torch

from dsa_plugin.backends import sm_count
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.logits import cute_dsl as logits_kernels
from dsa_plugin.logits.call import padded_width
from dsa_plugin.logits.interface import LogitsProblem, PagedInputs
from dsa_plugin.selection.groups import HEADER, group_count
from dsa_plugin.topk import cute_dsl as topk_kernels

GROUP = logits_kernels.MAX_NEXT_N
_GROUP_ROWS = Kernel("selection.hopper.groups", GROUP)


def _logits_kernel(heads: int, page_size: int, index_format: str, query_format: str) -> Kernel:
    return logits_kernels.kernel(heads, GROUP, page_size, torch.float32, index_format, query_format, "ragged")


def kernels(heads: int, page_size: int, index_format: str) -> Iterator[Kernel]:
    """For e4m3 queries."""
    yield from (_GROUP_ROWS, _logits_kernel(heads, page_size, index_format, "fp8"))
    yield from (topk_kernels.kernel(paged, False, offsets, True) for paged, offsets in topk_kernels.MEANINGS)


def _at_least_a_group(rows: torch.Tensor) -> torch.Tensor:
    return rows if len(rows) >= GROUP else torch.cat([rows, rows.new_zeros(GROUP, *rows.shape[1:])])


def select(
    problem: LogitsProblem,
    inputs: PagedInputs,
    query_starts: torch.Tensor,
    returns_slots: bool,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    chunk_bytes: int,
    use_pdl: bool,
) -> None:
    """Leaves alone the rows of `out` that have no keys."""
    q, q_scales, kv_cache, weights, context_lens, table, _ = inputs
    groups = table.new_empty(group_count(len(out), len(table), GROUP), HEADER + GROUP)
    _GROUP_ROWS.launch(query_starts, context_lens, groups, len(out), use_pdl)
    q, weights = _at_least_a_group(q)[None], _at_least_a_group(weights)
    q_scales = None if q_scales is None else _at_least_a_group(q_scales)[None]

    score = _logits_kernel(problem.heads, problem.page_size, problem.index_format, problem.query_format).launch
    page_size, sms, slots = problem.page_size, sm_count(out.device), table if returns_slots else None
    capacity = table.shape[1] * page_size
    # Equal chunks, since a small last one would leave most of the GPU idle in its top-k.
    chunks = groups.tensor_split(-(-len(groups) // max(1, chunk_bytes // (4 * GROUP * padded_width(capacity)))))
    logits = weights.new_empty(len(chunks[0]) * GROUP, padded_width(capacity))[:, :capacity]
    for chunk in chunks:
        lengths = chunk[:, HEADER:]
        score(q, q_scales, kv_cache, weights, lengths, table, None, chunk, logits, sms, use_pdl)
        topk_kernels.run(logits, lengths, GROUP, None, slots, page_size, offsets, out, use_pdl, True, chunk)
