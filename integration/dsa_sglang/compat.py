"""What the plugin relies on in SGLang, checked before anything is replaced."""

import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Any

_BACKEND = "sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend"
_INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer.Indexer"
_REPLACEMENTS = {_BACKEND: "dsa_sglang.backend.PluginBackend", _INDEXER: "dsa_sglang.indexer.PluginIndexer"}

# Each method's parameters. A trailing "..." marks one whose further arguments the plugin passes on unread.
_SEAMS = {
    f"{_BACKEND}.__init__": "self model_runner ...",
    f"{_BACKEND}.init_forward_metadata": "self forward_batch",
    f"{_BACKEND}.init_forward_metadata_in_graph": "self forward_batch",
    f"{_BACKEND}.get_indexer_metadata": "self layer_id forward_batch",
    f"{_BACKEND}.forward_decode": "self q k v layer forward_batch ...",
    f"{_BACKEND}.forward_extend": "self q k v layer forward_batch ...",
    f"{_BACKEND}._forward_fa3": "self q_rope kv_cache v_head_dim q_nope page_table cache_seqlens cu_seqlens_q "
    "cu_seqlens_k max_seqlen_q sm_scale logit_cap page_size",
    f"{_BACKEND}._refresh_paged_mqa_schedule_metadata": "self ...",
    f"{_BACKEND}._refresh_topk_v2_plan": "self ...",
    f"{_INDEXER}._get_topk_paged": "self forward_batch layer_id q_fp8 weights metadata",
    f"{_INDEXER}._get_index_k_read_buffer": "pool layer_id",
}
_OLD_INDEXER = f"{_INDEXER}.__base__"
_POOL = "sglang.srt.mem_cache.memory_pool.DSATokenToKVPool"
_MLA = "sglang.srt.models.deepseek_common.attention_forward_methods.forward_mla.DeepseekMLAForwardMixin"
# A change in these costs only the prologue: the two writers and the overlapped projections.
_PROLOGUE_SEAMS = {
    f"{_OLD_INDEXER}._aiter_fused_fp8_active": "self forward_batch",
    f"{_OLD_INDEXER}._aiter_fused_fp8_prepare_and_store": "self x q_lora positions forward_batch layer_id num_tokens",
    f"{_OLD_INDEXER}._project_head_gates": "self x",
    f"{_OLD_INDEXER}._fused_q_prepare_and_store": "self x q_lora positions forward_batch layer_id act_quant "
    "num_tokens enable_dual_stream",
    f"{_OLD_INDEXER}._fused_k_weights": "self x",
    f"{_OLD_INDEXER}._fused_k_prepare_and_store": "self key_raw positions forward_batch layer_id act_quant ...",
    f"{_OLD_INDEXER}._apply_ssmax_to_head_gates": "self weights_raw positions forward_batch",
    f"{_OLD_INDEXER}._fused_q_quant": "self q weights_raw positions",
    f"{_POOL}._write_mla_kv_buffer": "self dst_buffer loc cache_k_nope cache_k_rope",
    f"{_MLA}.forward_absorb_prepare": "self positions hidden_states forward_batch zero_allocator llama_4_scaling "
    "prev_topk_indices",
    f"{_MLA}.should_run_indexer": "self prev_topk_indices",
    f"{_MLA}._absorb_q": "self q latent_cache k_nope forward_batch w_kc save_kv_early",
    f"{_MLA}._split_q_nope_pe": "self q latent_cache",
    f"{_MLA}.prepare_mla_qkv": "self positions q q_pe k k_pe forward_batch",
}
_RAGGED = f"{_OLD_INDEXER}._get_topk_ragged"
# As in SGLang 1.0, and in 0.5.23.
_RAGGED_PARAMETERS = (
    "self forward_batch layer_id q_fp8 weights metadata topk_result x",
    "self enable_dual_stream forward_batch layer_id q_fp8 weights metadata topk_result",
)
INDEXER_CLASS = "sglang.srt.layers.attention.dsa.dsa_fp4_indexer.dsa_indexer_cls"
ATTACH_STORAGE = "sglang.srt.managers.scheduler.Scheduler.attach_hicache_storage_wrapped"
_KEY_STORE = "self forward_batch pool layer_id key act_quant out_cache_loc"
_OPT_IN_FORMAT_SEAMS = {
    INDEXER_CLASS: "",
    ATTACH_STORAGE: "self recv_req",
    f"{_INDEXER}._can_use_dsa_indexer_fusion": "self config is_neox_style",
    f"{_INDEXER}._quantize_query": "self query act_quant",
    f"{_INDEXER}._write_index_k_cache": _KEY_STORE,
    "sglang.srt.layers.attention.dsa.dsa_fp4_indexer.Fp4Indexer._write_index_k_cache": _KEY_STORE,
}
_SHARDING_SEAMS = {"sglang.srt.distributed.parallel_state.GroupCoordinator.all_gather_into_tensor": "self output input"}


