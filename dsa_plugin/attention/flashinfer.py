"""Adapter for FlashInfer's sparse MLA on Hopper.

Its SM120 kernel is left out: that rounds the queries to FP8, which is far outside our accuracy.
"""

import importlib

import torch

from dsa_plugin.attention.interface import AttentionProblem
from dsa_plugin.backends import Caveat, choice_refusal, hopper_refusal, package_refusal
from dsa_plugin.formats.kv_cache import LATENT_DIM, QK_DIM, ROPE_DIM, TOKEN_BYTES

NAME = "flashinfer"
# The kernel is built for exactly these, and for at most `_ROWS` rows.
_HEADS = 8
_K = 2048
_PAGE_SIZE = 64
_ROWS = 64


def refusal(problem: AttentionProblem) -> str | None:
    return (
        hopper_refusal(problem.device)
        or choice_refusal("KV format", problem.kv_format, ("fp8",))
        or (None if problem.heads % _HEADS == 0 else f"takes a multiple of {_HEADS} heads, not {problem.heads}")
        or (None if problem.k <= _K else f"takes at most {_K} indices a row, not {problem.k}")
        or package_refusal("flashinfer", "flashinfer-python", "0.7.8")
        or Caveat("holds cached values in float16, so it loses accuracy on those below 2^-14")
    )


def _as_pages(kv_cache: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Whole contiguous pages, and `slots` within them. Of a cache that is not such, only the picks are copied."""
    if len(kv_cache) % _PAGE_SIZE or not kv_cache.is_contiguous():
        places = torch.arange(slots.numel(), dtype=torch.int32, device=slots.device).view_as(slots)
        kv_cache, slots = kv_cache[slots], places.masked_fill(slots < 0, -1)
    return kv_cache.view(-1, _PAGE_SIZE, TOKEN_BYTES["fp8"]), slots


def run(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    mla = importlib.import_module("flashinfer.mla._sparse_mla_sm90")
    # Each group of heads becomes a row of its own.
    q = torch.cat([q_latent[..., :LATENT_DIM], q_rope[..., -ROPE_DIM:]], dim=2).reshape(-1, 1, _HEADS, QK_DIM)
    slots = torch.where((indices < 0) | (indices >= len(kv_cache)), -1, indices)
    if missing := _K - slots.shape[1]:
        slots = torch.nn.functional.pad(slots, (0, missing), value=-1)
    slots = slots.unsqueeze(1).expand(-1, out.shape[1] // _HEADS, -1).contiguous().view(-1, 1, _K)
    result = out if out.is_contiguous() else out.new_empty(out.shape)
    # Allocated in each call, so that it belongs to this stream or graph.
    workspace = kv_cache.new_empty(mla.get_sparse_mla_sm90_workspace_size_bytes(min(len(q), _ROWS), 1))
    for first in range(0, len(q), _ROWS):
        rows = slice(first, first + _ROWS)
        unread_lengths = indices.new_empty(len(q[rows]))
        mla.sparse_mla_decode_sm90(
            q[rows],
            *_as_pages(kv_cache, slots[rows]),
            unread_lengths,
            workspace,
            sm_scale=softmax_scale,
            out=result.view(-1, 1, _HEADS, LATENT_DIM)[rows],
            backend="specialized",
        )
    if result is not out:
        out.copy_(result)
