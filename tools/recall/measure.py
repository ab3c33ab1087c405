"""Each format's picks, through the library's own writers and readers, and their overlap."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import dsa_plugin
from dsa_plugin.formats import mxfp4, split8
from dsa_plugin.formats.index_cache import MIN_AMAX, index_planes, read_index_pages
from dsa_plugin.prologue.reference import hadamard
from dsa_plugin.selection.two_pass import floors
from tools.recall.sets import Inputs

# Small enough for the products to stay in a CPU's cache.
CHUNK_TOKENS = 1024
Codec = Callable[[torch.Tensor], torch.Tensor]


class Selection(NamedTuple):
    picks: torch.Tensor  # a mask, [queries, tokens]
    candidates: torch.Tensor | None = None  # [queries], how many tokens a second pass scored


def rotated(inputs: Inputs) -> Inputs:
    """The bf16 vectors that the engine quantizes."""
    keys = torch.cat([hadamard(chunk) for chunk in inputs.keys.split(CHUNK_TOKENS)])
    return inputs._replace(keys=keys, q=hadamard(inputs.q))


def scores(inputs: Inputs, stored: Codec = torch.Tensor.float) -> torch.Tensor:
    """`[queries, tokens]`, with the keys as `stored` gives them back."""
    q, weights = inputs.q.float(), inputs.weights[:, None]
    out = torch.empty(len(q), len(inputs.keys))
    for keys, window in zip(inputs.keys.split(CHUNK_TOKENS), out.split(CHUNK_TOKENS, dim=1), strict=True):
        window.copy_((weights @ (q @ stored(keys).T).relu_()).squeeze(1))
    return out


def top(logits: torch.Tensor, k: int) -> torch.Tensor:
    """A mask of each row's picks."""
    lengths = torch.full((len(logits),), logits.shape[1], dtype=torch.int32)
    positions = dsa_plugin.topk(logits, lengths, min(k, logits.shape[1]))
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, positions.long(), True)


def overlap(picks: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The share of `wanted` in `picks`, for each query."""
    return (picks & wanted).sum(1) / wanted.sum(1)


def _one_page(keys: torch.Tensor, index_format: str) -> torch.Tensor:
    cache = dsa_plugin.new_index_cache(1, len(keys), index_format=index_format)
    dsa_plugin.write_index_keys(cache, torch.arange(len(keys)), keys, index_format=index_format)
    return cache


def through_cache(index_format: str) -> Codec:
    return lambda keys: read_index_pages(_one_page(keys, index_format), torch.tensor([0]), index_format).float()


def as_scanned(keys: torch.Tensor) -> torch.Tensor:
    cache = _one_page(keys, "split8")
    index_planes(cache, "split8")[-1].fill_(split8.UNREAD_PLANE)
    return read_index_pages(cache, torch.tensor([0]), "split8").float()


def with_queries_for(index_format: str, inputs: Inputs) -> Inputs:
    q, weights = dsa_plugin.quantize_index_queries(inputs.q, inputs.weights, index_format=index_format)
    return inputs._replace(q=q, weights=weights)


def with_mxfp4_queries(inputs: Inputs) -> Inputs:
    return inputs._replace(q=mxfp4.dequantize(*dsa_plugin.quantize_mxfp4_queries(inputs.q)))


def among(candidates: torch.Tensor, logits: torch.Tensor, k: int) -> Selection:
    return Selection(top(logits.masked_fill(~candidates, torch.nan), k), candidates.sum(1))


def in_two_passes(inputs: Inputs, scanned: torch.Tensor, logits: torch.Tensor, k: int) -> Selection:
    """As `select_tokens` does for one query a request, given the scores from one plane and from both.

    The library's reference would copy the keys for each query, so this joins its parts.
    """
    if len(inputs.keys) <= max(k, split8.ONE_PASS_LENGTH):
        return Selection(top(logits, k))
    best = top(scanned, k).nonzero()[:, 1].view(-1, k)
    key_scales = split8.quantize(inputs.keys[best], MIN_AMAX)[1].squeeze(-1)
    return among(scanned >= floors(scanned.gather(1, best), inputs.q, inputs.weights, key_scales), logits, k)


def split8_scores(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    return scores(inputs, as_scanned), scores(inputs, through_cache("split8"))


def select_by_format(inputs: Inputs, k: int) -> dict[str, Selection]:
    """The last of split8's is not the product's rule, but a fixed number of candidates to compare it with."""
    e4m3, int8 = with_queries_for("fp8", inputs), with_queries_for("split8", inputs)
    rounded_twice = with_queries_for("split8", e4m3)
    scanned, both_planes = split8_scores(int8)
    return {
        "fp8": Selection(top(scores(e4m3, through_cache("fp8")), k)),
        "split8": in_two_passes(int8, scanned, both_planes, k),
        "split8, one pass": Selection(top(both_planes, k)),
        "split8, e4m3 queries": in_two_passes(rounded_twice, *split8_scores(rounded_twice), k),
        "split8, fixed count": among(top(scanned, 2 * k), both_planes, k),
        "mxfp4": Selection(top(scores(e4m3, through_cache("mxfp4")), k)),
        "mxfp4, MXFP4 queries": Selection(top(scores(with_mxfp4_queries(inputs), through_cache("mxfp4")), k)),
    }
