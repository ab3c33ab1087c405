"""The indexer's FP8 key cache, uint8 `[pages, page_size, 1, 132]`.

The shape is nominal: a page holds all its keys (128 e4m3 values each), then all its float32 scales.
"""

import torch

from dsa_plugin.checks import Checks, TensorMeta, meta
from dsa_plugin.formats.fp8 import E4M3, quantize
from dsa_plugin.formats.slots import scatter_tokens

INDEX_DIM = 128
SCALE_BYTES = 4
TOKEN_BYTES = INDEX_DIM + SCALE_BYTES
MIN_AMAX = 1e-4


def new_index_cache(pages: int, page_size: int = 64, device: torch.device | str | None = None) -> torch.Tensor:
    return torch.zeros(pages, page_size, 1, TOKEN_BYTES, dtype=torch.uint8, device=device)


def check_index_cache(checks: Checks, cache: TensorMeta) -> None:
    checks.tensor("kv_cache", cache, torch.uint8, ("pages", "page_size", 1, TOKEN_BYTES), dense_dims=3, vectors=True)
    checks.require(0 not in cache.shape, "kv_cache is empty, expected at least one page")


def _planes(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Byte views of the keys and of the scales, each `[..., page_size, width]`."""
    page_size = cache.shape[-3]
    keys, scales = cache.flatten(-3).split([page_size * INDEX_DIM, page_size * SCALE_BYTES], dim=-1)
    return keys.unflatten(-1, (page_size, INDEX_DIM)), scales.unflatten(-1, (page_size, SCALE_BYTES))


def write_index_keys(kv_cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor) -> None:
    """Quantize `keys` `[T, 128]` into `slots` `[T]`. A negative slot is skipped."""
    with Checks("write_index_keys", kv_cache.device) as checks:
        check_index_cache(checks, meta(kv_cache))
        checks.integers("slots", meta(slots), "T")
        checks.tensor("keys", meta(keys), keys.dtype, (meta(slots).size(0, 1, "T"), INDEX_DIM))
    for plane, part in zip(_planes(kv_cache), quantize(keys, MIN_AMAX), strict=True):
        scatter_tokens(plane, slots, part.contiguous().view(torch.uint8))


def read_index_pages(kv_cache: torch.Tensor, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The e4m3 keys `[..., tokens, 128]` and the scales `[..., tokens]` of `pages` `[..., count]`, end to end."""
    keys, scales = _planes(kv_cache[pages])
    return keys.flatten(-3, -2).view(E4M3), scales.flatten(-3).contiguous().view(torch.float32)


def quantize_index_queries(q: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize `q` `[B, n, H, 128]` head by head, and fold its scales into `weights` `[B * n, H]`."""
    with Checks("quantize_index_queries", q.device) as checks:
        checks.tensor("q", meta(q), q.dtype, ("B", "n", "H", INDEX_DIM))
        rows_and_heads = (q.shape[0] * q.shape[1], q.shape[2]) if q.dim() == 4 else ("B * n", "H")
        checks.tensor("weights", meta(weights), weights.dtype, rows_and_heads)
    codes, scale = quantize(q.contiguous(), MIN_AMAX)
    return codes, (weights.float() * scale.view(weights.shape)).contiguous()
