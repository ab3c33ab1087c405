"""Sparse MLA in plain torch and float64, on any device."""

import torch

from dsa_plugin.attention.interface import AttentionProblem
from dsa_plugin.formats.kv_cache import LATENT_DIM, ROPE_DIM, read_kv

NAME = "torch"
_CHUNK_TOKENS = 1 << 15


def refusal(problem: AttentionProblem) -> str | None:
    return None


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
        tokens = read_kv(kv_cache, indices[rows].masked_fill(absent, 0).long()).masked_fill_(absent.unsqueeze(2), 0)
        q = torch.cat([q_latent[rows, :, :LATENT_DIM], q_rope[rows, :, -ROPE_DIM:]], dim=2)
        scores = q.double() @ tokens.mT * softmax_scale
        absent = absent.unsqueeze(1)
        weights = scores.masked_fill(absent, -torch.inf).softmax(2).masked_fill(absent, 0)
        out[rows] = weights @ tokens[..., :LATENT_DIM]
