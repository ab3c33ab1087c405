"""The indexer for MXFP4 keys. Its queries and weights are those of stock's unfused FP8 path."""

from typing import Any

from sglang.srt.layers.attention.dsa.dsa_fp4_indexer import Fp4Indexer

from dsa_sglang.indexer import PluginIndexer


class Mxfp4Indexer(PluginIndexer):
    # The rest of `Fp4Indexer` makes FP4 queries, which are less accurate.
    _write_index_k_cache = Fp4Indexer._write_index_k_cache

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # It leaves the scores as they are, and spreads outliers that would take a block's few levels.
        self.apply_hadamard = True

    def _can_use_dsa_indexer_fusion(self, config: Any, is_neox_style: bool) -> bool:
        """The fused kernels write FP8 keys."""
        return False
