"""The MLA cache, `[slots, 1, width]`. A token is 512 latent values, which are also its V, and 64 RoPE values.

`bf16` stores the 576 as they are. `fp8` stores 656 bytes: 512 e4m3 values, a float32 scale for each 128 of them, and
the RoPE values in bf16. Dense attention also reads `fp16`, which is laid out like `bf16`.
"""

from collections.abc import Collection

import torch

from dsa_plugin.checks import Checks, Shape, TensorMeta, meta
from dsa_plugin.formats.fp8 import E4M3, quantize
from dsa_plugin.formats.slots import scatter_tokens

LATENT_DIM = 512
ROPE_DIM = 64
QK_DIM = LATENT_DIM + ROPE_DIM
SCALE_GROUP = 128
SCALE_GROUPS = LATENT_DIM // SCALE_GROUP
FP8_SCALES_OFFSET = LATENT_DIM
FP8_ROPE_OFFSET = FP8_SCALES_OFFSET + 4 * SCALE_GROUPS
# Of the formats that sparse attention reads.
TOKEN_BYTES = {"fp8": FP8_ROPE_OFFSET + 2 * ROPE_DIM, "bf16": 2 * QK_DIM}
DTYPES = {"fp8": torch.uint8, "bf16": torch.bfloat16, "fp16": torch.float16}
# Only keeps the reciprocal of an all-zero group's scale finite.
_MIN_AMAX = 1e-30


def kv_format_of(dtype: torch.dtype) -> str:
    return "fp8" if dtype.itemsize == 1 else "fp16" if dtype == torch.float16 else "bf16"


def _width(kv_format: str) -> int:
    return TOKEN_BYTES["fp8"] if kv_format == "fp8" else QK_DIM


def new_kv_cache(slots: int, kv_format: str = "fp8", device: torch.device | str | None = None) -> torch.Tensor:
    if kv_format not in DTYPES:
        raise ValueError(f"kv_format is {kv_format!r}, expected {' or '.join(DTYPES)}")
    return torch.zeros(slots, 1, _width(kv_format), dtype=DTYPES[kv_format], device=device)


def check_kv_cache(
    checks: Checks, cache: TensorMeta, formats: Collection[str] = TOKEN_BYTES, slots: Shape = ("slots",)
) -> None:
    kv_format = found if (found := kv_format_of(cache.dtype)) in formats else "bf16"
    checks.tensor("kv_cache", cache, DTYPES[kv_format], (*slots, 1, _width(kv_format)), dense_dims=1, vectors=True)
    checks.require(0 not in cache.shape, "kv_cache is empty, expected at least one slot")


def write_kv(kv_cache: torch.Tensor, slots: torch.Tensor, tokens: torch.Tensor) -> None:
    """Store `tokens` `[T, 576]` in `slots` `[T]`, in the cache's format. A negative slot is skipped."""
    with Checks("write_kv", kv_cache.device) as checks:
        check_kv_cache(checks, meta(kv_cache), DTYPES)
        checks.integers("slots", meta(slots), "T")
        checks.tensor("tokens", meta(tokens), tokens.dtype, (meta(slots).size(0, 1, "T"), QK_DIM))
    if kv_format_of(kv_cache.dtype) == "fp8":
        codes, scales = quantize(tokens[:, :LATENT_DIM].unflatten(1, (SCALE_GROUPS, SCALE_GROUP)), _MIN_AMAX)
        parts = codes, scales, tokens[:, LATENT_DIM:].bfloat16()
        tokens = torch.cat([part.flatten(1).contiguous().view(torch.uint8) for part in parts], dim=1)
    scatter_tokens(kv_cache, slots, tokens.to(kv_cache.dtype))


def read_kv(kv_cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """The exact values of the tokens in `slots` `[...]`, as float64 `[..., 576]`."""
    return token_values(kv_cache[slots, 0])


def token_values(stored: torch.Tensor) -> torch.Tensor:
    """Likewise, of stored tokens `[..., width]`."""
    if kv_format_of(stored.dtype) != "fp8":
        return stored.double()
    codes, scales, rope = stored.tensor_split([FP8_SCALES_OFFSET, FP8_ROPE_OFFSET], dim=-1)
    latent = codes.view(E4M3).double().unflatten(-1, (SCALE_GROUPS, SCALE_GROUP))
    latent *= scales.view(torch.float32).unsqueeze(-1)
    return torch.cat([latent.flatten(-2), rope.view(torch.bfloat16).double()], dim=-1)
