"""What the plugin takes over, what it leaves to stock, and what it says about both."""

import dataclasses
import pkgutil
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from rank import FP8, mtp
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context, get_parallel

from dsa_plugin import plan
from dsa_sglang.takeover import Takeover
from e2e.stand_in import DEEPSEEK_V32, GLM_5

ON_PLUGIN = re.compile(
    "dsa-plugin: decode, verify and draft: logits=torch, top-k=torch, attention=torch; "
    "index writer=.+, KV writer=.+, projections=.+; prefill: logits=torch, top-k=torch, attention=torch"
)
ASK_FOR_LOGITS = "--dsa-plugin-logits-backend torch"
ASK_FOR_ATTENTION = "--dsa-plugin-attention-backend torch"


@pytest.fixture
def assert_all_stock(start_up_lines, monkeypatch):
    def check(rank, reason, build=None):
        build = build or rank.target_backend
        backend = build()
        assert start_up_lines() == [f"dsa-plugin: every stage is stock ({reason})"]

        batch = SimpleNamespace(forward_mode=ForwardMode.DECODE)
        stock = pkgutil.resolve_name("dsa_sglang.backend.PluginBackend").__base__
        assert backend.dsa_decode_impl == get_context().server_args.resolved_dict()["dsa_decode_backend"]
        with mock.patch.object(stock, "get_indexer_metadata") as metadata:
            assert backend.get_indexer_metadata(0, batch) is metadata.return_value
        with (
            mock.patch.object(stock, "forward_decode", lambda self, *_: self._forward_fa3()),
            mock.patch.object(stock, "_forward_fa3") as attention,
        ):
            assert backend.forward_decode(torch.empty(1), None, None, None, batch) is attention.return_value

        monkeypatch.setenv("DSA_PLUGIN_TOPK_BACKEND", "torch")
        with pytest.raises(SystemExit) as refusal:
            build()
        assert str(refusal.value) == f"dsa-plugin: cannot serve topk_backend=torch: {reason}"

    return check


@pytest.mark.parametrize("model", [DEEPSEEK_V32, GLM_5], ids=["deepseek", "glm"])
@pytest.mark.parametrize("kv", [FP8, ""], ids=["fp8", "bf16"])
def test_target_and_draft_are_taken_over_with_one_line(start, start_up_lines, model, kv):
    rank = start(f"{kv} {mtp(3)}", model)
    with mock.patch.object(plan.Plan, "load_kernels", autospec=True) as load_kernels:
        backends = [rank.target_backend()]
        draft_config = type(rank.model_config).from_server_args(rank.server_args, is_draft_model=True)
        rank.model_config, rank.is_draft_worker = draft_config, True
        steps, extend = rank.draft_backends()
    backends += [*steps.attn_backends, extend]

    assert [type(backend).__name__ for backend in backends] == ["PluginBackend"] * 4
    assert type(rank.indexer).__name__ == "PluginIndexer"
    (line,) = start_up_lines()
    assert ON_PLUGIN.fullmatch(line)
    heads = model.config["index_n_heads"], model.config["num_attention_heads"]
    shape = plan.ModelShape(
        *heads, top_k=128, kv_format="fp8" if kv else "bf16", next_ns=(1, 4), prefill=True, in_engine=True
    )
    assert [call.args[0].shape for call in load_kernels.call_args_list] == [shape] * 4


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-hierarchical-cache",
        "--tp-size 8",
        "--tp-size 8 --attn-dp-size 4",
        "--pp-size 2",
        "--disaggregation-mode decode",
    ],
)
def test_features_that_keep_the_plugin(start, start_up_lines, flags):
    with get_parallel().override(attn_tp_group=SimpleNamespace(all_gather_object=lambda ours: [ours] * 8)):
        start(flags).target_backend()
    (line,) = start_up_lines()
    assert ON_PLUGIN.fullmatch(line)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_lora_rank", 256),
        ("qk_rope_head_dim", 0),
        ("index_head_dim", 64),
        ("index_kpool", 2),
        ("index_init_tokens", 4),
        ("index_local_tokens", 16),
        ("learnable_sink", True),
        ("kv_sharing_config", {"source_layers_str": "0,0,2,2"}),
    ],
)
def test_checkpoint_settings(start, assert_all_stock, name, value):
    rank = start()
    setattr(rank.model_config.hf_config, name, value)
    assert_all_stock(rank, f"the checkpoint sets {name}={value}")


