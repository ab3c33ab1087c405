"""The two writers and the overlapped projections, reached through SGLang's own indexer, pool and attention layer."""

import os
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from rank import FP8, PAGE, mtp
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from traffic import Traffic

import dsa_plugin
from dsa_plugin.formats.kv_cache import read_kv
from e2e.stand_in import DEEPSEEK_V32, GLM_5


def give_attention_layer(rank, alt_stream):
    stock = pkgutil.resolve_name("sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA")
    attention = stock.__new__(stock)
    torch.nn.Module.__init__(attention)
    attention.indexer, attention.alt_stream = rank.indexer, alt_stream
    rank.model["self_attn"] = attention
    return attention


def test_who_writes(start, start_up_lines, sglang_version):
    rank = start(FP8)
    attention = give_attention_layer(rank, mock.sentinel.stream)
    rank.target_backend()
    if sglang_version == "0.5.23":
        stock = "stock (not compared with SGLang 0.5.23 on a GPU)"
        assert f"index writer={stock}, KV writer={stock}, projections={stock};" in start_up_lines()[0]
        assert rank.indexer.prepare_index is None
        assert "_write_mla_kv_buffer" not in vars(rank.token_to_kv_pool)
        assert type(attention).__name__ == "DeepseekV2AttentionMLA"
    else:
        assert "index writer=torch, KV writer=torch, projections=overlapped;" in start_up_lines()[0]
        assert type(attention).__name__ == "PluginAttention"


