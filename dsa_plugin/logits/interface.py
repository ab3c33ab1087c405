"""What a logits backend is given and must provide."""

from typing import NamedTuple, Protocol

import torch

from dsa_plugin.backends import Backend
from dsa_plugin.formats.index_cache import INDEX_DIM

# Rows of logits are padded to a multiple of this, so that kernels store whole tiles.
WIDTH_STEP = 256

# e4m3, int8, or MXFP4 codes with their scales.
Queries = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class LogitsProblem(NamedTuple):
    """A `query_format` of `fp8` is a byte a value, which with `split8` keys is int8."""

    device: torch.device
    heads: int
    page_size: int
    index_format: str = "fp8"
    query_format: str = "fp8"
    dim: int = INDEX_DIM


class PagedInputs(NamedTuple):
    """`q_scales` is None but for MXFP4. A backend may skip a request's keys before its `starts` `[B]`."""

    q: torch.Tensor
    q_scales: torch.Tensor | None
    kv_cache: torch.Tensor
    weights: torch.Tensor
    context_lens: torch.Tensor
    block_table: torch.Tensor
    starts: torch.Tensor | None = None


class LogitsBackend(Backend, Protocol):
    """Its `run` and `refresh_schedule` see only a `next_n` of at most `max_next_n`."""

    def max_next_n(self, problem: LogitsProblem) -> int: ...

    def schedule_size(self, device: torch.device) -> int: ...

    def refresh_schedule(self, context_lens: torch.Tensor, next_n: int, out: torch.Tensor) -> None: ...

    def run(
        self,
        problem: LogitsProblem,
        inputs: PagedInputs,
        schedule: torch.Tensor | None,
        width: int,
        dtype: torch.dtype,
        use_pdl: bool,
    ) -> torch.Tensor: ...