def test_another_architecture(start, assert_all_stock):
    rank = start()
    rank.model_config.hf_config.architectures = ["LongcatFlashForCausalLM"]
    assert_all_stock(rank, "the architecture is LongcatFlashForCausalLM")


def test_fp16_activations(start, assert_all_stock):
    assert_all_stock(start("--dtype float16"), "the activations are torch.float16")


def test_an_amd_gpu_of_capability_nine(start, assert_all_stock, monkeypatch):
    rank = start()
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert_all_stock(rank, "the GPU is not NVIDIA's")


def test_server_features(start, assert_all_stock, caplog, monkeypatch, sglang_version):
    features = pkgutil.resolve_name("dsa_sglang.allow_list._UNSERVED_FEATURES")
    absent = set(features) - set(start().server_args.resolved_dict())
    only_in_the_other_version = {
        "1.0.1": {"enable_pdmux"},
        "0.5.23": {"cuda_graph_persistence", "enable_flashindexer", "enable_fp4_indexer"},
    }
    assert absent == only_in_the_other_version[sglang_version]
    for name in set(features) - absent:
        monkeypatch.delenv("DSA_PLUGIN_TOPK_BACKEND", raising=False)
        caplog.clear()
        assert_all_stock(start(resolved={name: True}), f"--{name.replace('_', '-')} is on")


@pytest.mark.parametrize("width", ["attn_cp_size", "attn_dcp_size"])
def test_context_parallelism(start, assert_all_stock, width):
    rank = start()
    parallel = SimpleNamespace(**{"attn_cp_size": 1, "attn_dcp_size": 1, width: 2})
    with mock.patch("dsa_sglang.allow_list.get_parallel", return_value=parallel):
        assert_all_stock(rank, "context parallelism is on")


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"speculative_eagle_topk": 2}, "the drafts form a tree"),
        ({"speculative_algorithm": "NGRAM"}, "the speculative algorithm is NGRAM"),
    ],
)
def test_other_speculation(start, assert_all_stock, values, reason):
    assert_all_stock(start(mtp(3), resolved=values), reason)


def test_other_page_size(start, assert_all_stock):
    rank = start()
    rank.page_size = 128
    assert_all_stock(rank, "pages hold 128 tokens")


def test_subclassed_pool(start, assert_all_stock):
    rank = start()
    rank.token_to_kv_pool.__class__ = type("OtherPool", (type(rank.token_to_kv_pool),), {})
    assert_all_stock(rank, "the cache pool is OtherPool")


def test_subclassed_indexer(start, assert_all_stock):
    rank = start()
    rank.indexer.__class__ = type("OtherIndexer", (type(rank.indexer),), {})
    assert_all_stock(rank, "the indexer is OtherIndexer")


def test_subclassed_backend(start, assert_all_stock):
    rank = start()
    subclass = type("OtherBackend", (pkgutil.resolve_name("dsa_sglang.backend.PluginBackend"),), {})
    assert_all_stock(rank, "the backend is OtherBackend", lambda: subclass(rank))


def test_a_shape_that_the_library_refuses(start, assert_all_stock):
    rank = start(index_topk=8192)
    with pytest.raises(ValueError, match="top_k") as refusal:
        plan.make_plan(plan.DSAConfig(), plan.ModelShape(64, 16, top_k=8192), "cpu")
    assert_all_stock(rank, str(refusal.value))


def test_ranks_that_disagree(start, assert_all_stock):
    ours = Takeover("torch", "torch", "torch")
    rank = start("--tp-size 2")
    theirs = Takeover.nothing("the GPU is not a Hopper")
    with get_parallel().override(attn_tp_group=SimpleNamespace(all_gather_object=lambda own: [own, theirs])):
        assert_all_stock(rank, f"attention-TP ranks disagree: [{ours}] and [{theirs}]")


def test_ranks_that_disagree_only_on_a_writer(start):
    def gather(own):
        return [own, dataclasses.replace(own, kv_writer="theirs") if getattr(own, "kv_writer", "") == "ours" else own]

    rank = start("--tp-size 2")
    with (
        mock.patch("dsa_sglang.prologue.choose", return_value=["ours"] * 3),
        get_parallel().override(attn_tp_group=SimpleNamespace(all_gather_object=gather)),
    ):
        assert "(attention-TP ranks disagree: " in str(rank.target_backend().takeover)


