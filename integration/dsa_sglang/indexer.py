"""SGLang's indexer, with one kernel after its projections, and the logits and top-k handed to a selector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

from dsa_sglang import projections
from dsa_sglang.selector import TokenSelector


def pages_to_write(pool: Any, layer_id: int) -> torch.Tensor:
    """In the library's shape. Fetch them for every write: the pool's getter waits for HiCache to load the layer."""
    return torch.unflatten(pool.get_index_k_with_scale_buffer(layer_id=layer_id), 1, (pool.index_page_size, 1, -1))


@dataclass(frozen=True, kw_only=True)
class PluginIndexerMetadata(DSAIndexerMetadata):
    selector: TokenSelector
    # In shadow mode. It takes the plugin's picks, and then stock's.
    compare_with_stock: Callable[[torch.Tensor, torch.Tensor], None] | None


class PluginIndexer(Indexer):
    # `dsa_plugin.prepare_index` with its options, once start-up has chosen it.
    prepare_index: Callable[..., tuple[torch.Tensor, torch.Tensor]] | None = None
    # Set only inside `projections.keys_ahead`.
    early_keys: Any = None

    # SGLang made these two for AMD's fused writer. They replace all that lies between the input and the logits.
    def _aiter_fused_fp8_active(self, forward_batch: Any) -> Any:
        return self.prepare_index is not None or super()._aiter_fused_fp8_active(forward_batch)

    def _aiter_fused_fp8_prepare_and_store(
        self, x: Any, q_lora: torch.Tensor, positions: torch.Tensor, forward_batch: Any, layer_id: int, **options: Any
    ) -> Any:
        if self.prepare_index is None:
            return super()._aiter_fused_fp8_prepare_and_store(x, q_lora, positions, forward_batch, layer_id, **options)
        # A prefill graph passes the number of its rows that are real.
        real = slice(options.get("num_tokens"))
        q_codes, weights = self.prepare_index(
            *(part[real] for part in projections.unfused(self, x, q_lora, forward_batch)),
            positions[real].long(),
            self.rotary_emb.cos_sin_cache,
            pages_to_write(get_token_to_kv_pool(), layer_id),
            forward_batch.out_cache_loc[real].long(),
        )
        return q_codes, weights.unsqueeze(-1)

    def _fused_q_prepare_and_store(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if self.early_keys is None:
            return super()._fused_q_prepare_and_store(x, *args, **kwargs)
        return projections.finish_fused(self, *args, **kwargs)

    def _get_topk_paged(
        self, forward_batch: Any, layer_id: int, q_fp8: torch.Tensor, weights: torch.Tensor, metadata: Any
    ) -> Any:
        if not isinstance(metadata, PluginIndexerMetadata):
            return super()._get_topk_paged(forward_batch, layer_id, q_fp8, weights, metadata)
        picks = metadata.selector.select(metadata, q_fp8, weights, self._key_pages(layer_id), self.index_topk)
        if metadata.compare_with_stock:
            metadata.compare_with_stock(
                picks, super()._get_topk_paged(forward_batch, layer_id, q_fp8, weights, metadata)
            )
        return picks

    def _get_topk_ragged(self, *args: Any, **kwargs: Any) -> Any:
        # Only a signature that start-up has checked comes with the plugin's metadata.
        metadata = next((one for one in (*args, *kwargs.values()) if isinstance(one, PluginIndexerMetadata)), None)
        if metadata is None:
            return super()._get_topk_ragged(*args, **kwargs)
        # SGLang 0.5.23 puts a flag for its second stream first.
        picks = self._select_in_prefill(*(args[1:] if isinstance(args[0], bool) else args), **kwargs)
        if metadata.compare_with_stock:
            metadata.compare_with_stock(picks, super()._get_topk_ragged(*args, **kwargs))
        return picks

    def _select_in_prefill(
        self,
        forward_batch: Any,
        layer_id: int,
        q_fp8: torch.Tensor,
        weights: torch.Tensor,
        metadata: PluginIndexerMetadata,
        topk_result: torch.Tensor | None = None,
        x: Any = None,
    ) -> torch.Tensor:
        """A prefill graph passes `topk_result`, which it reads in place."""
        key_pages = self._key_pages(layer_id)
        return metadata.selector.select_in_prefill(metadata, q_fp8, weights, key_pages, self.index_topk, topk_result)

    def _key_pages(self, layer_id: int) -> Any:
        # Fetched on every call: the pool's getter waits for HiCache to load the layer.
        return self._get_index_k_read_buffer(get_token_to_kv_pool(), layer_id)
