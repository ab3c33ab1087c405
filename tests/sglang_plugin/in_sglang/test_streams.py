"""The order of a decode graph's work on the two streams, through SGLang's own attention layer and indexer."""

import contextlib
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from rank import FP8, VERSION, mtp
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from test_prologue_seams import give_attention_layer
from traffic import Traffic

from dsa_sglang import projections

ALL_SMS, HALF_THE_SMS = 132, 72


class Stream:
    def __init__(self, name):
        self.name, self.follows = name, set()

    def wait_stream(self, other):
        self.follows |= other.follows


class Gpu:
    """Kernels do nothing here but check that their inputs are ordered before them."""

    def __init__(self):
        self.main, self.second = Stream("main"), Stream("second")
        self.stream, self.sms, self.launches, self.kept = self.main, ALL_SMS, {}, []

    def kernel(self, name, result, *inputs):
        def launch(*_args, **_kwargs):
            assert name not in self.launches
            assert {"input", *inputs} <= self.stream.follows, f"{name} may run too early"
            self.launches[name] = SimpleNamespace(stream=self.stream.name, sms=self.sms, follows={*self.stream.follows})
            self.stream.follows.add(name)
            return result

        return launch

    def on(self, stream):
        return mock.patch.object(self, "stream", stream)

    def with_sms(self, sms):
        return mock.patch.object(self, "sms", sms)

    def side_by_side(self, one, other):
        return one not in self.launches[other].follows and other not in self.launches[one].follows


def stub_indexer(indexer, gpu, rows, weights):
    q, keys, gates = (torch.zeros(rows, width) for width in (indexer.n_heads * 128, 128, indexer.n_heads))
    vars(indexer).update(alt_stream=gpu.second, half_device_sm_count=HALF_THE_SMS)
    indexer.wq_b.forward = gpu.kernel("queries", (q, None), "Q norm")
    if weights == "fused":
        vars(indexer).update(use_dsa_indexer_fusion=True, prepare_index=None)
        indexer._fused_k_weights = gpu.kernel("keys", (keys, gates))
        indexer._fused_k_prepare_and_store = gpu.kernel("key store", None, "keys")
        indexer._fused_q_quant = gpu.kernel("query quantizer", (q, gates), "queries", "keys")
        indexer._get_topk_paged = gpu.kernel("picks", gates, "query quantizer", "key store")
    else:
        indexer.wk.weight.data = indexer.wk.weight.to(weights)
        indexer.wk.forward, indexer.k_norm.forward = gpu.kernel("keys", (keys, None)), lambda keys: keys
        indexer._project_head_gates = gpu.kernel("gates", gates)
        indexer.prepare_index = gpu.kernel("index writer", (q, gates), "queries", "keys", "gates")
        indexer._get_topk_paged = gpu.kernel("picks", gates, "index writer")
    indexer.forward = indexer.forward_cuda
    return {"keys": keys, "gates": gates}


def stub_attention(attention, gpu, rows):
    vars(attention).update(q_lora_rank=16, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, layer_id=0)
    vars(attention).update(use_dsa=True, skip_topk=False, use_deep_gemm_bmm=False, dcp_size=1, w_kc_qrep=None)
    vars(attention).update(current_attention_backend="dsa", attn_mqa=SimpleNamespace(layer_id=0))
    attention.w_kc = torch.zeros(1, 128, 512).bfloat16()
    attention.q_a_layernorm = gpu.kernel("Q norm", torch.zeros(rows, 16), "down")
    attention.kv_a_layernorm = gpu.kernel("KV norm", torch.zeros(rows, 512).bfloat16(), "down")
    attention.q_b_proj_forward = gpu.kernel("MLA queries", torch.zeros(rows, 1, 192).bfloat16(), "Q norm")
    attention.rotary_emb = lambda _positions, q, k: (q, k)


