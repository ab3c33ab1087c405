"""`topk`: checks, the custom op and the public function."""

import functools

import torch

from dsa_plugin.backends import choose
from dsa_plugin.checks import MAX_CONTEXT, MAX_K, Checks, TensorMeta, meta, optional_meta
from dsa_plugin.registration import custom_op
from dsa_plugin.topk import cute_dsl, flashinfer, reference, triton_backend
from dsa_plugin.topk.interface import TopkBackend, TopkProblem

BACKENDS: list[TopkBackend] = [cute_dsl, triton_backend, flashinfer, reference]


def choose_backend(requested: str, problem: TopkProblem) -> TopkBackend:
    return choose("top-k", BACKENDS, requested, problem)


def new_picks(rows_like: torch.Tensor, k: int) -> torch.Tensor:
    """An output for any arguments: bad ones are reported by the op, all together."""
    return rows_like.new_empty((*rows_like.shape[:1], min(max(k, 0), MAX_K)), dtype=torch.int32)


def check_picks(checks: Checks, rows: int | str, k: int, offsets: TensorMeta | None, out: TensorMeta) -> None:
    checks.within("k", k, 1, MAX_K)
    checks.tensor("offsets", offsets, torch.int32, (rows,))
    checks.tensor("out", out, torch.int32, (rows, k if 1 <= k <= MAX_K else "k"), dense_dims=1)


@functools.lru_cache(maxsize=4096)
def _prepare(
    logits: TensorMeta,
    lengths: TensorMeta,
    k: int,
    starts: TensorMeta | None,
    block_table: TensorMeta | None,
    page_size: int,
    offsets: TensorMeta | None,
    out: TensorMeta,
    backend: str,
) -> TopkBackend:
    rows, width = logits.size(0, 2, "R"), logits.size(1, 2, "width")
    with Checks("topk", logits.device) as checks:
        checks.tensor("logits", logits, torch.float32, (rows, width), dense_dims=1)
        if isinstance(width, int):
            checks.within("logits.shape[1]", width, 0, MAX_CONTEXT)
        checks.tensor("lengths", lengths, torch.int32, (rows,))
        checks.tensor("starts", starts, torch.int32, (rows,))
        if block_table is not None:
            checks.tensor("block_table", block_table, torch.int32, (rows, "pages"), dense_dims=1)
            checks.require(block_table.size(1, 2, "pages") != 0, "block_table has no columns, expected at least one")
            checks.within("page_size", page_size, 1, MAX_CONTEXT)
            checks.require(offsets is None, "block_table and offsets are both given, expected at most one")
        check_picks(checks, rows, k, offsets, out)
    return choose_backend(backend, TopkProblem(logits.device, page_size if block_table else 1, k))


@custom_op()
def _topk(
    logits: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    starts: torch.Tensor | None,
    block_table: torch.Tensor | None,
    page_size: int,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
    backend: str,
    use_pdl: bool,
) -> None:
    chosen = _prepare(
        meta(logits),
        meta(lengths),
        k,
        optional_meta(starts),
        optional_meta(block_table),
        page_size,
        optional_meta(offsets),
        meta(out),
        backend,
    )
    if out.numel():
        chosen.run(logits, lengths, 1, starts, block_table, page_size, offsets, out, use_pdl)


def topk(
    logits: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    page_size: int = 64,
    offsets: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> torch.Tensor:
    """The `k` best of each row's `lengths` scores from column `starts` on, then -1: int32 `[R, k]`.

    A pick is its position in that window, plus `offsets` if given, or its cache slot if there is a `block_table`.
    """
    out = new_picks(logits, k) if out is None else out
    _topk(logits, lengths, k, starts, block_table, page_size, offsets, out, backend, use_pdl is not False)
    return out
