"""`index_format=mxfp4` through SGLang's pool, key store and metadata, and the servers that refuse it."""

import os
import pkgutil
import re
from unittest import mock

import pytest
import scipy.linalg
import torch
from rank import FP8, MXFP4, PAGE, TOP_K, mtp, parse, publish
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from traffic import Traffic, capture, replay

from dsa_plugin.formats import mxfp4
from e2e.stand_in import DEEPSEEK_V32, GLM_5

REFUSED = "dsa-plugin: cannot serve .*index_format=mxfp4: "
INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer"
HADAMARD = torch.tensor(scipy.linalg.hadamard(128)) * 128**-0.5
PROMPTS = {5: TOP_K + 12, 2: 322, 7: 4 * PAGE + 1}


@pytest.fixture
def indexer_on_cpu():
    """Lets stock's indexer run from its input on. Its Triton kernels, the key store among them, are interpreted."""
    with (
        mock.patch(f"{INDEXER}._is_xpu", True),  # Any device but a CPU.
        mock.patch(f"{INDEXER}.rotate_activation", lambda x: x.float() @ HADAMARD.float()),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def feed(step):
    """Draws the indexer's inputs for `step`, and sets the queries, weights and keys that they should give."""
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant

    indexer, (requests, lengths) = step.rank.indexer, torch.tensor(step.rows).T
    (x, q_lora), positions = torch.randn(2, len(requests), 16).bfloat16(), lengths - 1
    q, keys = indexer.wq_b(q_lora)[0].unflatten(1, (-1, 128)), indexer.k_norm(indexer.wk(x)[0])
    q[..., :64], keys[:, :64] = indexer.rotary_emb(positions, q[..., :64], keys[:, :64])
    q, keys = (part.float() @ HADAMARD.float() for part in (q, keys))
    step.index_q, q_scales = act_quant(q, 128, "ue8m0")
    step.weights = indexer.weights_proj(x)[0].float()[..., None] * q_scales
    step.traffic.keys[requests, positions] = mxfp4.dequantize(*mxfp4.quantize(keys)).float()
    step.batch.out_cache_loc = step.traffic.slots[requests, positions]
    return x, q_lora, positions


def run_eagerly(step, backend):
    return step.rank.indexer.forward_cuda(*feed(step), step.batch, 0)


def run_as_a_prefill_graph_does(step, backend):
    return step.select_in_graph(backend, *feed(step))


if os.environ["SGLANG_VERSION_UNDER_TEST"] == "0.5.23":

    def test_this_version_has_no_such_pool(tmp_path):
        with pytest.raises(SystemExit, match=REFUSED + "SGLang 0.5.23 has no MXFP4 index pool"):
            publish(parse(tmp_path, MXFP4))

else:

    def test_the_pool_takes_68_bytes_a_token_only_when_asked(start, start_up_lines, decide_for_gpu):
        for flags, width, indexer in (("", 132, "PluginIndexer"), (MXFP4, 68, "Mxfp4Indexer")):
            rank = start(f"{FP8} {flags}")
            assert rank.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=0).shape[1] == PAGE * width
            assert type(rank.indexer).__name__ == indexer
        decide_for_gpu(rank)
        (line,) = start_up_lines()
        assert "index writer=stock (the plugin's writes only FP8 keys), KV writer=triton" in line
        assert line.endswith("prefill: logits=cute_dsl, top-k=cute_dsl, attention=cute_dsl; index format=mxfp4")

    def test_the_indexer_is_unfused_and_rotates_whatever_the_checkpoint(start):
        indexer = start(MXFP4, GLM_5, index_apply_hadamard=False).indexer
        with mock.patch(f"{INDEXER}._is_cuda", True):
            assert type(indexer).__base__._can_use_dsa_indexer_fusion(indexer, None, False)
            assert not indexer._can_use_dsa_indexer_fusion(None, False)
        assert indexer.apply_hadamard

    @pytest.mark.parametrize(
        ("model", "prefill"),
        [(DEEPSEEK_V32, run_eagerly), (GLM_5, run_as_a_prefill_graph_does)],
        ids=["eager", "graph"],
    )
    def test_a_request_from_chunked_prefill_to_verify(start, indexer_on_cpu, model, prefill):
        """Every key that request 3 picks has gone through stock's store. Request 6 has a prefix hit."""
        rank = start(f"{MXFP4} {mtp(3)}", model)
        for weight in rank.indexer.parameters():
            weight.data = torch.randn(weight.shape).to(weight.dtype if weight.dim() == 1 else torch.bfloat16)
        backend, traffic = rank.target_backend(), Traffic(rank)
        for run, step in (
            (prefill, traffic.step(ForwardMode.EXTEND, {3: 100, 6: 3 * PAGE + 5}, [100, 5])),
            (prefill, traffic.step(ForwardMode.EXTEND, {3: 150}, [50])),
            (run_eagerly, traffic.step(ForwardMode.DECODE, {3: 151, 6: 198})),
            (run_eagerly, traffic.step(ForwardMode.TARGET_VERIFY, {3: 155, 6: 202}, 4)),
        ):
            backend.init_forward_metadata(step.batch)
            with forward_context(ForwardContext(attn_backend=backend)):
                picks = run(step, backend)
            assert torch.equal(picks, step.expected_slots())

    @pytest.mark.parametrize("mode", ["DECODE", "TARGET_VERIFY", "DRAFT_EXTEND_V2"])
    def test_graph_replay_in_each_decode_phase(start, mode):
        mode, next_n = ForwardMode[mode], 1 if mode == "DECODE" else 4
        rank = start(f"{MXFP4} {FP8} {mtp(3) if next_n > 1 else ''}")
        backend = rank.draft_backends()[1] if mode.is_draft_extend_v2() else rank.target_backend()
        traffic = Traffic(rank)
        backend.init_cuda_graph_state(4, 4 * next_n)
        capture(backend, traffic.step(mode, {}, next_n, padded_requests=4).batch)
        step = traffic.step(mode, PROMPTS, next_n, padded_requests=1)
        replay(backend, step.batch)
        step.check(backend)

    @pytest.mark.parametrize(
        ("flags", "resolved", "reason"),
        [
            ("--disaggregation-mode decode", {}, "PD disaggregation shares index keys"),
            ("--disaggregation-mode prefill", {}, "PD disaggregation shares index keys"),
            ("--enable-hierarchical-cache --hicache-storage-backend file", {}, "--hicache-storage-backend shares"),
            ("", {"enable_lmcache": True}, "--enable-lmcache shares"),
            ("", {"enable_flexkv": True}, "--enable-flexkv shares"),
            ("", {"enable_unified_cache_external_linker": True}, "--enable-unified-cache-external-linker shares"),
            ("", {"radix_cache_backend": "theirs"}, "--radix-cache-backend shares"),
            ("", {"prefill_attention_backend": "fa3"}, "the attention backend is not dsa in both prefill and decode"),
            ("--attention-backend triton", {}, "the attention backend is not dsa"),
            ("--dsa-topk-backend flashinfer", {}, "the server names the top-k kernel flashinfer"),
            (f"{mtp(3)} --speculative-dsa-topk-backend torch", {}, "the server names the top-k kernel torch"),
            ("--dsa-plugin-logits-backend deep_gemm", {}, "logits backend deep_gemm takes index format fp8"),
            (mtp(3), {"speculative_eagle_topk": 2}, "the drafts form a tree"),
            ("--dtype float16", {}, "the activations are torch.float16"),
        ],
    )
    def test_refusals_come_before_the_model(start, flags, resolved, reason):
        with pytest.raises(SystemExit, match=REFUSED + re.escape(reason)), mock.patch("rank.ModelConfig") as later:
            start(f"{MXFP4} {flags}", resolved=resolved)
        assert not later.mock_calls

    def test_selection_is_never_handed_back(start, decide_for_gpu):
        rank = start(MXFP4)
        with pytest.raises(SystemExit, match=REFUSED + ".*; logits backend cute_dsl failed"):
            decide_for_gpu(rank, logits=["cute_dsl"])
        rank.token_to_kv_pool.use_fp4_indexer = False
        with pytest.raises(SystemExit, match=REFUSED + "the cache pool holds FP8 keys"):
            rank.target_backend()

    def test_host_memory_is_allowed_but_storage_cannot_be_attached_later(start):
        assert start(f"{MXFP4} --enable-hierarchical-cache").target_backend().takeover.selects
        attach = pkgutil.resolve_name("sglang.srt.managers.scheduler.Scheduler.attach_hicache_storage_wrapped")
        scheduler = mock.Mock()
        reply = attach(scheduler, mock.Mock())
        assert not reply.success
        assert re.match(REFUSED + "HiCache storage shares index keys", reply.message)
        assert not scheduler.mock_calls
