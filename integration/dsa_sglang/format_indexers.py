"""The indexers for the opt-in formats. Importing this needs SGLang 1.0."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_fp4_indexer import Fp4Indexer

from dsa_plugin.formats import split8
from dsa_plugin.formats.index_cache import MIN_AMAX, write_index_keys
from dsa_sglang.indexer import PluginIndexer, pages_to_write


class _RotatingIndexer(PluginIndexer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # It leaves the scores as they are, and spreads outliers that would take a scale's few levels.
        self.apply_hadamard = True

    def _can_use_dsa_indexer_fusion(self, config: Any, is_neox_style: bool) -> bool:
        """The fused kernels write FP8 keys."""
        return False


class Mxfp4Indexer(_RotatingIndexer):
    """Its queries and weights are those of stock's unfused FP8 path."""

    # The rest of `Fp4Indexer` makes FP4 queries, which are less accurate.
    _write_index_k_cache = Fp4Indexer._write_index_k_cache


class Split8Indexer(_RotatingIndexer):
    """Stock has no quantizer for this format, so each of its routes to the queries or the cache ends in one of ours."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # For a pass that makes no queries. Start-up puts the index writer's kernel here, along with `prepare_index`.
        self.store_keys: Callable[..., None] = functools.partial(write_index_keys, index_format="split8")

    def _quantize_query(self, query: torch.Tensor, act_quant: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return split8.quantize(query.contiguous(), MIN_AMAX)

    def _write_index_k_cache(
        self,
        forward_batch: Any,
        pool: Any,
        layer_id: int,
        key: torch.Tensor,
        act_quant: Any,
        out_cache_loc: torch.Tensor,
    ) -> None:
        self.store_keys(pages_to_write(pool, layer_id), out_cache_loc.long(), key.contiguous())


BY_FORMAT: dict[str, type] = {"mxfp4": Mxfp4Indexer, "split8": Split8Indexer}
