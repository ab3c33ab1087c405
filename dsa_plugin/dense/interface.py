"""What a dense attention backend is given and must provide."""

from typing import NamedTuple, Protocol

import torch

from dsa_plugin.backends import Backend

# On Hopper, a lane of a warp holds each one's length.
MAX_QUERY_TOKENS = 32


class DenseProblem(NamedTuple):
    device: torch.device


class DenseBackend(Backend, Protocol):
    def run(
        self,
        q: torch.Tensor,
        kv_cache: torch.Tensor,
        context_lens: torch.Tensor,
        block_table: torch.Tensor,
        softmax_scale: float,
        out: torch.Tensor,
        use_pdl: bool,
    ) -> None: ...
