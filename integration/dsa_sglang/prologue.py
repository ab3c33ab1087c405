"""Chooses and installs what feeds the three stages: the two cache writers and the overlapped projections."""

import functools
from typing import Any

import torch

import dsa_plugin
from dsa_plugin.config import DSAConfig
from dsa_plugin.formats.kv_cache import LATENT_DIM, ROPE_DIM
from dsa_plugin.prologue.interface import PrologueProblem
from dsa_plugin.prologue.op import choose_backend, store_index_keys
from dsa_sglang import allow_list, compat, gpu, projections
from dsa_sglang.takeover import Stock, Takeover

# SGLang points padded rows at slot 0, and keeps their KV out of it.
_RESERVED_KV_SLOTS = 1


def choose(config: DSAConfig, backend: Any, runner: Any) -> tuple[str | Stock, str | Stock, str | Stock]:
    """The index writer, the KV writer and the projections."""
    if reason := _why_none(config):
        return _without_index_writer(config, reason), Stock(reason), Stock(reason)
    writer = choose_backend("auto", PrologueProblem(torch.device(runner.device))).NAME
    reason = allow_list.why_not_index_writer(config, runner)
    return (
        _without_index_writer(config, reason) if reason else writer,
        _unless(allow_list.why_not_kv_writer(backend), writer),
        _unless(allow_list.why_not_overlap(runner), "overlapped"),
    )


def install(takeover: Takeover, runner: Any, use_pdl: bool) -> None:
    """Each writer runs once here, on a slot that it skips, so that nothing compiles while serving."""
    device = torch.device(runner.device)
    if isinstance(takeover.index_writer, str):
        for indexer in allow_list.indexers(runner):
            _install_index_writer(
                indexer, device, index_format=takeover.index_format, backend=takeover.index_writer, use_pdl=use_pdl
            )
    if isinstance(takeover.kv_writer, str):
        _install_kv_writer(runner.token_to_kv_pool, device, backend=takeover.kv_writer, use_pdl=use_pdl)
    if isinstance(takeover.projections, str):
        from dsa_sglang.attention_layer import PluginAttention

        for attention in allow_list.attention_layers(runner):
            attention.__class__ = PluginAttention
            projections.share_stream(runner.model, attention.alt_stream, runner.is_draft_worker)
            if attention.indexer is not None and projections.shares_sms(attention.indexer):
                _project_on_all_sms(attention, device)


def _why_none(config: DSAConfig) -> str | None:
    if not gpu.is_hopper():
        return "the GPU is not a Hopper"
    if "torch" in (config.logits_backend, config.topk_backend, config.attention_backend):
        return "the server names the reference"
    return compat.why_no_prologue()


def _without_index_writer(config: DSAConfig, reason: str) -> Stock:
    return Stock(reason + (", so torch quantizes" if config.index_format == "split8" else ""))


def _unless(reason: str | None, choice: str) -> str | Stock:
    return Stock(reason) if reason else choice


def _install_index_writer(indexer: Any, device: torch.device, **options: Any) -> None:
    indexer.prepare_index = functools.partial(
        dsa_plugin.prepare_index, interleaved=not indexer.rotary_emb.is_neox_style, **options
    )
    q = torch.zeros(1, indexer.n_heads, indexer.head_dim, dtype=torch.bfloat16, device=device)
    skipped = torch.full((1,), -1, device=device)
    cache = dsa_plugin.new_index_cache(1, allow_list.PAGE_SIZE, device)
    indexer.prepare_index(q, q[:, 0], q[..., 0].float(), skipped, indexer.rotary_emb.cos_sin_cache, cache, skipped)
    if options["index_format"] == "split8":
        indexer.store_keys = functools.partial(store_index_keys, **options)
        indexer.store_keys(cache, skipped, q[:, 0])


def _project_on_all_sms(attention: Any, device: torch.device) -> None:
    """SGLang precompiles DeepGEMM for a weight's shape at its first use, with the SMs given then. Prefill takes all."""
    x = torch.zeros(1, attention.indexer.hidden_size, dtype=torch.bfloat16, device=device)
    attention.fused_qkv_a_proj_with_mqa(x)
    attention.indexer.wk(x)


def _install_kv_writer(pool: Any, device: torch.device, **options: Any) -> None:
    def write(kv_cache: torch.Tensor, slots: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor) -> None:
        tokens = slots.long(), latent.flatten(1), rope.flatten(1)
        dsa_plugin.store_fp8_kv(kv_cache.view(torch.uint8), *tokens, reserved_slots=_RESERVED_KV_SLOTS, **options)

    pool._write_mla_kv_buffer = write
    token = torch.zeros(1, LATENT_DIM, dtype=torch.bfloat16, device=device)
    write(dsa_plugin.new_kv_cache(1, "fp8", device), torch.full((1,), -1, device=device), token, token[:, :ROPE_DIM])
