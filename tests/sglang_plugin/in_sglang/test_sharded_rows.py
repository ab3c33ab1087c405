"""`shard_indexer_rows` through SGLang's metadata and its own group class, in processes over gloo."""

import os
from unittest import mock

import pytest
import torch
from rank import FP8, INDEX_FORMAT_FLAGS, TOP_K, mtp
from sglang.srt.distributed import parallel_state
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_parallel
from sglang_plugin.processes import over_gloo
from traffic import Traffic, capture, replay

from dsa_plugin.selection import sharding

SHARD = "--dsa-plugin-shard-indexer-rows"
REFUSED = "dsa-plugin: cannot serve shard_indexer_rows=True: "
# Of four ranks, the third gets one of these requests and the last gets none.
RANKS = 4
LENGTHS = {5: TOP_K + 2, 2: 322, 7: 9, 0: 500, 3: 257}


@pytest.fixture
def on_each_rank(start, tmp_path, monkeypatch):
    """Runs `work(rank, traffic)` on every rank. Returns the rows that each sent to each gather, or why it stopped."""
    # The stand-in's pool holds too few requests to reach the real threshold in decode.
    monkeypatch.setattr(sharding, "MIN_ROWS_SPARED", 1)
    # SGLang registers the op between its public call and the collective for CUDA alone.
    monkeypatch.setattr(parallel_state, "_is_cpu", True)

    def run(flags, work):
        rank = start(f"{FP8} --tp-size {RANKS} {SHARD} {flags}")
        traffic = Traffic(rank)

        def serve(number):
            group = parallel_state.init_model_parallel_group(
                [list(range(RANKS))], number, "gloo", use_pynccl=False, use_custom_allreduce=False
            )
            assert type(group) is parallel_state.GroupCoordinator
            with (
                get_parallel().override(attn_tp_group=group),
                mock.patch.object(group, "all_gather_into_tensor", wraps=group.all_gather_into_tensor) as gather,
            ):
                try:
                    work(rank, traffic)
                except SystemExit as stop:
                    return str(stop)
            return [len(call.args[1]) for call in gather.call_args_list]

        return over_gloo(RANKS, serve, tmp_path)

    return run


def check(step, backend, expected):
    picks = step.select(backend)
    assert torch.equal(picks[: len(step.rows)], expected)
    return picks[len(step.rows) :]


@pytest.mark.parametrize(
    ("mode", "next_n", "fused"),
    [("DECODE", 1, True), ("DECODE", 1, False), ("TARGET_VERIFY", 4, True), ("DRAFT_EXTEND_V2", 4, True)],
)
def test_eager_steps_graph_replays_and_idle_ranks(on_each_rank, start_up_lines, monkeypatch, mode, next_n, fused):
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", str(int(fused)))
    mode = ForwardMode[mode]

    def work(rank, traffic):
        backend = rank.draft_backends()[1] if mode.is_draft_extend_v2() else rank.target_backend()
        assert start_up_lines()[0].endswith("; indexer rows: sharded over attention-TP ranks")

        def run(prepare, lengths, **padding):
            step = traffic.step(mode, lengths, next_n, **padding)
            prepare(backend, step.batch)
            return check(step, backend, step.expected_slots() if fused else step.expected_positions())

        eagerly = type(backend).init_forward_metadata
        assert run(eagerly, LENGTHS, padded_rows=3).tolist() == [[-1] * TOP_K] * 3
        run(eagerly, {1: 300})

        backend.init_cuda_graph_state(8, 8 * next_n)
        idle = traffic.step(mode, {}, next_n, padded_requests=8)
        capture(backend, idle.batch)
        run(replay, LENGTHS, padded_requests=3)
        replay(backend, idle.batch)
        assert idle.select(backend).unique().tolist() == list(range(-1, 1 + next_n * mode.is_target_verify()))

    # The single request is not shared.
    assert on_each_rank(mtp(3) if next_n > 1 else "", work) == [[2 * next_n] * 3] * RANKS


@pytest.mark.parametrize("keys", INDEX_FORMAT_FLAGS)
@pytest.mark.parametrize("kernel", ["fa3", "flashmla_sparse"])
def test_prefill(on_each_rank, keys, kernel):
    lengths, counts = {5: TOP_K + 12, 2: 1, 7: 400}, [70, 1, 135]

    def work(rank, traffic):
        backend, step = rank.target_backend(), traffic.step(ForwardMode.EXTEND, lengths, counts, padded_rows=2)
        backend.init_forward_metadata(step.batch)
        expected = step.expected_slots() if kernel == "fa3" else step.expected_gathered_positions()
        assert check(step, backend, expected).tolist() == [[-1] * TOP_K] * 2

    assert on_each_rank(f"{keys} --dsa-prefill-backend {kernel}", work) == [[52]] * RANKS


def test_ranks_that_ask_stop_if_another_does_not(on_each_rank):
    def work(rank, _traffic):
        if torch.distributed.get_rank() == 0:
            del os.environ["DSA_PLUGIN_SHARD_INDEXER_ROWS"]
        rank.target_backend()

    gathers, *stops = on_each_rank("", work)
    assert gathers == []
    assert all(stop.startswith(REFUSED + "attention-TP ranks disagree") for stop in stops)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", "each attention-TP group has one rank"),
        ("--tp-size 2 --attn-dp-size 2", "each attention-TP group has one rank"),
        ("--tp-size 2 --dsa-topk-backend flashinfer", "the server names the top-k kernel flashinfer"),
        ("--tp-size 2 --attention-backend triton", "the attention backend is not dsa"),
    ],
)
def test_refusals_come_before_the_model(start, flags, reason):
    with pytest.raises(SystemExit, match=REFUSED + reason), mock.patch("rank.ModelConfig") as later:
        start(f"{SHARD} {flags}")
    assert not later.mock_calls


def test_a_changed_gather_is_refused_only_when_asked(start, monkeypatch):
    monkeypatch.setattr(parallel_state.GroupCoordinator, "all_gather_into_tensor", lambda self, input, output: None)
    assert start().target_backend().takeover.selects
    with pytest.raises(SystemExit, match=REFUSED + "this SGLang has changed all_gather_into_tensor"):
        start(f"{SHARD} --tp-size 2")
