"""MTP expansion: a request with more draft tokens than a backend takes becomes `factor` requests of `native`."""

from typing import NamedTuple

import torch

from dsa_plugin.lengths import row_lengths
from dsa_plugin.logits.interface import PagedInputs


class Expansion(NamedTuple):
    factor: int
    native: int

    def lengths(self, context_lens: torch.Tensor) -> torch.Tensor:
        if self.factor == 1:
            return context_lens
        return row_lengths(context_lens, self.factor * self.native).reshape(-1, self.native)

    def table(self, by_request: torch.Tensor) -> torch.Tensor:
        return by_request.repeat_interleave(self.factor, dim=0)

    def inputs(self, inputs: PagedInputs) -> PagedInputs:
        if self.factor == 1:
            return inputs
        q, q_scales, kv_cache, weights, context_lens, block_table, starts = inputs
        return PagedInputs(
            q.view(-1, self.native, *q.shape[2:]),
            None if q_scales is None else q_scales.view(-1, self.native, q.shape[2]),
            kv_cache,
            weights,
            self.lengths(context_lens),
            self.table(block_table),
            None if starts is None else self.table(starts),
        )


def plan_expansion(next_n: int, limit: int) -> Expansion:
    """The split that reads the keys the fewest times.

    More parts would add blocks, but every backend already spreads a single request's context over all the SMs, so a
    re-read never buys occupancy.
    """
    native = max(n for n in range(1, limit + 1) if next_n % n == 0)
    return Expansion(next_n // native, native)
