"""`select_tokens`: checks, the custom op and the public function."""

import functools

import torch

from dsa_plugin.checks import MAX_CONTEXT, Checks, TensorMeta, meta, optional_meta
from dsa_plugin.formats.fp8 import E4M3
from dsa_plugin.formats.index_cache import quantize_index_queries
from dsa_plugin.logits.call import Signature, group_scorer, query_parts
from dsa_plugin.logits.interface import PagedInputs, Queries
from dsa_plugin.logits.schedule import Schedule, schedule_arguments
from dsa_plugin.registration import custom_op
from dsa_plugin.selection.ragged import select_ragged
from dsa_plugin.selection.selector import Selector
from dsa_plugin.topk.interface import TopkProblem
from dsa_plugin.topk.op import check_picks, choose_backend, new_picks


def _check_ragged(checks: Checks, signature: Signature, query_starts: TensorMeta) -> None:
    rows, batch = signature.q.size(0, 3, "R"), signature.context_lens.size(0, 1, "B")
    signature.check_operands(checks, (rows, signature.q.size(1, 3, "H")), rows)
    checks.tensor("context_lens", signature.context_lens, torch.int32, (batch,))
    signature.check_table(checks, batch)
    checks.tensor("query_starts", query_starts, torch.int32, (batch + 1 if isinstance(batch, int) else "B + 1",))
    checks.require(not signature.layout, "schedule and query_starts are both given, expected at most one")


@functools.lru_cache(maxsize=4096)
def _prepare(
    signature: Signature,
    query_starts: TensorMeta | None,
    k: int,
    returns: str,
    offsets: TensorMeta | None,
    out: TensorMeta,
    topk_backend: str,
) -> Selector:
    page_size, pages = signature.kv_cache.size(1, 4, "page_size"), signature.block_table.size(1, 2, "pages")
    with Checks("select_tokens", signature.q.device) as checks:
        if query_starts:
            _check_ragged(checks, signature, query_starts)
        else:
            signature.check(checks)
        if isinstance(page_size, int) and isinstance(pages, int):
            checks.within("the tokens in a row of block_table", pages * page_size, 0, MAX_CONTEXT)
        checks.one_of("returns", returns, ("slots", "positions"))
        checks.require(offsets is None or returns == "positions", "offsets are given, expected returns='positions'")
        check_picks(checks, signature.q.size(0, 3, "R") if query_starts else signature.rows, k, offsets, out)
    score = group_scorer(signature.backend, signature.problem) if query_starts else signature.plan()
    topk = choose_backend(topk_backend, TopkProblem(signature.q.device, int(page_size), k))
    # Rows that share their keys are bound by their math, so a scan would save them nothing.
    two_passes = signature.index_format == "split8" and not query_starts and signature.q.shape[1] == 1
    return Selector(score, topk, returns == "slots", two_passes)


@custom_op()
def _select_tokens(
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    index_format: str,
    backend: str,
    buffer: torch.Tensor | None,
    layout: list[int],
    query_starts: torch.Tensor | None,
    k: int,
    returns: str,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    topk_backend: str,
    use_pdl: bool,
) -> None:
    inputs = PagedInputs(q, q_scales, kv_cache, weights, context_lens, block_table)
    signature = Signature.of(inputs, index_format, backend, buffer, layout)
    select = _prepare(
        signature, optional_meta(query_starts), k, returns, optional_meta(offsets), meta(out), topk_backend
    )
    if out.numel() == 0:
        return
    if query_starts is None:
        select(inputs, buffer, offsets, out, use_pdl)
    else:
        select_ragged(select, inputs, query_starts, offsets, out, use_pdl)


def select_tokens(
    q: Queries,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    k: int,
    *,
    index_format: str = "fp8",
    query_starts: torch.Tensor | None = None,
    schedule: Schedule | None = None,
    returns: str = "slots",
    offsets: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: str = "auto",
    topk_backend: str | None = None,
    use_pdl: bool | None = None,
) -> torch.Tensor:
    """Each query's `k` best-scoring cached tokens, then -1: int32 `[R, k]`.

    With `query_starts` `[B + 1]`, `q` is `[R, H, dim]`, and rows `query_starts[i]` to `query_starts[i + 1]` are the
    last tokens of request `i`. Other rows pick nothing.

    `split8` keys are scored with int8 queries, to which e4m3 ones are first rounded.

    `backend` serves both stages, except that `deep_gemm` has no top-k; `topk_backend` overrides it for the second.
    """
    if index_format == "split8" and isinstance(q, torch.Tensor) and q.dtype == E4M3:
        q, weights = quantize_index_queries(q, weights, index_format=index_format)
    out = new_picks(weights, k) if out is None else out
    _select_tokens(
        *query_parts(q),
        kv_cache,
        weights,
        context_lens,
        block_table,
        index_format,
        *schedule_arguments(schedule, backend),
        query_starts,
        k,
        returns,
        offsets,
        out,
        topk_backend or ("auto" if backend == "deep_gemm" else backend),
        use_pdl is not False,
    )
    return out
