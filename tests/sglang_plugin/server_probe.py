"""A second SGLang plugin, which only the server tests install. It records drafts and caches, and can spoil picks."""

import functools
import os

import torch

import dsa_plugin

CONTEXT = 8192
DRAFT_PHASES = ("draft decode", "draft extend")
_PAGE = 64
COMPARED_TOKENS = 2 * _PAGE
_RECORDED_VALUES = 128


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.flush_cache", _save, HookType.BEFORE)
    if os.environ.get("PROBE_DRAFTS"):
        HookRegistry.register("sglang.srt.models.deepseek_nextn.DeepseekModelNextN.forward", _record, HookType.AFTER)
    if os.environ.get("PROBE_WRONG_PICKS"):
        dsa_plugin.select_tokens = functools.partial(_select_lowest_scores, dsa_plugin.select_tokens)


def _select_lowest_scores(select_tokens, q, kv_cache, weights, *args, **kwargs):
    """Prefill is spoiled only after the first flush, so the requests before it show what decode's picks alone do."""
    spoiled = "query_starts" not in kwargs or os.path.exists(os.environ["PROBE_FILE"])
    return select_tokens(q, kv_cache, -weights if spoiled else weights, *args, **kwargs)


@functools.cache
def _draft_outputs():
    return torch.zeros(len(DRAFT_PHASES), CONTEXT, _RECORDED_VALUES, dtype=torch.bfloat16, device="cuda")


def _record(hidden, _model, _input_ids, positions, forward_batch):
    """Keeps each position's latest output, inside the graphs too. A draft's errors never show in the server's reply."""
    mode = forward_batch.forward_mode
    if mode.is_decode() or mode.is_draft_extend_v2():
        real = forward_batch.out_cache_loc >= _PAGE
        _draft_outputs()[int(mode.is_draft_extend_v2()), positions * real] = hidden[:, -_RECORDED_VALUES:]


def _save(scheduler, *_args, **_kwargs):
    """The caches are the first layer's, in the slots that the first request after a flush is given."""
    torch.cuda.synchronize()
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    index = pool.get_index_k_with_scale_buffer(layer_id=0)[1:][: COMPARED_TOKENS // _PAGE]
    kv = pool.get_key_buffer(0)[_PAGE:][:COMPARED_TOKENS]
    caches = [cache.view(torch.uint8).cpu() for cache in (index, kv)]
    torch.save({"drafts": _draft_outputs().float().cpu(), "caches": caches}, os.environ["PROBE_FILE"])
