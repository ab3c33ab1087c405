"""A small hard input for each stage. A trial returns how the plan's backend differs from the reference, or None.

Inputs and references are made on the CPU, from a generator of their own, so the engine's seed is untouched. Sizes that
fill a GPU come from repeating a small input, so the reference stays quick.
"""

import functools
import math
from collections.abc import Callable

import torch

import dsa_plugin
from dsa_plugin.attention.hopper import PREFILL_ROWS
from dsa_plugin.formats.index_cache import INDEX_DIM, read_index_pages
from dsa_plugin.formats.kv_cache import QK_DIM
from dsa_plugin.formats.split8 import ONE_PASS_LENGTH
from dsa_plugin.lengths import row_lengths
from dsa_plugin.logits.op import paged_mqa_logits
from dsa_plugin.plan import Plan

# Of a logit's expected size, and of an attention row's norm. Rounding stays under a third of it.
TOLERANCE = 0.01
_POOL_TOKENS = 1024
_POISON = 255


def _normal(draw: torch.Generator, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=draw, dtype=torch.float32, device="cpu")


def _integers(draw: torch.Generator, low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape, generator=draw, dtype=torch.int32, device="cpu")


def _count(size: int) -> torch.Tensor:
    return torch.arange(size, dtype=torch.int32, device="cpu")


def _lengths(*lengths: int) -> torch.Tensor:
    return torch.tensor(lengths, dtype=torch.int32, device="cpu")


