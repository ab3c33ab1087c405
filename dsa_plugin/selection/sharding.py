"""Selection shared among ranks that hold the same index keys: each picks for some rows, and they gather the picks.

A rank's share follows from the batch's shape alone. So the ranks agree on it, and on whether to gather, without a word,
and a CUDA graph can record it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from dsa_plugin.logits.schedule import Schedule, paged_mqa_schedule
from dsa_plugin.selection.op import select_tokens

# At 64k tokens of context, this many decode rows take an H100 17 to 53 microseconds. That should cover one small
# all-gather, whose time is not measured.
MIN_ROWS_SPARED = 16


@dataclass(frozen=True)
class Sharding:
    """Stands in for the two library calls of the same names. Every rank makes each call, with the whole batch."""

    rank: int
    ranks: int
    # Fills its first argument with every rank's second, in rank order.
    all_gather: Callable[[torch.Tensor, torch.Tensor], object]

    def share(self, requests: int, next_n: int) -> slice | None:
        """This rank's requests, or None if sharing cannot pay. The last ranks' slices may run past the batch.

        A request's draft tokens stay together, since they share one pass over its keys.
        """
        size = -(-requests // self.ranks)
        if (requests - size) * next_n < MIN_ROWS_SPARED:
            return None
        return slice(self.rank * size, (self.rank + 1) * size)

    def paged_mqa_schedule(self, context_lens: torch.Tensor, next_n: int, **options: Any) -> Schedule:
        share = self.share(len(context_lens), next_n)
        return paged_mqa_schedule(context_lens if share is None else context_lens[share], next_n, **options)

    def select_tokens(
        self,
        q: torch.Tensor,
        kv_cache: torch.Tensor,
        weights: torch.Tensor,
        context_lens: torch.Tensor,
        block_table: torch.Tensor,
        k: int,
        *,
        out: torch.Tensor,
        query_starts: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
        **options: Any,
    ) -> torch.Tensor:
        # A ragged batch is divided by rows, since it is often a single request.
        next_n = q.shape[1] if query_starts is None else 1
        share, picks = self.share(len(q), next_n), out
        if share is not None:
            rows = slice(share.start * next_n, share.stop * next_n)
            q, weights, offsets = q[share], weights[rows], None if offsets is None else offsets[rows]
            if query_starts is None:
                context_lens, block_table = context_lens[share], block_table[share]
            else:
                # A request whose last rows go to later ranks ends that much sooner here.
                context_lens = context_lens - (query_starts[1:] - rows.stop).clamp(min=0)
                query_starts = (query_starts - rows.start).clamp(0, len(q))
            picks = out.new_empty(rows.stop - rows.start, k)
        inputs = q, kv_cache, weights, context_lens, block_table
        select_tokens(*inputs, k, query_starts=query_starts, offsets=offsets, out=picks[: len(weights)], **options)
        if share is not None:
            self._gather(picks, out)
        return out

    def _gather(self, picks: torch.Tensor, out: torch.Tensor) -> None:
        """Every rank sends as many rows. Those past the batch were never written, and are dropped."""
        rows = self.ranks * len(picks)
        gathered = out if len(out) == rows and out.is_contiguous() else out.new_empty(rows, out.shape[1])
        self.all_gather(gathered, picks)
        if gathered is not out:
            out.copy_(gathered[: len(out)])
