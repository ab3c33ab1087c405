"""Sparse MLA in plain torch and float64, on any device."""

import torch

from dsa_plugin.attention.interface import AttentionProblem
from dsa_plugin.formats.kv_cache import LATENT_DIM, ROPE_DIM, read_kv

NAME = "torch"
_CHUNK_TOKENS = 1 << 15


def refusal(problem: AttentionProblem) -> str | None:
    return None


def attend(q: torch.Tensor, tokens: torch.Tensor, absent: torch.Tensor, softmax_scale: float) -> torch.Tensor:
    """From `q` `[..., H, 576]` to those `tokens` `[..., T, 576]` that are not `absent` `[..., T]`."""
    tokens, absent = tokens.masked_fill(absent.unsqueeze(-1), 0), absent.unsqueeze(-2)
    scores = q.double() @ tokens.mT * softmax_scale
    return scores.masked_fill(absent, -torch.inf).softmax(-1).masked_fill(absent, 0) @ tokens[..., :LATENT_DIM]


def run(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
    use_pdl: bool,
) -> None:
    step = max(1, _CHUNK_TOKENS // indices.shape[1])
    for first in range(0, len(out), step):
        rows = slice(first, first + step)
        absent = (indices[rows] < 0) | (indices[rows] >= len(kv_cache))
        tokens = read_kv(kv_cache, indices[rows].masked_fill(absent, 0).long())
        q = torch.cat([q_latent[rows, :, :LATENT_DIM], q_rope[rows, :, -ROPE_DIM:]], dim=2)
        out[rows] = attend(q, tokens, absent, softmax_scale)
