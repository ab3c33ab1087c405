"""`select_tokens`: logits and top-k in one call."""

import functools

import torch

from dsa_plugin.checks import MAX_CONTEXT, Checks, TensorMeta, meta, optional_meta
from dsa_plugin.logits import cute_dsl
from dsa_plugin.logits.op import Scorer, Signature, schedule_arguments
from dsa_plugin.logits.schedule import Schedule
from dsa_plugin.registration import custom_op
from dsa_plugin.topk.interface import TopkBackend, TopkProblem
from dsa_plugin.topk.op import check_picks, choose_backend, new_picks


@functools.lru_cache(maxsize=4096)
def _prepare(
    signature: Signature,
    k: int,
    index_format: str,
    returns: str,
    offsets: TensorMeta | None,
    out: TensorMeta,
    topk_backend: str,
) -> tuple[Scorer, TopkBackend]:
    page_size, pages = signature.kv_cache.size(1, 4, "page_size"), signature.block_table.size(1, 2, "pages")
    with Checks("select_tokens", signature.q.device) as checks:
        signature.check(checks)
        if isinstance(page_size, int) and isinstance(pages, int):
            checks.within("the tokens in a row of block_table", pages * page_size, 0, MAX_CONTEXT)
        checks.one_of("index_format", index_format, ("fp8",))
        checks.one_of("returns", returns, ("slots", "positions"))
        checks.require(offsets is None or returns == "positions", "offsets are given, expected returns='positions'")
        check_picks(checks, signature.rows, k, offsets, out)
    return signature.plan(), choose_backend(topk_backend, TopkProblem(signature.q.device, int(page_size)))


@custom_op()
def _select_tokens(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    backend: str,
    buffer: torch.Tensor | None,
    layout: list[int],
    k: int,
    index_format: str,
    returns: str,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    topk_backend: str,
    use_pdl: bool,
) -> None:
    inputs = q, kv_cache, weights, context_lens, block_table
    signature = Signature._make((*map(meta, inputs), backend, optional_meta(buffer), tuple(layout)))
    score, selector = _prepare(signature, k, index_format, returns, optional_meta(offsets), meta(out), topk_backend)
    if out.numel():
        page_size = kv_cache.shape[1]
        capacity = block_table.shape[1] * page_size
        logits = score(*inputs, buffer, capacity, torch.float32, use_pdl)
        if logits.shape[1] != capacity:
            logits = logits[:, :capacity]
        table = block_table if returns == "slots" else None
        ours = score.backend is cute_dsl
        selector.run(logits, context_lens, q.shape[1], None, table, page_size, offsets, out, use_pdl, ours)


def select_tokens(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    k: int,
    *,
    index_format: str = "fp8",
    schedule: Schedule | None = None,
    returns: str = "slots",
    offsets: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: str = "auto",
    topk_backend: str | None = None,
    use_pdl: bool | None = None,
) -> torch.Tensor:
    """Each query's `k` best-scoring cached tokens, then -1: int32 `[B * n, k]`.

    `backend` serves both stages, except that `deep_gemm` has no top-k; `topk_backend` overrides it for the second.
    """
    out = new_picks(weights, k) if out is None else out
    _select_tokens(
        q,
        kv_cache,
        weights,
        context_lens,
        block_table,
        *schedule_arguments(schedule, backend),
        k,
        index_format,
        returns,
        offsets,
        out,
        topk_backend or ("auto" if backend == "deep_gemm" else backend),
        use_pdl is not False,
    )
    return out
