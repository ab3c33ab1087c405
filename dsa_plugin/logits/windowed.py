"""`fp8_mqa_logits`: each query row scores a window of one flat array of keys.

The keys are copied into pages, which is little beside the rows x keys result. Rows then go through the paged kernels
in groups, as a request's draft tokens do.
"""

import functools

import torch

from dsa_plugin.checks import MAX_CONTEXT, Checks, TensorMeta, meta
from dsa_plugin.formats.fp8 import E4M3
from dsa_plugin.formats.index_cache import INDEX_DIM, index_planes, new_index_cache, served_dim
from dsa_plugin.logits.call import Scorer, group_scorer, padded_width
from dsa_plugin.logits.cute_dsl import HEADS, MAX_NEXT_N
from dsa_plugin.logits.interface import LogitsProblem, PagedInputs
from dsa_plugin.registration import custom_op

GROUP = MAX_NEXT_N
PAGE_SIZE = 64


@functools.lru_cache(maxsize=4096)
def _prepare(
    q: TensorMeta,
    k: TensorMeta,
    k_scale: TensorMeta,
    weights: TensorMeta,
    starts: TensorMeta,
    ends: TensorMeta,
    backend: str,
) -> Scorer:
    rows, heads, dim, keys = q.size(0, 3, "R"), q.size(1, 3, "H"), served_dim(q.size(2, 3, "dim")), k.size(0, 2, "N")
    with Checks("fp8_mqa_logits", q.device) as checks:
        checks.tensor("q", q, E4M3, (rows, heads, dim))
        checks.tensor("k", k, E4M3, (keys, dim))
        checks.tensor("k_scale", k_scale, torch.float32, (keys,))
        checks.tensor("weights", weights, torch.float32, (rows, heads))
        checks.tensor("starts", starts, torch.int32, (rows,))
        checks.tensor("ends", ends, torch.int32, (rows,))
        if isinstance(heads, int):
            checks.within("q.shape[1]", heads, 1, HEADS[-1])
        if isinstance(keys, int):
            checks.within("k.shape[0]", keys, 0, MAX_CONTEXT)
    # Zeros pad the heads and the dimension to what the Hopper kernel takes, and change no logit.
    problem = LogitsProblem(q.device, min(size for size in HEADS if size >= int(heads)), PAGE_SIZE)
    return group_scorer(backend, problem, GROUP)


def _padded(tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _paged(k: torch.Tensor, k_scale: torch.Tensor) -> torch.Tensor:
    pages = -(-len(k) // PAGE_SIZE)
    cache = new_index_cache(pages, PAGE_SIZE, k.device)
    parts = _padded(k.view(torch.uint8), pages * PAGE_SIZE, INDEX_DIM), _padded(k_scale, pages * PAGE_SIZE)
    for plane, part in zip(index_planes(cache), parts, strict=True):
        plane.copy_(part.view(torch.uint8).view(plane.shape))
    return cache


def _fake(q: torch.Tensor, k: torch.Tensor, *_: object) -> torch.Tensor:
    return q.new_empty(-(-q.shape[0] // GROUP) * GROUP, padded_width(k.shape[0]), dtype=torch.float32)


@custom_op(_fake)
def _fp8_mqa_logits(
    q: torch.Tensor,
    k: torch.Tensor,
    k_scale: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    backend: str,
    use_pdl: bool,
) -> torch.Tensor:
    score = _prepare(*map(meta, (q, k, k_scale, weights, starts, ends)), backend)
    if len(q) == 0 or len(k) == 0:
        return _fake(q, k)
    rows, heads, cache = len(q) + -len(q) % GROUP, score.problem.heads, _paged(k, k_scale)
    starts, ends = (_padded(bound.clamp(0, len(k)), rows).view(-1, GROUP) for bound in (starts, ends))
    empty = ends <= starts
    inputs = PagedInputs(
        _padded(q.view(torch.uint8), rows, heads, INDEX_DIM).view(E4M3).unflatten(0, ends.shape),
        None,
        cache,
        _padded(weights, rows, heads),
        ends.masked_fill(empty, 0),
        torch.arange(len(cache), dtype=torch.int32, device=q.device).expand(len(ends), -1),
        starts.masked_fill(empty, len(k)).amin(1),
    )
    return score(inputs, None, len(k), torch.float32, use_pdl)


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    *,
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> torch.Tensor:
    """Score e4m3 keys `[N, dim]`, given with their scales `[N]`, for `q` `[R, H, dim]`.

    The result is `[R, N]`, and row `i` is defined from `starts[i]` up to `ends[i]`. `select_tokens` picks from as many
    rows and keys in bounded memory.
    """
    k, k_scale = kv
    logits = _fp8_mqa_logits(q, k, k_scale, weights, starts, ends, backend, use_pdl is not False)
    return logits[: q.shape[0], : k.shape[0]]
