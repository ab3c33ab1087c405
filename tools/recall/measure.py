"""Each format's picks, through the library's own writers and readers, and their overlap."""

from collections.abc import Callable

import torch

import dsa_plugin
from dsa_plugin.formats import mxfp4
from dsa_plugin.formats.index_cache import read_index_pages
from dsa_plugin.prologue.reference import hadamard
from tools.recall.sets import Inputs

# Small enough for the products to stay in a CPU's cache.
CHUNK_TOKENS = 1024
Codec = Callable[[torch.Tensor], torch.Tensor]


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


def through_cache(index_format: str) -> Codec:
    def stored(keys: torch.Tensor) -> torch.Tensor:
        cache = dsa_plugin.new_index_cache(1, len(keys), index_format=index_format)
        dsa_plugin.write_index_keys(cache, torch.arange(len(keys)), keys, index_format=index_format)
        return read_index_pages(cache, torch.tensor([0]), index_format).float()

    return stored


def with_e4m3_queries(inputs: Inputs) -> Inputs:
    q, weights = dsa_plugin.quantize_index_queries(inputs.q, inputs.weights)
    return inputs._replace(q=q, weights=weights)


def with_mxfp4_queries(inputs: Inputs) -> Inputs:
    return inputs._replace(q=mxfp4.dequantize(*dsa_plugin.quantize_mxfp4_queries(inputs.q)))


def picks_by_format(inputs: Inputs, k: int) -> dict[str, torch.Tensor]:
    e4m3 = with_e4m3_queries(inputs)
    return {
        "fp8": top(scores(e4m3, through_cache("fp8")), k),
        "mxfp4": top(scores(e4m3, through_cache("mxfp4")), k),
        "mxfp4, MXFP4 queries": top(scores(with_mxfp4_queries(inputs), through_cache("mxfp4")), k),
    }
