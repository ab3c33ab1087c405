"""Synthetic indexer inputs, before the Hadamard transform. They draw from torch's global generator."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from dsa_plugin.formats.index_cache import INDEX_DIM

HEADS = 64


class Inputs(NamedTuple):
    keys: torch.Tensor  # [tokens, dim]; every query scores all of them
    q: torch.Tensor  # [queries, heads, dim]
    weights: torch.Tensor  # [queries, heads], signed
    needles: torch.Tensor | None = None  # [queries], a position that each must find


def gaussian(tokens: int, queries: int) -> Inputs:
    return Inputs(torch.randn(tokens, INDEX_DIM), torch.randn(queries, HEADS, INDEX_DIM), torch.randn(queries, HEADS))


def uneven(tokens: int, queries: int, mean: float = 0.0) -> Inputs:
    """Log-normal channel sizes. The keys share a vector about `mean` times as long as their own parts."""
    inputs = gaussian(tokens, queries)
    sizes = torch.randn(INDEX_DIM).mul(0.7).exp()
    inputs.keys.add_(mean * torch.randn(INDEX_DIM)).mul_(sizes)
    inputs.q.mul_(sizes)
    return inputs


def outliers(tokens: int, queries: int) -> Inputs:
    """Four key channels are 20 times the rest. Queries undo that, so the outliers cost precision and tell no more."""
    inputs = gaussian(tokens, queries)
    channels = torch.randperm(INDEX_DIM)[:4]
    inputs.keys[:, channels] *= 20
    inputs.q[..., channels] /= 20
    return inputs


def near_duplicates(tokens: int, queries: int, originals: int = 16, noise: float = 0.1) -> Inputs:
    """With more copies of a key than picks, the noise alone decides."""
    inputs = gaussian(tokens, queries)
    inputs.keys.mul_(noise).add_(torch.randn(originals, INDEX_DIM)[torch.randint(originals, (tokens,))])
    return inputs


def uneven_norms(tokens: int, queries: int) -> Inputs:
    """Log-normal key lengths, so the picks have larger scales, and larger errors, than most keys."""
    inputs = gaussian(tokens, queries)
    inputs.keys.mul_(torch.randn(tokens, 1).mul(0.5).exp())
    return inputs


def alike_heads(tokens: int, queries: int) -> Inputs:
    """Heads share a direction and have positive weights, so a key's error adds up over them."""
    inputs = gaussian(tokens, queries)
    inputs.q.add_(2 * torch.randn(queries, 1, INDEX_DIM))
    inputs.weights.abs_()
    return inputs


def needle(tokens: int, queries: int) -> Inputs:
    """For each query, one key of ordinary length at a cosine of about 0.8 to its heaviest head."""
    keys, q, weights, _ = gaussian(tokens, queries)
    needles = torch.randperm(tokens)[:queries]
    sought = normalize(q[torch.arange(queries), weights.argmax(1)]) * INDEX_DIM**0.5
    keys[needles] = 0.8 * sought + 0.6 * keys[needles]
    return Inputs(keys, q, weights, needles)


# Each takes the number of queries.
SYNTHETIC_SETS: dict[str, Callable[[int], Inputs]] = {
    "gaussian": partial(gaussian, 1 << 17),
    "uneven": partial(uneven, 1 << 17),
    "shared-mean": partial(uneven, 1 << 17, mean=1.0),
    "strong-mean": partial(uneven, 1 << 17, mean=4.0),
    "outliers": partial(outliers, 1 << 17),
    "near-duplicates": partial(near_duplicates, 1 << 17),
    "uneven-norms": partial(uneven_norms, 1 << 17),
    "alike-heads": partial(alike_heads, 1 << 17),
    "needle": partial(needle, 1 << 17),
    "gaussian-1m": partial(gaussian, 1 << 20),
    "outliers-1m": partial(outliers, 1 << 20),
    "near-duplicates-1m": partial(near_duplicates, 1 << 20),
}
