"""What a top-k backend is given and must provide."""

from typing import NamedTuple, Protocol

import torch

from dsa_plugin.backends import Backend


class TopkProblem(NamedTuple):
    device: torch.device
    page_size: int
    k: int


class TopkBackend(Backend, Protocol):
    """Each `next_n` consecutive rows are one request, with one row of `context_lens` and of `block_table`.

    `follows_logits` says that the last kernel on the stream is our logits kernel.
    """

    def run(
        self,
        logits: torch.Tensor,
        context_lens: torch.Tensor,
        next_n: int,
        starts: torch.Tensor | None,
        block_table: torch.Tensor | None,
        page_size: int,
        offsets: torch.Tensor | None,
        out: torch.Tensor,
        use_pdl: bool,
        follows_logits: bool = False,
    ) -> None: ...