def _queries(plan: Plan, draw: torch.Generator, *rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    q = _normal(draw, *rows, plan.shape.index_heads, INDEX_DIM)
    weights = _normal(draw, math.prod(rows), plan.shape.index_heads)
    return dsa_plugin.quantize_index_queries(q, weights, index_format=plan.index_format)


def _gaussian_keys(plan: Plan, draw: torch.Generator, tokens: int) -> torch.Tensor:
    page_size = plan.shape.page_size
    cache = dsa_plugin.new_index_cache(-(-tokens // page_size), page_size, "cpu", index_format=plan.index_format)
    keys = _normal(draw, len(cache) * page_size, INDEX_DIM)
    dsa_plugin.write_index_keys(cache, _count(len(keys)), keys, index_format=plan.index_format)
    return cache


def _logits_at(next_n: int, plan: Plan, device: torch.device, draw: torch.Generator) -> str | None:
    page_size, index_format = plan.shape.page_size, plan.index_format
    pages, longest = -(-_POOL_TOKENS // page_size), 120_001 if device.type == "cuda" else 1501
    # Keys differ widely in size, and in every fifth so do its parts. The page after them is NaN.
    keys = _normal(draw, pages * page_size, INDEX_DIM) * 2.0 ** _integers(draw, -6, 6, pages * page_size, 1)
    keys[::5, : INDEX_DIM // 4] *= 2**16
    cache = dsa_plugin.new_index_cache(pages + 1, page_size, "cpu", index_format=index_format).fill_(_POISON)
    dsa_plugin.write_index_keys(cache, _count(len(keys)), keys, index_format=index_format)
    lengths = _lengths(2 * page_size + 1, 0, longest)
    table = _integers(draw, 0, pages, len(lengths), -(-longest // page_size))
    table[_count(table.shape[1]) * page_size >= lengths[:, None]] = pages
    q, weights = _queries(plan, draw, len(lengths), next_n)

    def score(table: torch.Tensor, width: int, backend: str, on: torch.device | str) -> torch.Tensor:
        inputs = q.to(on), cache.to(on), weights.to(on), lengths.to(on), table.to(on)
        return paged_mqa_logits(index_format, *inputs, None, width, backend=backend, use_pdl=plan.use_pdl).cpu()

    pool = _count(pages).repeat(len(lengths), 1)
    logits, by_slot = score(table, longest, plan.logits_backend, device), score(pool, len(keys), "torch", "cpu")
    key_sizes = read_index_pages(cache, pool[0], index_format).norm(dim=1)
    query_sizes = (q.float().flatten(0, 1) * weights[..., None]).flatten(1).norm(dim=1) / INDEX_DIM**0.5
    slots = (table[..., None] * page_size + _count(page_size)).flatten(1)
    for row, length in enumerate(row_lengths(lengths, next_n).flatten().clamp(min=0).tolist()):
        seen = slots[row // next_n, :length]
        right = (logits[row, :length] - by_slot[row, seen]).abs() <= TOLERANCE * query_sizes[row] * key_sizes[seen]
        if not right.all():
            return f"{int((~right).sum())} of a row's {length} logits are wrong at next_n {next_n}"
    return None


def _logits(plan: Plan, device: torch.device, draw: torch.Generator) -> str | None:
    return next(filter(None, (_logits_at(next_n, plan, device, draw) for next_n in plan.native_next_ns)), None)


def _topk(plan: Plan, device: torch.device, draw: torch.Generator) -> str | None:
    """Compares the picked scores, since an adapter may order its picks and break ties in its own way."""
    k, page_size = plan.shape.top_k, plan.shape.page_size
    pages = -(-(40_000 if device.type == "cuda" else 3 * k) // page_size)
    width = pages * page_size
    normal = _normal(draw, width)
    # Ordinary scores, a plateau and a crowd at the cutoff, a short row and two empty ones.
    scores = torch.stack([normal, (normal - 3).relu(), 1 + 1e-4 * normal, -normal, normal, normal])
    lengths = _lengths(width - 3, width, width - page_size - 1, k - 1, 0, -1)
    expected = dsa_plugin.topk(scores, lengths, k, backend="torch")
    scores = scores.masked_fill(_count(width) >= lengths[:, None], torch.inf)
    table, offsets = _count(pages).flip(0).repeat(len(scores), 1), _count(len(scores)) * width

    select = functools.partial(
        dsa_plugin.topk, scores.to(device), lengths.to(device), k, backend=plan.topk_backend, use_pdl=plan.use_pdl
    )
    positions, shifted = select().cpu(), select(offsets=offsets.to(device)).cpu()
    slots = select(block_table=table.to(device), page_size=page_size).cpu()
    meanings = {
        "positions": (positions, positions),
        "slots": (slots, (pages - 1 - slots // page_size) * page_size + slots % page_size),
        "positions plus offsets": (shifted, shifted - offsets[:, None]),
    }
    for name, (indices, places) in meanings.items():
        for row, valid in enumerate(expected >= 0):
            chosen = places[row, valid].unique()
            in_window = (indices[row, ~valid] == -1).all() and ((chosen >= 0) & (chosen < lengths[row])).all()
            best = scores[row, expected[row, valid]].sort().values
            if not (in_window and torch.equal(scores[row, chosen].sort().values, best)):
                return f"its {name} are not the best {k} of a row of {int(lengths[row])}"
    if plan.has_prefill_kernels and (fault := _prefill(plan, device, draw)):
        return fault
    return _two_passes(plan, device, draw) if plan.has_two_pass_kernels else None


def _two_passes(plan: Plan, device: torch.device, draw: torch.Generator) -> str | None:
    k, lengths = plan.shape.top_k, _lengths(ONE_PASS_LENGTH + 1001, ONE_PASS_LENGTH)
    cache, (q, weights) = _gaussian_keys(plan, draw, int(lengths[0])), _queries(plan, draw, len(lengths), 1)
    inputs = q, cache, weights, lengths, _count(len(cache)).flip(0).repeat(len(lengths), 1)
    select = functools.partial(dsa_plugin.select_tokens, k=k, index_format=plan.index_format, use_pdl=plan.use_pdl)
    picks = select(*(tensor.to(device) for tensor in inputs), backend=plan.logits_backend).cpu()
    for ours, expected in zip(picks, select(*inputs, backend="torch"), strict=True):
        if (missed := int(torch.isin(expected, ours, invert=True).sum())) > 1 + TOLERANCE * k:
            return f"its two passes miss {missed} of a row's {k} picks"
    return None


def _prefill(plan: Plan, device: torch.device, draw: torch.Generator) -> str | None:
    """Compares with decode's kernels, which have had their trials."""
    k, new = plan.shape.top_k, _lengths(11, 0, 3)
    cache = _gaussian_keys(plan, draw, 3 * k)
    lengths, table = _lengths(3 * k - 1, 9, k + 1), _integers(draw, 0, len(cache), len(new), len(cache))
    starts = torch.cat([_lengths(0), new.cumsum(0).int()])
    requests = _count(len(new)).repeat_interleave(new)
    visible = lengths[requests] - (starts[requests + 1] - 1 - _count(len(requests)))
    q, weights = _queries(plan, draw, len(requests))

    def select(*inputs: torch.Tensor, query_starts: torch.Tensor | None = None) -> torch.Tensor:
        q, lengths, table = (tensor.to(device) for tensor in inputs)
        return dsa_plugin.select_tokens(
            *(q, cache.to(device), weights.to(device), lengths, table, k),
            query_starts=query_starts,
            index_format=plan.index_format,
            backend=plan.logits_backend,
            use_pdl=plan.use_pdl,
        )

    prefilled = select(q, lengths, table, query_starts=starts.to(device))
    decoded = select(q[:, None], visible, table[requests])
    return None if torch.equal(prefilled, decoded) else "its picks in prefill differ from those in decode"


def _attention(plan: Plan, device: torch.device, draw: torch.Generator) -> str | None:
    heads, k, scale = plan.shape.heads, plan.shape.top_k, QK_DIM**-0.5
    # Later slots are larger, so that the softmax's peak keeps moving. The first and last, where -1 would land, are NaN.
    tokens = _normal(draw, _POOL_TOKENS, QK_DIM) * (0.1 + _count(_POOL_TOKENS)[:, None] * (3 / _POOL_TOKENS)).float()
    cache = dsa_plugin.new_kv_cache(_POOL_TOKENS, plan.shape.kv_format, "cpu")
    dsa_plugin.write_kv(cache, _count(_POOL_TOKENS), tokens)
    cache.view(torch.uint8)[[0, -1]] = _POISON
    indices = _integers(draw, 1, _POOL_TOKENS - 1, 3, k).sort().values
    indices[1, k // 2 + 1 :] = indices[2] = -1
    q = _normal(draw, len(indices), heads, QK_DIM).bfloat16()
    expected = dsa_plugin.sparse_mla(q, cache, indices, scale, backend="torch").float().flatten(1)

    # Few rows are split over the GPU, many are not, and a prefill's may have a kernel of their own.
    for copies in (1, 44, PREFILL_ROWS // len(indices)) if device.type == "cuda" else (1,):
        inputs = q.to(device).repeat(copies, 1, 1), cache.to(device), indices.to(device).repeat(copies, 1)
        out = dsa_plugin.sparse_mla(*inputs, scale, backend=plan.attention_backend, use_pdl=plan.use_pdl)
        errors = (out.cpu().float().view(copies, *expected.shape) - expected).norm(dim=2)
        if not (errors <= TOLERANCE * expected.norm(dim=1)).all():
            return f"its output for {len(out)} rows is off by {errors.max() / expected.norm(dim=1).max():.2g}"
    return None


TRIALS: dict[str, Callable[[Plan, torch.device, torch.Generator], str | None]] = {
    "logits": _logits,
    "top-k": _topk,
    "attention": _attention,
}
