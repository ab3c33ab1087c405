"""Launches the variants of our Hopper kernels that only selection uses: for ragged batches, and for two passes."""

import functools
from collections.abc import Iterator

import torch

from dsa_plugin.backends import sm_count
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.lengths import as_matrix
from dsa_plugin.logits import cute_dsl as logits_kernels
from dsa_plugin.logits.call import padded_width
from dsa_plugin.logits.interface import LogitsProblem, PagedInputs
from dsa_plugin.selection.groups import HEADER, group_count
from dsa_plugin.topk import cute_dsl as topk_kernels

GROUP = logits_kernels.MAX_NEXT_N
_GROUP_ROWS = Kernel("selection.hopper.groups", GROUP)


def _logits_kernel(heads: int, page_size: int, index_format: str, query_format: str) -> Kernel:
    return logits_kernels.kernel(heads, GROUP, page_size, torch.float32, index_format, query_format, "ragged")


def ragged_kernels(heads: int, page_size: int, index_format: str) -> Iterator[Kernel]:
    """For queries of a byte a value."""
    yield from (_GROUP_ROWS, _logits_kernel(heads, page_size, index_format, "fp8"))
    yield from (topk_kernels.kernel(paged, False, offsets, True) for paged, offsets in topk_kernels.MEANINGS)


def _new_logits(weights: torch.Tensor, rows: int, capacity: int) -> torch.Tensor:
    return weights.new_empty(rows, padded_width(capacity))[:, :capacity]


def _at_least_a_group(rows: torch.Tensor) -> torch.Tensor:
    return rows if len(rows) >= GROUP else torch.cat([rows, rows.new_zeros(GROUP, *rows.shape[1:])])


def select_ragged(
    problem: LogitsProblem,
    inputs: PagedInputs,
    query_starts: torch.Tensor,
    returns_slots: bool,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    chunk_bytes: int,
    use_pdl: bool,
) -> None:
    """The kernels find a group's queries, pages and picks in place, and leave alone rows that have no keys."""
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
    logits = _new_logits(weights, len(chunks[0]) * GROUP, capacity)
    for chunk in chunks:
        lengths = chunk[:, HEADER:]
        score(q, q_scales, kv_cache, weights, lengths, table, None, chunk, logits, sms, use_pdl)
        topk_kernels.run(logits, lengths, GROUP, None, slots, page_size, offsets, out, use_pdl, True, chunk)


def _scan_kernel(heads: int, page_size: int) -> Kernel:
    return logits_kernels.kernel(heads, 1, page_size, torch.float32, "split8", "fp8", "scanned")


@functools.cache
def _rescoring_kernel(heads: int, page_size: int, paged: bool, has_offsets: bool) -> Kernel:
    return Kernel("selection.hopper.rescoring", heads, page_size, paged, has_offsets)


def two_pass_kernels(heads: int, page_size: int) -> Iterator[Kernel]:
    yield _scan_kernel(heads, page_size)
    yield from (_rescoring_kernel(heads, page_size, *meaning) for meaning in topk_kernels.MEANINGS)


def select_in_two_passes(
    problem: LogitsProblem,
    inputs: PagedInputs,
    returns_slots: bool,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    q, _, kv_cache, weights, context_lens, table, _ = inputs
    shape, lengths, sms = (problem.heads, problem.page_size), as_matrix(context_lens), sm_count(out.device)
    logits = _new_logits(weights, len(out), table.shape[1] * problem.page_size)
    _scan_kernel(*shape).launch(q, None, kv_cache, weights, lengths, table, None, None, logits, sms, use_pdl)
    finish, cluster = (
        _rescoring_kernel(*shape, returns_slots, offsets is not None),
        topk_kernels.cluster_size(len(out), sms),
    )
    finish.launch(logits, q, kv_cache, weights, lengths, table, offsets, out, cluster, use_pdl)