@pytest.mark.parametrize(
    ("flags", "variables", "reason"),
    [
        ("--dsa-paged-mqa-logits-backend deepgemm", {}, "the server names the logits kernel deepgemm"),
        ("--dsa-topk-backend flashinfer", {}, "the server names the top-k kernel flashinfer"),
        ("", {"SGLANG_FP8_PAGED_MQA_LOGITS_TORCH": "1"}, "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH is set"),
    ],
)
def test_named_selection_kernels(start, start_up_lines, monkeypatch, flags, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    start(f"{flags} {ASK_FOR_ATTENTION}").target_backend()
    assert f"logits=stock ({reason}), top-k=stock ({reason}), attention=torch;" in start_up_lines()[0]
    with pytest.raises(SystemExit, match=f"cannot serve logits_backend=torch: {reason}"):
        start(f"{flags} {ASK_FOR_LOGITS}").target_backend()


@pytest.mark.parametrize("flags", ["fa3", "flashmla_sparse", f"flashmla_kv {FP8}", f"trtllm {FP8}"])
def test_named_decode_kernel(start, start_up_lines, flags):
    kernel = flags.split()[0]
    assert start(f"--dsa-decode-backend {flags} {ASK_FOR_LOGITS}").target_backend().dsa_decode_impl == kernel
    assert f"top-k=torch, attention=stock (the server names the decode kernel {kernel});" in start_up_lines()[0]
    with pytest.raises(SystemExit, match=f"cannot serve attention_backend=torch: .* {kernel}"):
        start(f"--dsa-decode-backend {flags} {ASK_FOR_ATTENTION}").target_backend()


def test_plain_fp8_cache(start, start_up_lines):
    start(f"{FP8} --dsa-prefill-backend trtllm").target_backend()
    assert "attention=stock (the KV cache is plain torch.float8_e4m3fn);" in start_up_lines()[0]


@pytest.mark.parametrize(
    ("context", "flags", "logits"),
    [
        (1 << 20, "", "torch"),
        (1 + (1 << 20), "", "stock (a request can reach 1048577 tokens, over 1048576: lower --context-length)"),
        (1 << 20, mtp(3), "stock (a request can reach 1048640 tokens, over 1048576: lower --context-length)"),
    ],
)
def test_context_at_the_kernels_limit(start, start_up_lines, context, flags, logits):
    rank = start(flags)
    rank.model_config.context_len = context
    rank.req_to_token_pool.req_to_token = torch.empty(2, context + 64, dtype=torch.int32)
    rank.target_backend()
    assert f"logits={logits}," in start_up_lines()[0]


def test_auto_never_serves_a_gpu_on_the_reference(start, start_up_lines, decide_for_gpu):
    decide_for_gpu(start(ASK_FOR_ATTENTION, index_n_heads=24))
    reason = "the plugin has no kernel for this shape"
    assert f"logits=stock ({reason}), top-k=stock ({reason}), attention=torch;" in start_up_lines()[0]


def test_the_defaults_on_a_hopper(start, start_up_lines, decide_for_gpu, sglang_version):
    start()
    with mock.patch("dsa_sglang.preflight.process_model_config") as preflight:
        backend = decide_for_gpu(start(f"{FP8} {mtp(3)}"))
    assert not preflight.called
    shape = plan.ModelShape(64, 16, top_k=128, next_ns=(1, 4), prefill=True, in_engine=True)
    assert backend._plan == plan.Plan(shape, *["cute_dsl"] * 3, use_pdl=True, max_native_next_n=8, prefill_next_n=8)
    assert (backend.dsa_prefill_impl, backend.dsa_decode_impl) == ("fa3", "fa3")
    (line,) = start_up_lines()
    assert ("index writer=triton, KV writer=triton" in line) == (sglang_version == "1.0.1")


def test_a_backend_that_cannot_run_stops_the_server(start):
    with pytest.raises(SystemExit, match=r"cannot serve logits_backend=cute_dsl: .*needs a Hopper GPU"):
        start("--use-cute-dsl-indexer-logits").target_backend()
