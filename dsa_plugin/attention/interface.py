"""What an attention backend is given and must provide."""

from typing import NamedTuple, Protocol

import torch

from dsa_plugin.backends import Backend


class AttentionProblem(NamedTuple):
    device: torch.device
    kv_format: str
    heads: int
    k: int


class AttentionBackend(Backend, Protocol):
    """It reads the first 512 columns of `q_latent` and the last 64 of `q_rope`, so both can be the whole query."""

    def run(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        kv_cache: torch.Tensor,
        indices: torch.Tensor,
        softmax_scale: float,
        out: torch.Tensor,
        use_pdl: bool,
    ) -> None: ...
