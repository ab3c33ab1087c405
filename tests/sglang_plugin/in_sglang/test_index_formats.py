"""The opt-in index formats through SGLang's pool, indexer and metadata, and the servers that refuse them."""

import os
import pkgutil
import re
from unittest import mock

import pytest
import torch
from rank import FP8, MXFP4, PAGE, SPLIT8, TOP_K, mtp, parse, publish
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from traffic import Traffic, capture, replay
from triton_tools import keep_comparisons_boolean

import dsa_plugin
from dsa_plugin.formats import mxfp4, split8
from dsa_plugin.formats.index_cache import MIN_AMAX
from dsa_plugin.prologue.reference import hadamard
from e2e.stand_in import DEEPSEEK_V32, GLM_5

REFUSED = "dsa-plugin: cannot serve .*index_format=(mxfp4|split8): "
INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer"
REFERENCE_ATTENTION = "--dsa-plugin-attention-backend torch"
PROMPTS = {5: TOP_K + 12, 2: 322, 7: 4 * PAGE + 1}
each_format = pytest.mark.parametrize("keys", [MXFP4, SPLIT8], ids=["mxfp4", "split8"])


@pytest.fixture
def indexer_on_cpu(monkeypatch):
    """Lets stock's indexer run from its input on. Its Triton kernels, the key store among them, are interpreted."""
    keep_comparisons_boolean(monkeypatch)
    with (
        mock.patch(f"{INDEXER}._is_xpu", True),  # Any device but a CPU.
        mock.patch(f"{INDEXER}.rotate_activation", hadamard),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def in_float32(rope):
    """As SGLang's CUDA kernel and the index writer compute it. On a CPU it would round the angles to bf16."""
    return lambda positions, *parts: [part.bfloat16() for part in rope(positions, *map(torch.Tensor.float, parts))]


def feed(step):
    """Draws the indexer's inputs for `step`, and sets the queries, weights and keys that they should give."""
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant

    indexer, (requests, lengths) = step.rank.indexer, torch.tensor(step.rows).T
    (x, q_lora), positions = torch.randn(2, len(requests), 16).bfloat16(), lengths - 1
    q, keys = indexer.wq_b(q_lora)[0].unflatten(1, (-1, 128)), indexer.k_norm(indexer.wk(x)[0])
    q[..., :64], keys[:, :64] = indexer.rotary_emb(positions, q[..., :64], keys[:, :64])
    q, keys = hadamard(q), hadamard(keys)
    if step.rank.index_format == "split8":
        step.index_q, q_scales = split8.quantize(q, MIN_AMAX)
        stored = torch.mul(*split8.quantize(keys, MIN_AMAX))
    else:
        step.index_q, q_scales = act_quant(q, 128, "ue8m0")
        stored = mxfp4.dequantize(*mxfp4.quantize(keys)).float()
    step.weights = indexer.weights_proj(x)[0].float()[..., None] * q_scales
    step.traffic.keys[requests, positions] = stored
    step.batch.out_cache_loc = step.traffic.slots[requests, positions]
    return x, q_lora, positions


def run_eagerly(step, backend):
    return step.rank.indexer.forward_cuda(*feed(step), step.batch, 0)


def store_only(step, backend):
    """As a prefill does that is short enough for dense attention."""
    x, _, positions = feed(step)
    step.rank.indexer.forward_k_only(x=x, positions=positions, forward_batch=step.batch, layer_id=0)


def run_as_a_prefill_graph_does(step, backend):
    return step.select_in_graph(backend, *feed(step))


if os.environ["SGLANG_VERSION_UNDER_TEST"] == "0.5.23":

    @pytest.mark.parametrize(("keys", "lacking"), [(MXFP4, "MXFP4 index pool"), (SPLIT8, "way to replace")])
    def test_this_version_is_refused(tmp_path, keys, lacking):
        with pytest.raises(SystemExit, match=f"{REFUSED}SGLang 0.5.23 has no {lacking}"):
            publish(parse(tmp_path, keys))

else:

    def test_each_format_has_its_pool_and_its_indexer(start):
        for flags, width, name in (
            (MXFP4, 68, "Mxfp4"),
            (SPLIT8, 132, "Split8"),
            ("--dsa-plugin-index-format fp8", 132, "Plugin"),
        ):
            rank = start(flags)
            assert rank.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=0).shape[1] == PAGE * width
            assert type(rank.indexer).__name__ == f"{name}Indexer"

    @pytest.mark.parametrize(
        ("index_format", "flags", "writer"),
        [
            ("mxfp4", "", "stock (the plugin's writes no mxfp4 keys)"),
            ("split8", "", "triton"),
            ("split8", REFERENCE_ATTENTION, "stock (the server names the reference, so torch quantizes)"),
        ],
    )
    def test_the_start_up_line(start, start_up_lines, decide_for_gpu, index_format, flags, writer):
        decide_for_gpu(start(f"{FP8} --dsa-plugin-index-format {index_format} {flags}"))
        (line,) = start_up_lines()
        assert f"index writer={writer}, KV writer=" in line
        assert re.search(
            rf"prefill: logits=cute_dsl, top-k=cute_dsl, attention=\w+; index format={index_format}$", line
        )

    @each_format
    def test_the_indexer_is_unfused_and_rotates_whatever_the_checkpoint(start, keys):
        indexer = start(keys, GLM_5, index_apply_hadamard=False).indexer
        with mock.patch(f"{INDEXER}._is_cuda", True):
            assert pkgutil.resolve_name(f"{INDEXER}.Indexer")._can_use_dsa_indexer_fusion(indexer, None, False)
            assert not indexer._can_use_dsa_indexer_fusion(None, False)
        assert indexer.apply_hadamard

    @pytest.mark.parametrize(
        ("model", "prefill"),
        [(DEEPSEEK_V32, run_eagerly), (GLM_5, run_as_a_prefill_graph_does)],
        ids=["eager", "graph"],
    )
    @pytest.mark.parametrize(
        ("keys", "fused_writes"),
        [(MXFP4, 0), (SPLIT8, 3), (f"{SPLIT8} {REFERENCE_ATTENTION}", 0)],
        ids=["mxfp4", "split8", "split8 without the index writer"],
    )
    def test_a_request_from_chunked_prefill_to_verify(start, indexer_on_cpu, model, prefill, keys, fused_writes):
        """Every key that request 3 picks has gone through the indexer. Request 6 has a prefix hit."""
        rank = start(f"{keys} {mtp(3)}", model)
        for weight in rank.indexer.parameters():
            weight.data = torch.randn(weight.shape).to(weight.dtype if weight.dim() == 1 else torch.bfloat16)
        rank.indexer.rotary_emb.forward = in_float32(rank.indexer.rotary_emb.forward)
        with mock.patch.object(dsa_plugin, "prepare_index", wraps=dsa_plugin.prepare_index) as index_writer:
            backend, traffic = rank.target_backend(), Traffic(rank)
        index_writer.reset_mock()
        for run, step in (
            (store_only, traffic.step(ForwardMode.EXTEND, {3: 60}, [60])),
            (prefill, traffic.step(ForwardMode.EXTEND, {3: 150, 6: 3 * PAGE + 5}, [90, 5])),
            (run_eagerly, traffic.step(ForwardMode.DECODE, {3: 151, 6: 198})),
            (run_eagerly, traffic.step(ForwardMode.TARGET_VERIFY, {3: 155, 6: 202}, 4)),
        ):
            backend.init_forward_metadata(step.batch)
            with forward_context(ForwardContext(attn_backend=backend)):
                picks = run(step, backend)
            assert run is store_only or torch.equal(picks, step.expected_slots())
        assert index_writer.call_count == fused_writes

    def test_long_rows_decode_in_two_passes(start, monkeypatch):
        """With a margin of nothing, the scan's own picks come out, which a single pass would not give."""
        monkeypatch.setattr(split8, "ONE_PASS_LENGTH", 200)
        rank = start(SPLIT8)
        backend, step = rank.target_backend(), Traffic(rank).step(ForwardMode.DECODE, {1: 500, 4: 200})
        backend.init_forward_metadata(step.batch)
        for margin, rows_as_in_one_pass in ((0, [False, True]), (10 * split8.MARGIN, [True, True])):
            monkeypatch.setattr(split8, "MARGIN", margin)
            assert step.select(backend).eq(step.expected_slots()).all(1).tolist() == rows_as_in_one_pass

    @pytest.mark.parametrize("mode", ["DECODE", "TARGET_VERIFY", "DRAFT_EXTEND_V2"])
    @each_format
    def test_graph_replay_in_each_decode_phase(start, keys, mode):
        mode, next_n = ForwardMode[mode], 1 if mode == "DECODE" else 4
        rank = start(f"{keys} {FP8} {mtp(3) if next_n > 1 else ''}")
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
            ("", {"enable_nvidia_megakernel": True}, "--enable-nvidia-megakernel may write index keys"),
            ("", {"prefill_attention_backend": "fa3"}, "the attention backend is not dsa in both prefill and decode"),
            ("--attention-backend triton", {}, "the attention backend is not dsa"),
            ("--dsa-topk-backend flashinfer", {}, "the server names the top-k kernel flashinfer"),
            (f"{mtp(3)} --speculative-dsa-topk-backend torch", {}, "the server names the top-k kernel torch"),
            ("--dsa-plugin-logits-backend deep_gemm", {}, "logits backend deep_gemm takes index format fp8"),
            (mtp(3), {"speculative_eagle_topk": 2}, "the drafts form a tree"),
            ("--dtype float16", {}, "the activations are torch.float16"),
        ],
    )
    @each_format
    def test_refusals_come_before_the_model(start, keys, flags, resolved, reason):
        with pytest.raises(SystemExit, match=REFUSED + re.escape(reason)), mock.patch("rank.ModelConfig") as later:
            start(f"{keys} {flags}", resolved=resolved)
        assert not later.mock_calls

    @each_format
    def test_selection_is_never_handed_back(start, decide_for_gpu, keys):
        rank = start(keys)
        with pytest.raises(SystemExit, match=REFUSED + ".*; logits backend cute_dsl failed"):
            decide_for_gpu(rank, logits=["cute_dsl"])
        rank.token_to_kv_pool.use_fp4_indexer ^= True
        with pytest.raises(SystemExit, match=f"{REFUSED}the cache pool holds {'FP8' if keys == MXFP4 else 'MXFP4'}"):
            rank.target_backend()

    @each_format
    def test_an_indexer_that_would_write_fp8_is_refused(start, keys):
        rank = start(keys)
        rank.indexer.__class__ = pkgutil.resolve_name("dsa_sglang.indexer.PluginIndexer")
        with pytest.raises(SystemExit, match=REFUSED + "the indexer is PluginIndexer"):
            rank.target_backend()

    def test_split8_needs_no_fp8_quantizer_from_an_ampere(start, pose_as, monkeypatch):
        pose_as((8, 0))
        monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")
        portable = " ".join(f"--dsa-plugin-{stage}-backend triton" for stage in ("logits", "topk", "attention"))
        assert start(f"{SPLIT8} {portable}").index_format == "split8"
        with pytest.raises(SystemExit, match="query quantizer does not compile"):
            start(f"{MXFP4} {portable}")

    @each_format
    def test_host_memory_is_allowed_but_storage_cannot_be_attached_later(start, keys):
        assert start(f"{keys} --enable-hierarchical-cache").target_backend().takeover.selects
        attach = pkgutil.resolve_name("sglang.srt.managers.scheduler.Scheduler.attach_hicache_storage_wrapped")
        scheduler = mock.Mock()
        reply = attach(scheduler, mock.Mock())
        assert not reply.success
        assert re.match(REFUSED + "HiCache storage shares index keys", reply.message)
        assert not scheduler.mock_calls
