"""GPUs other than Hopper: `auto` leaves them to stock, named backends serve, and known gaps stop the scheduler."""

import re

import pytest
import torch
from rank import FP8, mtp, parse, publish
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from traffic import Traffic

from dsa_plugin.logits.schedule import BACKENDS
from dsa_sglang import sm100_logits
from e2e.stand_in import DEEPSEEK_V32, GLM_5

A100, L40, B200, RTX_PRO = (8, 0), (8, 9), (10, 0), (12, 0)
BF16 = "--kv-cache-dtype bfloat16"
TORCH_LOGITS = "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH"
ATTENTION = "--dsa-plugin-attention-backend triton"
TILELANG = "--dsa-prefill-backend tilelang --dsa-decode-backend tilelang"


def every_stage(backend):
    return " ".join(f"--dsa-plugin-{stage}-backend {backend}" for stage in ("logits", "topk", "attention"))


@pytest.fixture
def without_deep_gemm(monkeypatch):
    monkeypatch.setenv(TORCH_LOGITS, "1")


@pytest.mark.parametrize(
    ("gpu", "model", "flags"),
    [(A100, GLM_5, TILELANG), (L40, DEEPSEEK_V32, TILELANG), (B200, DEEPSEEK_V32, ""), (RTX_PRO, GLM_5, "")],
)
def test_auto_leaves_every_stage_to_stock(
    start, start_up_lines, pose_as, decide_for_gpu, monkeypatch, gpu, model, flags
):
    pose_as(gpu)
    monkeypatch.setenv(TORCH_LOGITS, str(int(gpu < (9, 0))))
    rank = start(flags, model)
    backend, arguments = decide_for_gpu(rank), rank.server_args.resolved_dict()
    (line,) = start_up_lines()
    assert (
        line == "dsa-plugin: every stage is stock (auto takes over only on Hopper, where it is measured to be faster)"
    )
    assert backend._selector is None
    assert backend.dsa_prefill_impl == arguments["dsa_prefill_backend"]
    assert backend.dsa_decode_impl == arguments["dsa_decode_backend"]


@pytest.mark.parametrize(("gpu", "model"), [(A100, GLM_5), (L40, DEEPSEEK_V32), (B200, GLM_5), (RTX_PRO, DEEPSEEK_V32)])
def test_named_backends_take_over(start, start_up_lines, pose_as, decide_for_gpu, without_deep_gemm, gpu, model):
    pose_as(gpu)
    backend = decide_for_gpu(start(f"{BF16} {every_stage('triton')}", model))
    (line,) = start_up_lines()
    assert "logits=triton, top-k=triton, attention=triton; index writer=stock (the GPU is not a Hopper)" in line
    stock = "stock (the GPU is not a Hopper)"
    assert line.endswith(f"prefill: logits={stock}, top-k={stock}, attention={stock if gpu == B200 else 'triton'}")
    assert backend._plan.use_pdl == (gpu >= (9, 0))


@pytest.mark.parametrize(("gpu", "kv"), [(L40, FP8), (L40, BF16), (RTX_PRO, BF16)])
def test_named_backends_serve_and_attend_in_prefill(start, pose_as, without_deep_gemm, gpu, kv):
    pose_as(gpu)
    rank = start(f"{kv} {mtp(3)} {every_stage('torch')}")
    backend, traffic = rank.target_backend(), Traffic(rank)
    prefill = traffic.step(ForwardMode.EXTEND, {1: 300, 4: 20}, [9, 20])
    backend.init_forward_metadata(prefill.batch)
    torch.testing.assert_close(prefill.attend(backend, prefill.expected_slots()), prefill.expected_attention())
    verify = traffic.step(ForwardMode.TARGET_VERIFY, {1: 304, 4: 24}, 4)
    backend.init_forward_metadata(verify.batch)
    verify.check(backend)


def test_a_named_attention_backend_leaves_selection_to_stock(start, start_up_lines, pose_as, decide_for_gpu):
    pose_as(RTX_PRO)
    assert decide_for_gpu(start(f"{BF16} {ATTENTION}"))._selector is None
    assert re.search(r"logits=stock \(auto takes over only on Hopper.*attention=triton;", start_up_lines()[0])


def test_on_sm100_cute_dsl_logits_are_sglangs_kernel(start, start_up_lines, pose_as, decide_for_gpu):
    pose_as(B200)
    backend = decide_for_gpu(start("--use-cute-dsl-indexer-logits --dsa-plugin-topk-backend triton"))
    assert "logits=cute_dsl, top-k=triton, attention=stock" in start_up_lines()[0]
    assert BACKENDS["cute_dsl"] is sm100_logits
    assert backend._plan.kernels() == []


@pytest.mark.parametrize(
    ("gpu", "model", "flags", "message"),
    [
        (L40, GLM_5, "", f"8.9: this GPU has no flashmla_sparse for prefill and no fa3 for decode (use {ATTENTION})."),
        (L40, GLM_5, FP8, f"no flashmla_kv for decode (use {ATTENTION})."),
        (L40, GLM_5, "--disaggregation-mode decode", "this GPU has no fa3 for decode"),
        (RTX_PRO, DEEPSEEK_V32, "", f"no trtllm for prefill and no trtllm for decode (use {ATTENTION} {BF16})."),
        (A100, GLM_5, f"{FP8} {ATTENTION}", f"8.0: its FP8 KV writer does not compile (use {BF16})."),
        (A100, DEEPSEEK_V32, ATTENTION, "8.0: the unfused indexer's query quantizer does not compile"),
        (B200, GLM_5, ATTENTION, f"the KV cache is plain torch.float8_e4m3fn: use {BF16}"),
        (B200, GLM_5, "--use-cute-dsl-indexer-logits", "no top-k kernel here: add --dsa-plugin-topk-backend triton"),
        (L40, GLM_5, "--dsa-plugin-attention-backend cute_dsl", "needs a Hopper GPU, not compute capability 8.9"),
    ],
)
def test_the_scheduler_stops_before_it_has_a_model(tmp_path, pose_as, without_deep_gemm, gpu, model, flags, message):
    pose_as(gpu)
    with pytest.raises(SystemExit, match=re.escape(message)):
        publish(parse(tmp_path, flags, model))


def test_a_gpu_without_deep_gemm_needs_stocks_other_logits(tmp_path, pose_as):
    pose_as(L40)
    with pytest.raises(SystemExit, match=rf"8.9: its indexer calls DeepGEMM in every phase \(set {TORCH_LOGITS}=1\)"):
        publish(parse(tmp_path, every_stage("triton")))


def test_a_disabled_plugin_stops_nothing(start, start_up_lines, pose_as):
    pose_as(L40)
    assert start("--no-dsa-plugin").server_args.resolved_dict()["dsa_decode_backend"] == "fa3"
    assert start_up_lines() == []
