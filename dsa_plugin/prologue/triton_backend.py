"""Launches the Triton kernels. Triton is imported at the first launch."""

import math

import torch

from dsa_plugin.backends import hopper_refusal
from dsa_plugin.prologue.interface import IndexInputs, PrologueProblem
from dsa_plugin.triton_common import launch

NAME = "triton"
# Fewer heads a warp save 0.3 us on one row, but from 64 rows on the time follows the number of blocks.
_TILE_HEADS = 4
# So from this many rows on, a warp takes several tiles in turn.
_MANY_ROWS, _TILES_IN_TURN = 256, 4


def refusal(problem: PrologueProblem) -> str | None:
    return hopper_refusal(problem.device)


def prepare_index(
    inputs: IndexInputs,
    interleaved: bool,
    index_format: str,
    q_codes: torch.Tensor,
    weights: torch.Tensor,
    kv_cache: torch.Tensor,
    use_pdl: bool,
) -> None:
    from dsa_plugin.prologue.kernels import dsa_prepare_index

    (rows, heads), (pages, page_size) = weights.shape, kv_cache.shape[:2]
    tile_heads = math.gcd(heads, _TILE_HEADS)
    query_warps = -(-heads // (tile_heads * (_TILES_IN_TURN if rows >= _MANY_ROWS else 1)))
    launch.start(
        dsa_prepare_index,
        (rows, 1 + query_warps),
        *inputs,
        q_codes,
        weights,
        kv_cache,
        len(inputs.cos_sin),
        pages * page_size,
        kv_cache.stride(0),
        inputs.positions.stride(0),
        inputs.slots.stride(0),
        heads,
        tile_heads,
        page_size,
        interleaved,
        index_format,
        use_pdl=use_pdl,
        num_warps=1,
    )


def store_index_keys(
    kv_cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, index_format: str, use_pdl: bool
) -> None:
    from dsa_plugin.prologue.kernels import dsa_store_index_keys

    pages, page_size = kv_cache.shape[:2]
    launch.start(
        dsa_store_index_keys,
        len(slots),
        kv_cache,
        slots,
        keys,
        pages * page_size,
        kv_cache.stride(0),
        slots.stride(0),
        page_size,
        index_format,
        use_pdl=use_pdl,
        num_warps=1,
    )


def store_fp8_kv(
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    reserved_slots: int,
    use_pdl: bool,
) -> None:
    from dsa_plugin.prologue.kernels import dsa_store_fp8_kv

    tensors = kv_cache, slots, latent, rope
    launch.start(
        dsa_store_fp8_kv,
        len(slots),
        *tensors,
        reserved_slots,
        len(kv_cache),
        *(tensor.stride(0) for tensor in tensors),
        use_pdl=use_pdl,
        num_warps=1,
    )
