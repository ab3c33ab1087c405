"""What a logits backend is given and must provide."""

from typing import NamedTuple, Protocol

import torch

from dsa_plugin.backends import Backend

# Rows of logits are padded to a multiple of this, so that kernels store whole tiles.
WIDTH_STEP = 256


class LogitsProblem(NamedTuple):
    device: torch.device
    heads: int
    page_size: int


class LogitsBackend(Backend, Protocol):
    """Its `run` and `refresh_schedule` see only a `next_n` of at most `MAX_NEXT_N`."""

    MAX_NEXT_N: int

    def schedule_size(self, device: torch.device) -> int: ...

    def refresh_schedule(self, context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None: ...

    def run(
        self,
        q: torch.Tensor,
        kv_cache: torch.Tensor,
        weights: torch.Tensor,
        context_lens: torch.Tensor,
        block_table: torch.Tensor,
        schedule: torch.Tensor | None,
        width: int,
        dtype: torch.dtype,
        use_pdl: bool,
    ) -> torch.Tensor: ...