@pytest.fixture
def run_layer(start):
    def run(weights, mode=ForwardMode.DECODE, next_n=1, fails=False):
        gpu, rank = Gpu(), start(f"{FP8} {mtp(next_n - 1)}")
        attention = give_attention_layer(rank, gpu.second)
        backend, step = rank.target_backend(), Traffic(rank).step(mode, {1: 300}, next_n)
        gpu.results = stub_indexer(rank.indexer, gpu, next_n, weights)
        stub_attention(attention, gpu, next_n)
        if fails:
            attention.q_a_layernorm = mock.Mock(side_effect=torch.OutOfMemoryError)
        step.batch.positions = step.batch.out_cache_loc = torch.arange(next_n)
        backend.init_forward_metadata(step.batch)
        layers = pkgutil.resolve_name("sglang.srt.layers.layer_boundary.adapters.attention")
        x, down = torch.zeros(next_n, 16), gpu.kernel("down", torch.zeros(next_n, 16 + 576).bfloat16())
        inputs = layers.AttentionInputs(x, step.batch, down)
        gpu.main.follows.add("input")
        with (
            mock.patch.multiple(torch.cuda, current_stream=lambda: gpu.stream, stream=gpu.on),
            mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: gpu.kept.append((tensor, stream))),
            mock.patch.multiple(projections, configure_deep_gemm_num_sms=gpu.with_sms, DUAL_STREAM_TOKEN_THRESHOLD=8),
            mock.patch.object(layers.AttnTpContext, "fetch_qkv_latent", inputs.fetch_qkv_latent),
            mock.patch("sglang.srt.model_executor.runner_utils.capture_mode.is_capture_mode", True),
            mock.patch("sglang.srt.layers.attention.dsa.dsa_indexer._is_cuda", True),
            forward_context(ForwardContext(attn_backend=backend)),
            pytest.raises(torch.OutOfMemoryError) if fails else contextlib.nullcontext(),
        ):
            attention.forward_absorb_prepare(step.batch.positions, x, step.batch, None)
        assert rank.indexer.early_keys is None, "a later pass would take them for its own"
        return gpu

    return run


# The plugin leaves the projections to SGLang 0.5.23.
if VERSION == "1.0.1":
    each_weights = pytest.mark.parametrize("weights", ["fused", torch.bfloat16, torch.float8_e4m3fn], ids=str)

    @each_weights
    @pytest.mark.parametrize(("mode", "next_n"), [(ForwardMode.DECODE, 1), (ForwardMode.TARGET_VERIFY, 4)])
    def test_attention_follows_every_kernel(run_layer, weights, mode, next_n):
        gpu = run_layer(weights, mode, next_n)
        assert set(gpu.launches) <= gpu.main.follows
        assert gpu.launches["picks"].stream == "main", "with sharding, they end in a collective"
        assert gpu.side_by_side("MLA queries", "queries")
        assert gpu.side_by_side("keys", "queries" if weights == torch.bfloat16 else "down")

    @pytest.mark.parametrize(("weights", "name"), [(torch.bfloat16, "keys"), (torch.float8_e4m3fn, "gates")])
    def test_mlas_queries_cannot_reuse_what_the_index_writer_reads(run_layer, weights, name):
        gpu = run_layer(weights)
        ((tensor, stream),) = gpu.kept
        assert gpu.launches[name].stream == "second"
        assert tensor is gpu.results[name]
        assert stream is gpu.main

    @pytest.mark.parametrize(("most_rows", "sms"), [(4, HALF_THE_SMS), (3, ALL_SMS)])
    def test_only_a_small_batch_shares_the_sms(run_layer, monkeypatch, most_rows, sms):
        monkeypatch.setattr(projections, "_MOST_ROWS_ON_HALF_THE_SMS", most_rows)
        gpu = run_layer(torch.float8_e4m3fn, ForwardMode.TARGET_VERIFY, 4)
        assert gpu.launches["down"].sms == gpu.launches["keys"].sms == sms
        assert gpu.launches["MLA queries"].sms == ALL_SMS

    @each_weights
    def test_a_failed_pass_leaves_no_keys_behind(run_layer, weights):
        assert "picks" not in run_layer(weights, fails=True).launches

    def test_deep_gemm_first_meets_each_shape_with_all_sms(start):
        rank = start(FP8)
        attention = give_attention_layer(rank, mock.sentinel.stream)
        rank.indexer.wk.weight.data = rank.indexer.wk.weight.to(torch.float8_e4m3fn)
        rank.indexer.wk.forward, attention.fused_qkv_a_proj_with_mqa = mock.Mock(), mock.Mock()
        rank.target_backend()
        assert rank.indexer.wk.forward.call_count == attention.fused_qkv_a_proj_with_mqa.call_count == 1
