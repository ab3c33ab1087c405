"""SGLang's DSA attention backend, with the plugin's kernels in prefill, decode, target verify and both draft phases.

Stock still calls the KV writer and turns picks into slots. Its FA3 route then passes on Q's two parts and the cache
untouched, whatever the cache's format, and needs no FlashMLA metadata. So the plugin's attention sits on that route.
A prefill short enough for stock's dense attention never reaches it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend

import dsa_plugin
from dsa_sglang import ranks, shadow
from dsa_sglang.flags import read_config
from dsa_sglang.indexer import PluginIndexerMetadata
from dsa_sglang.phases import is_decode_phase
from dsa_sglang.selector import TokenSelector
from dsa_sglang.startup import decide

_PLUGIN_ROUTE = "fa3"


class PluginBackend(DeepseekSparseAttnBackend):
    def __init__(self, model_runner: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model_runner, *args, **kwargs)
        # SGLang's own subclasses inherit from this class once it has replaced theirs.
        subclass = None if type(self) is PluginBackend else f"the backend is {type(self).__name__}"
        self.takeover, self._plan = decide(read_config(), self, model_runner, subclass)
        self._selector = None
        if self._plan and self.takeover.selects:
            index_heads = model_runner.model_config.hf_config.index_n_heads
            sharding = ranks.sharding() if self.takeover.shards_rows else None
            self._selector = TokenSelector(self._plan, index_heads, self.speculative_num_draft_tokens or 1, sharding)
        self._shadow = shadow.report() if self.takeover.shadowed else None
        self._model = "draft" if model_runner.is_draft_worker else "target"
        # Stock prepares metadata for the route that it finds here, so its own stays if it will ever attend.
        if self.takeover.attends and not self._shadow:
            self.dsa_decode_impl = _PLUGIN_ROUTE
        if self.takeover.attends_in_prefill and not self._shadow:
            self.dsa_prefill_impl, self.enable_auto_select_prefill_impl = _PLUGIN_ROUTE, False
        self._on_plugin_route = False

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._refresh_schedule(forward_batch.forward_mode)
        if self._shadow:
            self._shadow.begin_pass()

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        # The one refresh that reaches every draft step: above three steps, stock skips its own.
        super().init_forward_metadata_in_graph(forward_batch)
        self._refresh_schedule(forward_batch.forward_mode)

    def get_indexer_metadata(self, layer_id: int, forward_batch: Any) -> Any:
        metadata = super().get_indexer_metadata(layer_id, forward_batch)
        mode = forward_batch.forward_mode
        if not (self._selector and (self.takeover.selects_in_prefill or is_decode_phase(mode))):
            return metadata
        compare = functools.partial(self._shadow.compare_picks, self._place(mode, layer_id)) if self._shadow else None
        return PluginIndexerMetadata(**vars(metadata), selector=self._selector, compare_with_stock=compare)

    def forward_decode(self, *args: Any, **kwargs: Any) -> Any:
        return self._attend(super().forward_decode, *args, **kwargs)

    def forward_extend(self, *args: Any, **kwargs: Any) -> Any:
        return self._attend(super().forward_extend, *args, **kwargs)

    def _forward_fa3(self, **arguments: Any) -> Any:
        if not (self._plan and self._on_plugin_route):
            return super()._forward_fa3(**arguments)
        kv_cache = arguments["kv_cache"]
        return dsa_plugin.sparse_mla(
            (arguments["q_nope"], arguments["q_rope"]),
            kv_cache.view(torch.uint8) if self.dsa_kv_cache_store_fp8 else kv_cache,
            arguments["page_table"],
            arguments["sm_scale"],
            backend=self._plan.attention_backend,
            use_pdl=self._plan.use_pdl,
        )

    # Stock runs these two before each graph replay, for logits and top-k kernels that a selector replaces.
    def _refresh_paged_mqa_schedule_metadata(self, *args: Any, **kwargs: Any) -> None:
        if not self._selector:
            super()._refresh_paged_mqa_schedule_metadata(*args, **kwargs)

    def _refresh_topk_v2_plan(self, *args: Any, **kwargs: Any) -> None:
        if not self._selector:
            super()._refresh_topk_v2_plan(*args, **kwargs)

    def _refresh_schedule(self, mode: Any) -> None:
        if self._selector and is_decode_phase(mode):
            self._selector.refresh_schedule(self.forward_metadata)

    def _attend(
        self,
        forward: Callable[..., Any],
        q: torch.Tensor,
        k: Any,
        v: Any,
        layer: Any,
        forward_batch: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        mode = forward_batch.forward_mode
        run = functools.partial(forward, q, k, v, layer, forward_batch, *args, **kwargs)
        if not (self.takeover.attends if is_decode_phase(mode) else self.takeover.attends_in_prefill):
            return run()
        with self._plugin_route():
            output = run()
        if self._shadow and not self.use_mha:
            # This stores the same KV again, which changes nothing.
            self._shadow.compare_attention(self._place(mode, layer.layer_id), kwargs["topk_indices"], output, run())
        return output

    @contextmanager
    def _plugin_route(self) -> Iterator[None]:
        default_routes = self.dsa_decode_impl, self.dsa_prefill_impl
        self.dsa_decode_impl, self.dsa_prefill_impl, self._on_plugin_route = _PLUGIN_ROUTE, _PLUGIN_ROUTE, True
        try:
            yield
        finally:
            (self.dsa_decode_impl, self.dsa_prefill_impl), self._on_plugin_route = default_routes, False

    def _place(self, mode: Any, layer_id: int) -> shadow.Place:
        return shadow.Place(self._model, "decode" if is_decode_phase(mode) else "prefill", layer_id)
