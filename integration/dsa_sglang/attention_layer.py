"""SGLang's MLA layer, with everything that attention needs but the picks done beside the indexer.

In decode and verify graphs, SGLang can absorb Q on the model's second stream. This adds RoPE and the KV write to that
stream, so that attention follows top-k directly. Before the indexer, the same stream projects its keys.
"""

from typing import Any

import torch
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

from dsa_sglang import projections
from dsa_sglang.phases import in_decode_graph


class PluginAttention(DeepseekV2AttentionMLA):
    dsa_decode_absorb_under_indexer = True

    def forward_absorb_prepare(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        forward_batch: Any,
        zero_allocator: Any,
        llama_4_scaling: torch.Tensor | None = None,
        prev_topk_indices: torch.Tensor | None = None,
    ) -> Any:
        arguments = positions, hidden_states, forward_batch, zero_allocator, llama_4_scaling, prev_topk_indices
        if not (in_decode_graph(forward_batch) and self.should_run_indexer(prev_topk_indices)):
            return super().forward_absorb_prepare(*arguments)
        # Stock finds the down-projection done. It joins the streams after its norms, and after absorbing Q.
        with projections.keys_ahead(self.indexer, hidden_states, get_attn_tp_context().fetch_qkv_latent):
            return super().forward_absorb_prepare(*arguments)

    def _absorb_q(
        self,
        q: torch.Tensor,
        latent_cache: torch.Tensor,
        k_nope: torch.Tensor,
        forward_batch: Any,
        *,
        w_kc: torch.Tensor,
        save_kv_early: bool,
    ) -> tuple[torch.Tensor, ...]:
        q_nope, q_rope, k_rope = self._split_q_nope_pe(q, latent_cache)
        q_latent = torch.bmm(q_nope.transpose(0, 1), w_kc).transpose(0, 1)
        q_rope, k_rope = self.rotary_emb(forward_batch.positions, q_rope, k_rope)
        get_token_to_kv_pool().set_mla_kv_buffer(self.attn_mqa, KVWriteLoc.for_batch(forward_batch), k_nope, k_rope)
        # Stock clears this at the start of each forward, and skips its own write when it is set.
        self._kv_cache_saved_early = True
        return q_nope, q_rope, k_rope, q_latent

    def prepare_mla_qkv(self, positions: torch.Tensor, q: Any, q_pe: Any, k: Any, k_pe: Any, forward_batch: Any) -> Any:
        if self._kv_cache_saved_early:
            return q, q_pe, k, k_pe
        return super().prepare_mla_qkv(positions, q, q_pe, k, k_pe, forward_batch)
