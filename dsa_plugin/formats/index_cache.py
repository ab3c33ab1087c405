"""The indexer's key cache, uint8 `[pages, page_size, 1, token bytes]`.

The shape is nominal: a page holds all its keys, then four bytes of scale for each. An `fp8` key is e4m3 values under
one float32 scale, and the other formats have their own files. A `split8` page has its keys' high plane before the
scales and their low plane after, so that a scan reads one run of bytes.
"""

import torch

from dsa_plugin.checks import Checks, TensorMeta, meta
from dsa_plugin.formats import fp8, mxfp4, split8
from dsa_plugin.formats.slots import scatter_tokens

INDEX_DIM = 128
INDEX_DIMS = (INDEX_DIM, 64)
VALUES_PER_BYTE = {"fp8": 1, "mxfp4": 2, "split8": 1}
INDEX_FORMATS = tuple(VALUES_PER_BYTE)
SCALE_BYTES = 4
MIN_AMAX = 1e-4


def token_bytes(index_format: str, dim: int = INDEX_DIM) -> int:
    return dim // VALUES_PER_BYTE[index_format] + SCALE_BYTES


def query_dtype(index_format: str) -> torch.dtype:
    """Of the queries that `quantize_index_queries` makes."""
    return torch.int8 if index_format == "split8" else fp8.E4M3


def served_dim(size: int | str) -> int:
    """The dimension that a call's tensors are checked against, given that of one of them."""
    return int(size) if size in INDEX_DIMS else INDEX_DIM


def new_index_cache(
    pages: int,
    page_size: int = 64,
    device: torch.device | str | None = None,
    *,
    index_format: str = "fp8",
    dim: int = INDEX_DIM,
) -> torch.Tensor:
    with Checks("new_index_cache", torch.device(device or "cpu")) as checks:
        checks.one_of("index_format", index_format, INDEX_FORMATS)
        checks.one_of("dim", dim, INDEX_DIMS)
    return torch.zeros(pages, page_size, 1, token_bytes(index_format, dim), dtype=torch.uint8, device=device)


def check_index_cache(checks: Checks, cache: TensorMeta, index_format: str = "fp8", dim: int = INDEX_DIM) -> None:
    checks.one_of("index_format", index_format, INDEX_FORMATS)
    width = token_bytes(index_format, dim) if index_format in INDEX_FORMATS else "token bytes"
    checks.tensor("kv_cache", cache, torch.uint8, ("pages", "page_size", 1, width), dense_dims=3, vectors=True)
    checks.require(0 not in cache.shape, "kv_cache is empty, expected at least one page")


def plane_widths(index_format: str, key_bytes: int | None = None) -> list[int]:
    """A token's bytes in each part of a page: the keys, the scales, and `split8`'s low plane."""
    key_bytes = key_bytes or token_bytes(index_format) - SCALE_BYTES
    return [key_bytes // 2, SCALE_BYTES, key_bytes // 2] if index_format == "split8" else [key_bytes, SCALE_BYTES]


def index_planes(cache: torch.Tensor, index_format: str = "fp8") -> list[torch.Tensor]:
    """A byte view of each part of the pages, `[..., page_size, width]`."""
    page_size, widths = cache.shape[-3], plane_widths(index_format, cache.shape[-1] - SCALE_BYTES)
    planes = cache.flatten(-3).split([page_size * width for width in widths], dim=-1)
    return [plane.unflatten(-1, (page_size, width)) for plane, width in zip(planes, widths, strict=True)]


def _quantize_keys(keys: torch.Tensor, index_format: str) -> tuple[torch.Tensor, ...]:
    """In the order of `index_planes`."""
    if index_format == "split8":
        codes, scales = split8.quantize(keys, MIN_AMAX)
        high, low = split8.split(codes)
        return high, scales, low
    codes, scales = fp8.quantize(keys, MIN_AMAX) if index_format == "fp8" else mxfp4.quantize(keys)
    return codes, scales.view(-1, 1)


def write_index_keys(
    kv_cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, *, index_format: str = "fp8"
) -> None:
    """Quantize `keys` `[T, dim]` into `slots` `[T]`. A negative slot is skipped."""
    with Checks("write_index_keys", kv_cache.device) as checks:
        dim = served_dim(meta(keys).size(1, 2, "dim"))
        check_index_cache(checks, meta(kv_cache), index_format, dim)
        checks.integers("slots", meta(slots), "T")
        checks.tensor("keys", meta(keys), keys.dtype, (meta(slots).size(0, 1, "T"), dim))
    for plane, part in zip(index_planes(kv_cache, index_format), _quantize_keys(keys, index_format), strict=True):
        scatter_tokens(plane, slots, part.contiguous().view(torch.uint8))


def read_index_pages(kv_cache: torch.Tensor, pages: torch.Tensor, index_format: str = "fp8") -> torch.Tensor:
    """The exact keys of `pages` `[..., count]`, end to end: float64 `[..., tokens, dim]`."""
    codes, scales, *low = (plane.flatten(-3, -2).contiguous() for plane in index_planes(kv_cache[pages], index_format))
    if index_format != "mxfp4":
        values = split8.join(codes, *low) if low else codes.view(fp8.E4M3)
        return values.double().mul_(scales.view(torch.float32))
    return mxfp4.dequantize(codes, scales.view(torch.int32).squeeze(-1))


def _check_queries(checks: Checks, q: torch.Tensor) -> None:
    dim = served_dim(q.shape[-1] if q.dim() else "dim")
    checks.tensor("q", meta(q), q.dtype, ("B", "n", "H", dim), ("R", "H", dim))


def quantize_index_queries(
    q: torch.Tensor, weights: torch.Tensor, *, index_format: str = "fp8"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize `q` `[B, n, H, dim]` or `[R, H, dim]` head by head, and fold its scales into `weights` `[R, H]`.

    The codes are int8 for `split8` keys, and otherwise e4m3.
    """
    with Checks("quantize_index_queries", q.device) as checks:
        checks.one_of("index_format", index_format, INDEX_FORMATS)
        _check_queries(checks, q)
        rows_and_heads = (q.shape[:-2].numel(), q.shape[-2]) if q.dim() in (3, 4) else ("R", "H")
        checks.tensor("weights", meta(weights), weights.dtype, rows_and_heads)
    codes, scale = (split8 if index_format == "split8" else fp8).quantize(q.contiguous(), MIN_AMAX)
    return codes, (weights.float() * scale.view(weights.shape)).contiguous()


def quantize_mxfp4_queries(q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the scales of `q` `[B, n, H, dim]` or `[R, H, dim]`. The weights stay as they are."""
    with Checks("quantize_mxfp4_queries", q.device) as checks:
        _check_queries(checks, q)
    return mxfp4.quantize(q)
