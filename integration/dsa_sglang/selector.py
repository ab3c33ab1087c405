"""Logits and top-k for one attention backend, on SGLang's metadata."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod

import dsa_plugin
from dsa_plugin.checks import MAX_CONTEXT
from dsa_plugin.plan import Plan
from dsa_plugin.selection.sharding import Sharding
from dsa_plugin.topk.op import new_picks


class Layout(NamedTuple):
    """The real query rows of a batch: `next_n` of them share each request's keys."""

    requests: int
    next_n: int

    @property
    def rows(self) -> int:
        return self.requests * self.next_n


class TokenSelector:
    def __init__(self, plan: Plan, index_heads: int, draft_tokens: int, sharding: Sharding | None) -> None:
        self._plan = plan
        self._index_heads = index_heads
        self._draft_tokens = draft_tokens
        self._library: Any = sharding or dsa_plugin
        # Graphs hold these buffers' addresses, so each is allocated once and then refreshed in place.
        self._schedules: dict[Layout, dsa_plugin.Schedule] = {}

    def refresh_schedule(self, batch: Any) -> None:
        """Call once a forward, with the backend's `DSAMetadata`. It reads nothing on the host."""
        layout = self._layout(batch)
        self._schedules[layout] = self._library.paged_mqa_schedule(
            _row_lengths(batch, layout),
            layout.next_n,
            heads=self._index_heads,
            index_format=self._plan.index_format,
            backend=self._plan.logits_backend,
            max_native_next_n=self._plan.max_native_next_n,
            out=self._schedules.get(layout),
        )

    def select(
        self, metadata: Any, q: torch.Tensor, weights: torch.Tensor, key_pages: torch.Tensor, k: int
    ) -> torch.Tensor:
        """`[len(q), k]` picks, meaning what stock's would. Rows past the real ones are padding and pick nothing."""
        layout = self._layout(metadata.attn_metadata)
        return self._select(
            metadata,
            q[: layout.rows].unflatten(0, layout),
            weights,
            key_pages,
            _row_lengths(metadata.attn_metadata, layout),
            metadata.get_page_table_64()[: layout.rows : layout.next_n],
            new_picks(q, k),
            schedule=self._schedules[layout],
        )

    def select_in_prefill(
        self,
        metadata: Any,
        q: torch.Tensor,
        weights: torch.Tensor,
        key_pages: torch.Tensor,
        k: int,
        picks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Likewise, where each request has its own number of rows. `picks`, if given, is filled in place.

        The chunks follow the table's width. SGLang cuts it to the longest request, for a prefill graph too.
        """
        batch = metadata.attn_metadata
        return self._select(
            metadata,
            q[: _real_rows(batch)],
            weights,
            key_pages,
            batch.cache_seqlens_int32,
            metadata.get_page_table_64(),
            new_picks(q, k) if picks is None else picks,
            query_starts=batch.cu_seqlens_q,
            backend=self._plan.logits_backend,
        )

    def _select(
        self,
        metadata: Any,
        real_q: torch.Tensor,
        weights: torch.Tensor,
        key_pages: torch.Tensor,
        lengths: torch.Tensor,
        page_table: torch.Tensor,
        picks: torch.Tensor,
        **batching: Any,
    ) -> torch.Tensor:
        rows, page_size = real_q.shape[:-2].numel(), metadata.attn_metadata.page_size
        if rows < len(picks):
            picks[rows:] = -1
        fused = not metadata.force_unfused_topk
        ragged = metadata.topk_transform_method == TopkTransformMethod.RAGGED
        self._library.select_tokens(
            real_q,
            key_pages.view(len(key_pages), page_size, 1, -1),
            weights[:rows].squeeze(-1),
            lengths,
            # The allow-list has made sure that no request reaches the columns cut off here.
            page_table[:, : MAX_CONTEXT // page_size],
            picks.shape[1],
            index_format=self._plan.index_format,
            returns="slots" if fused and not ragged else "positions",
            offsets=metadata.attn_metadata.topk_indices_offset[:rows] if fused and ragged else None,
            out=picks[:rows],
            topk_backend=self._plan.topk_backend,
            use_pdl=self._plan.use_pdl,
            **batching,
        )
        return picks

    def _layout(self, batch: Any) -> Layout:
        rows, requests = _real_rows(batch), len(batch.cache_seqlens_int32)
        # True of a verify or draft-extend batch whose every request is real; decode has one row a request.
        if rows == requests * self._draft_tokens:
            return Layout(requests, self._draft_tokens)
        return Layout(rows, 1)


def _real_rows(batch: Any) -> int:
    # Only the sum of this list means the same thing in eager mode and in graphs.
    return int(sum(batch.dsa_extend_seq_lens_list))


def _row_lengths(batch: Any, layout: Layout) -> torch.Tensor:
    lengths: torch.Tensor = batch.dsa_seqlens_expanded
    return lengths[: layout.rows].view(layout)
