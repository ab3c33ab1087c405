"""DeepSeek Sparse Attention: indexer logits, top-k and sparse MLA."""

from dsa_plugin.attention.op import sparse_mla
from dsa_plugin.config import DSAConfig
from dsa_plugin.dense.op import mla_decode
from dsa_plugin.formats.index_cache import (
    new_index_cache,
    quantize_index_queries,
    quantize_mxfp4_queries,
    write_index_keys,
)
from dsa_plugin.formats.kv_cache import new_kv_cache, write_kv
from dsa_plugin.logits.op import fp4_paged_mqa_logits, fp8_paged_mqa_logits
from dsa_plugin.logits.schedule import Schedule, paged_mqa_schedule
from dsa_plugin.logits.windowed import fp8_mqa_logits
from dsa_plugin.prologue.op import prepare_index, store_fp8_kv
from dsa_plugin.selection.op import select_tokens
from dsa_plugin.topk.op import topk

__all__ = [
    "DSAConfig",
    "Schedule",
    "fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "mla_decode",
    "new_index_cache",
    "new_kv_cache",
    "paged_mqa_schedule",
    "prepare_index",
    "quantize_index_queries",
    "quantize_mxfp4_queries",
    "select_tokens",
    "sparse_mla",
    "store_fp8_kv",
    "topk",
    "write_index_keys",
    "write_kv",
]