# These need the seams that the plugin uses only in SGLang 1.0.
if os.environ["SGLANG_VERSION_UNDER_TEST"] == "1.0.1":

    @pytest.mark.parametrize(
        ("name", "value", "reason"),
        [
            ("use_dsa_indexer_fusion", True, "already fused"),
            ("apply_hadamard", False, "the indexer has apply_hadamard=False"),
            ("bf16_head_gate", True, "the indexer has bf16_head_gate=True"),
            ("scale_fmt", None, "the indexer has scale_fmt=None"),
            ("rope_head_dim", 32, "the indexer has rope_head_dim=32"),
        ],
    )
    def test_other_indexers_keep_stocks_writer(start, start_up_lines, name, value, reason):
        rank = start()
        give_attention_layer(rank, None)
        setattr(rank.indexer, name, value)
        rank.target_backend()
        assert (
            f"index writer=stock ({reason}), KV writer=stock (bf16 takes one kernel already), "
            "projections=stock (the model runs on one stream);"
        ) in start_up_lines()[0]
        assert not rank.indexer._aiter_fused_fp8_active(SimpleNamespace(forward_mode=ForwardMode.DECODE))

    @pytest.mark.parametrize(
        ("flags", "index_is_ours", "kv_is_ours"),
        [
            ("--dsa-topk-backend flashinfer", False, True),
            ("--dsa-decode-backend flashmla_kv", True, False),
            ("--dsa-plugin-attention-backend torch", False, False),
        ],
    )
    def test_a_named_kernel_keeps_stocks_writer(start, flags, index_is_ours, kv_is_ours):
        rank = start(f"{FP8} {flags}")
        rank.target_backend()
        assert (rank.indexer.prepare_index is not None) == index_is_ours
        assert ("_write_mla_kv_buffer" in vars(rank.token_to_kv_pool)) == kv_is_ours

    def test_a_changed_seam_costs_only_the_prologue(start, start_up_lines, monkeypatch):
        rank = start(FP8)
        monkeypatch.setattr(type(rank.token_to_kv_pool), "_write_mla_kv_buffer", lambda self, rows: None)
        rank.target_backend()
        assert (
            "attention=torch; index writer=stock (this SGLang has changed _write_mla_kv_buffer)" in start_up_lines()[0]
        )

    @pytest.mark.parametrize("model", [DEEPSEEK_V32, GLM_5], ids=["neox", "interleaved"])
    @pytest.mark.parametrize(
        ("mode", "next_n", "prefill_graph"),
        [
            (ForwardMode.DECODE, 1, False),
            (ForwardMode.TARGET_VERIFY, 4, False),
            (ForwardMode.EXTEND, 9, False),
            (ForwardMode.EXTEND, 9, True),
        ],
    )
    def test_the_indexers_forward_runs_on_the_index_writer(start, model, mode, next_n, prefill_graph):
        rank = start(mtp(3) if mode.is_target_verify() else "", model)
        backend, step = rank.target_backend(), Traffic(rank).step(mode, {1: 300, 4: 70}, next_n)
        indexer, rows = rank.indexer, 2 * next_n
        for weight in indexer.parameters():
            weight.data = torch.randn(weight.shape).to(weight.dtype if weight.dim() == 1 else torch.bfloat16)
        x, q_lora = torch.randn(2, rows, 16).bfloat16()
        positions = torch.tensor([length - 1 for _, length in step.rows])
        step.batch.out_cache_loc = torch.stack(
            [step.traffic.slots[request, length - 1] for request, length in step.rows]
        )
        cache = rank.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=0).view(-1, PAGE, 1, 132)
        expected_cache = cache.clone()
        step.index_q, weights = dsa_plugin.prepare_index(
            indexer.wq_b(q_lora)[0].view(rows, -1, 128),
            indexer.k_norm(indexer.wk(x)[0]),
            indexer.weights_proj(x)[0].float(),
            positions,
            indexer.rotary_emb.cos_sin_cache,
            expected_cache,
            step.batch.out_cache_loc,
            interleaved=model is GLM_5,
        )
        step.weights = weights[..., None]

        backend.init_forward_metadata(step.batch)
        with (
            mock.patch("sglang.srt.layers.attention.dsa.dsa_indexer._is_xpu", True),  # Any device but a CPU.
            forward_context(ForwardContext(attn_backend=backend)),
        ):
            if prefill_graph:
                picks = step.select_in_graph(backend, x, q_lora, positions)
            else:
                picks = indexer.forward_cuda(x, q_lora, positions, step.batch, 0)
        assert torch.equal(cache, expected_cache)
        assert torch.equal(picks, step.select(backend))

    @pytest.mark.parametrize("model", [DEEPSEEK_V32, GLM_5], ids=["deepseek", "glm"])
    def test_the_draft_takes_the_targets_second_stream(start, model):
        rank = start(mtp(3), model)
        target = give_attention_layer(rank, mock.sentinel.target_stream)
        target.indexer.alt_stream = mock.sentinel.target_stream
        rank.target_backend()
        assert target.alt_stream is target.indexer.alt_stream is mock.sentinel.target_stream

        rank.is_draft_worker = True
        draft = give_attention_layer(rank, mock.sentinel.draft_stream)
        experts = rank.model["mlp"] = torch.nn.Module()
        draft.indexer.alt_stream = experts.alt_stream = mock.sentinel.draft_stream
        rank.draft_backends()
        assert draft.alt_stream is draft.indexer.alt_stream is experts.alt_stream is mock.sentinel.target_stream

    def test_the_overlapped_layer_turns_and_stores_once(start):
        rank = start(FP8)
        attention = give_attention_layer(rank, mock.sentinel.stream)
        backend, step = rank.target_backend(), Traffic(rank).step(ForwardMode.DECODE, {1: 300}, padded_requests=1)
        vars(attention).update(qk_nope_head_dim=128, qk_rope_head_dim=64, kv_lora_rank=512)
        attention.attn_mqa, attention.rotary_emb = SimpleNamespace(layer_id=0), rank.indexer.rotary_emb.forward_native
        step.batch.positions, step.batch.out_cache_loc = torch.tensor([299, 0]), torch.tensor([77, 0])
        q, latent, w_kc = (torch.randn(shape).bfloat16() for shape in [(2, 16, 192), (2, 576), (16, 128, 512)])
        turned_q, turned_k = attention.rotary_emb(step.batch.positions, q[..., 128:], latent[:, None, 512:])

        with forward_context(ForwardContext(attn_backend=backend)):
            k = latent[:, None, :512]
            _, q_rope, k_rope, q_latent = attention._absorb_q(q, latent, k, step.batch, w_kc=w_kc, save_kv_early=False)
        q_latent, q_rope, *_ = attention.prepare_mla_qkv(step.batch.positions, q_latent, q_rope, k, k_rope, step.batch)
        torch.testing.assert_close(q_latent, torch.einsum("rhd,hdc->rhc", q[..., :128], w_kc))
        assert torch.equal(q_rope, turned_q)
        cache = rank.token_to_kv_pool.get_key_buffer(0).view(torch.uint8)
        expected = torch.cat([k, turned_k], dim=2)[0].double()
        torch.testing.assert_close(read_kv(cache, torch.tensor([77])), expected, rtol=2**-4, atol=1e-4)
        assert not cache[0].any(), "padded rows write nothing"
