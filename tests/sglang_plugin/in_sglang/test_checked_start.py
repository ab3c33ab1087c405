"""The self-check at start-up: alone, and on two attention-TP ranks in processes of their own, over gloo."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from rank import FP8, mtp
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_parallel
from sglang_plugin.processes import over_gloo
from traffic import Traffic

from dsa_plugin import plan, self_check
from dsa_plugin.attention import cute_dsl as attention
from dsa_plugin.attention import reference as attention_reference
from dsa_plugin.logits import cute_dsl as logits
from dsa_plugin.logits import reference as logits_reference
from dsa_plugin.selection import ragged
from dsa_plugin.topk import cute_dsl as topk
from dsa_plugin.topk import reference as topk_reference

RANKS = 2


@pytest.fixture
def working_kernels(monkeypatch):
    """`cute_dsl` takes the CPU, and computes with the reference."""
    for kernel, reference in ((logits, logits_reference), (topk, topk_reference), (attention, attention_reference)):
        monkeypatch.setattr(kernel, "refusal", lambda _problem: None)
        monkeypatch.setattr(kernel, "run", mock.Mock(side_effect=reference.run))
    monkeypatch.setattr(ragged, "has_own_kernels", lambda *_: False)  # so that prefill goes through those too
    monkeypatch.setattr(plan, "load_all", lambda _kernels: None)
    yield
    self_check.fault_of.cache_clear()


def break_topk():
    topk.run.side_effect = lambda scores, *arguments: topk_reference.run(-scores, *arguments)


def break_loading():
    plan.load_all = mock.Mock(side_effect=OSError("the disk is full"))


@pytest.fixture
def start_ranks(start, start_up_lines, working_kernels, tmp_path):
    """Each rank's start-up line once it has served a step correctly, or the message with which it stopped."""

    def serve(rank, fault):
        world = SimpleNamespace(world_size=RANKS, cpu_group=torch.distributed.group.WORLD)
        group = SimpleNamespace(all_gather_object=functools.partial(GroupCoordinator.all_gather_object, world))
        if fault:
            fault()
        try:
            with get_parallel().override(attn_tp_group=group):
                backend = rank.target_backend()
        except SystemExit as stop:
            return str(stop)
        step = Traffic(rank).step(ForwardMode.DECODE, {0: 300, 3: 70})
        backend.init_forward_metadata(step.batch)
        step.check(backend)
        return "\n".join(start_up_lines())

    def run(flags="", fault_of_rank_one=None):
        rank, faults = start(f"{FP8} --tp-size {RANKS} {flags}"), [None, fault_of_rank_one]
        return over_gloo(RANKS, lambda number: serve(rank, faults[number]), tmp_path)

    return run


def test_ranks_that_pass_keep_their_kernels(start_ranks):
    first, second = start_ranks()
    assert first == second
    assert "logits=cute_dsl, top-k=cute_dsl, attention=cute_dsl;" in first
    assert "self-check" not in first


def test_one_failing_rank_moves_every_rank_on(start_ranks):
    first, second = start_ranks(fault_of_rank_one=break_topk)
    assert first == second
    assert "logits=cute_dsl, top-k=torch, attention=cute_dsl;" in first
    assert "; top-k backend cute_dsl failed its self-check (its positions are not the best 128" in first
    assert first.endswith(" on rank 1")


def test_a_named_backend_that_fails_on_one_rank_stops_every_rank(start_ranks):
    first, second = start_ranks("--dsa-plugin-topk-backend cute_dsl", break_topk)
    assert first == second
    assert first.startswith("dsa-plugin: top-k backend cute_dsl failed its self-check")
    assert " on rank 1;" in first


def test_kernels_that_do_not_load_on_one_rank_stop_every_rank(start_ranks):
    message = "dsa-plugin: the kernels did not load: OSError('the disk is full')"
    assert start_ranks(fault_of_rank_one=break_loading) == [message] * RANKS


def test_the_check_runs_once_for_target_and_draft_and_leaves_the_seed_alone(start, working_kernels):
    rank = start(f"{FP8} {mtp(3)}")
    seed = torch.get_rng_state()
    rank.target_backend()
    launches = [kernel.run.call_count for kernel in (logits, topk, attention)]
    rank.draft_backends()
    assert all(launches)
    assert [kernel.run.call_count for kernel in (logits, topk, attention)] == launches
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize("kv_format", ["fp8", "bf16"])
def test_the_check_ignores_the_defaults_under_which_sglang_builds_a_model(working_kernels, kv_format):
    from sglang.srt.model_loader.utils import set_default_torch_dtype

    shape = plan.ModelShape(32, 8, top_k=128, kv_format=kv_format)
    with set_default_torch_dtype(torch.bfloat16), torch.device("meta"), torch.inference_mode():
        chosen, faults = self_check.checked_plan(plan.DSAConfig(), shape, "cpu")
    assert (set(chosen.backends.values()), faults) == ({"cute_dsl"}, {})


def test_the_check_runs_the_logits_kernel_that_prefill_needs(start, working_kernels):
    def rows_a_group():
        return {call.args[1].q.shape[1] for call in logits.run.call_args_list}

    rank = start(FP8)
    backend, checked = rank.target_backend(), rows_a_group()
    logits.run.reset_mock()
    step = Traffic(rank).step(ForwardMode.EXTEND, {0: 300, 3: 70}, [21, 1])
    backend.init_forward_metadata(step.batch)
    step.check(backend)
    assert rows_a_group()
    assert rows_a_group() <= checked


def test_a_stage_left_to_stock_is_not_checked(start, working_kernels):
    start("--dsa-decode-backend fa3").target_backend()
    assert topk.run.called
    assert not attention.run.called


def test_on_a_gpu_auto_moves_on_to_stock(start, start_up_lines, decide_for_gpu, caplog):
    backend = decide_for_gpu(start(FP8), topk=["cute_dsl"], attention=["cute_dsl"])
    assert start_up_lines() == [
        "dsa-plugin: every stage is stock (no kernel passed its self-check); "
        "top-k backend cute_dsl failed; attention backend cute_dsl failed"
    ]
    assert caplog.records[-1].levelname == "WARNING"
    assert (backend._selector, backend.dsa_decode_impl) == (None, "flashmla_kv")


def test_on_a_gpu_the_other_stages_stay(start, start_up_lines, decide_for_gpu):
    decide_for_gpu(start(FP8), attention=["cute_dsl"])
    (line,) = start_up_lines()
    assert "logits=cute_dsl, top-k=cute_dsl, attention=stock (no kernel passed its self-check);" in line
    assert "KV writer=stock" in line


def test_a_named_backend_is_not_dropped_with_its_failing_partner(start, decide_for_gpu):
    with pytest.raises(SystemExit, match=r"cannot serve logits_backend=cute_dsl: .*; top-k backend cute_dsl failed"):
        decide_for_gpu(start("--use-cute-dsl-indexer-logits"), topk=["cute_dsl"])
