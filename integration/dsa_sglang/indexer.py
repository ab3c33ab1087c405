"""SGLang's indexer, with one kernel after its projections, and the logits and top-k handed to a selector."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.attention.dsa.dsa_indexer import DUAL_STREAM_TOKEN_THRESHOLD, Indexer
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.model_executor.runner import get_is_capture_mode

from dsa_sglang.selector import TokenSelector


def is_decode_phase(mode: Any) -> bool:
    """Whether SGLang runs this forward mode on its decode kernel and the paged indexer."""
    return bool(mode.is_decode_or_idle() or mode.is_target_verify() or mode.is_draft_extend_v2())


@functools.cache
def side_streams() -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """The indexers' own. Work on them starts by waiting for the main stream, so their memory is safe to read there.

    The model's second stream goes on to MLA's projections without such a wait, and could reuse it too early.
    """
    return torch.cuda.Stream(), torch.cuda.Stream()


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
        in_decode_graph = get_is_capture_mode() and is_decode_phase(forward_batch.forward_mode)
        q_codes, weights = self.prepare_index(
            *(part[real] for part in self._project(x, q_lora, side_by_side=in_decode_graph)),
            positions[real].long(),
            self.rotary_emb.cos_sin_cache,
            pages_to_write(get_token_to_kv_pool(), layer_id),
            forward_batch.out_cache_loc[real].long(),
        )
        return q_codes, weights.unsqueeze(-1)

    def _project(self, x: torch.Tensor, q_lora: torch.Tensor, *, side_by_side: bool) -> tuple[torch.Tensor, ...]:
        """Queries, normalized keys and head gates."""
        if not side_by_side or self.alt_stream is None or len(x) > DUAL_STREAM_TOKEN_THRESHOLD:
            return self._queries(q_lora), self._keys(x), self._project_head_gates(x)
        main_stream, (key_stream, gate_stream) = torch.cuda.current_stream(), side_streams()
        key_stream.wait_stream(main_stream)
        gate_stream.wait_stream(main_stream)
        # DeepGEMM's persistent blocks would otherwise hold every SM.
        with deep_gemm_wrapper.configure_deep_gemm_num_sms(self.half_device_sm_count):
            q = self._queries(q_lora)
        with torch.cuda.stream(key_stream):
            keys = self._keys(x)
        with torch.cuda.stream(gate_stream):
            gates = self._project_head_gates(x)
        main_stream.wait_stream(gate_stream)
        main_stream.wait_stream(key_stream)
        return q, keys, gates

    def _queries(self, q_lora: torch.Tensor) -> Any:
        return self.wq_b(q_lora)[0].view(-1, self.n_heads, self.head_dim)

    def _keys(self, x: torch.Tensor) -> Any:
        # The norm stays stock's: FlashInfer has two kernels for it, and picks one by what is installed.
        return self.k_norm(self.wk(x)[0])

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