def unsupported_version() -> str | None:
    from sglang.version import __version__

    if re.match(r"(1\.0\.\d+|0\.5\.23)(?!\d)", __version__):
        return None
    return f"SGLang {__version__} is not supported (1.0.x and 0.5.23 are)"


def why_no_prologue() -> str | None:
    from sglang.version import __version__

    if not __version__.startswith("1.0."):
        return f"not compared with SGLang {__version__} on a GPU"
    return _changed(_PROLOGUE_SEAMS)


def why_no_prefill_selection() -> str | None:
    reasons = [_changed({_RAGGED: parameters}) for parameters in _RAGGED_PARAMETERS]
    return reasons[0] if all(reasons) else None


def why_no_opt_in_format() -> str | None:
    return _changed(_OPT_IN_FORMAT_SEAMS) or why_no_prefill_selection()


def why_no_sharding() -> str | None:
    return _changed(_SHARDING_SEAMS)


def wrap(wrappers: dict[str, Callable[..., Any]]) -> None:
    """Each wrapper takes SGLang's function, and then its arguments."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    before = {name: pkgutil.resolve_name(name) for name in wrappers}
    for name, wrapper in wrappers.items():
        HookRegistry.register(name, wrapper, HookType.AROUND)
    HookRegistry.apply_hooks()
    # The registry ignores a hook for a function that it has patched already.
    for name, function in before.items():
        if pkgutil.resolve_name(name) is function:
            raise SystemExit(f"dsa-plugin: SGLang did not apply the hook on {name}; does another plugin have one?")


def replace_stock_classes() -> str | None:
    """Puts the plugin's subclasses in place of SGLang's, or leaves SGLang as it is and returns the reason."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    owners = {pkgutil.resolve_name(name).__module__.partition(".")[0] for name in _REPLACEMENTS}
    if owners == {__package__}:
        return None
    if owners != {"sglang"}:
        return "another plugin replaces SGLang's DSA classes"
    if reason := _changed(_SEAMS):
        return reason
    for stock, ours in _REPLACEMENTS.items():
        HookRegistry.register(stock, pkgutil.resolve_name(ours), HookType.REPLACE)
    HookRegistry.apply_hooks()
    # The registry only logs a failure.
    if any(pkgutil.resolve_name(stock) is not pkgutil.resolve_name(ours) for stock, ours in _REPLACEMENTS.items()):
        raise SystemExit("dsa-plugin: SGLang did not replace its DSA classes; its log says why")
    return None


def _changed(seams: dict[str, str]) -> str | None:
    changed = [name.rpartition(".")[2] for name, parameters in seams.items() if not _takes(name, parameters)]
    return f"this SGLang has changed {', '.join(changed)}" if changed else None


def _takes(method: str, parameters: str) -> bool:
    try:
        actual = list(inspect.signature(pkgutil.resolve_name(method)).parameters)
    except (AttributeError, ImportError):
        return False
    expected = parameters.split()
    if expected[-1:] == ["..."]:
        expected.pop()
        del actual[len(expected) :]
    return actual == expected
