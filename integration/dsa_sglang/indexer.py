"""SGLang's indexer, with the paged logits and top-k handed to the backend's selector."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

from dsa_sglang.selector import TokenSelector


@dataclass(frozen=True, kw_only=True)
class PluginIndexerMetadata(DSAIndexerMetadata):
    selector: TokenSelector


class PluginIndexer(Indexer):
    def _get_topk_paged(
        self, forward_batch: Any, layer_id: int, q_fp8: torch.Tensor, weights: torch.Tensor, metadata: Any
    ) -> Any:
        if not isinstance(metadata, PluginIndexerMetadata):
            return super()._get_topk_paged(forward_batch, layer_id, q_fp8, weights, metadata)
        # Fetched on every call: the pool's getter waits for HiCache to load the layer.
        key_pages = self._get_index_k_read_buffer(get_token_to_kv_pool(), layer_id)
        return metadata.selector.select(metadata, q_fp8, weights, key_pages, self.index_topk)
