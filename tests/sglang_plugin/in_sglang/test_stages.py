"""The three stages through SGLang's own metadata, against results worked out without it."""

import dataclasses
from unittest import mock

import pytest
import torch
from rank import FP8, TOP_K, mtp, stock_class
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from traffic import Traffic, capture, replay

from e2e.stand_in import DEEPSEEK_V32, GLM_5

DECODE, VERIFY, DRAFT_EXTEND = ForwardMode.DECODE, ForwardMode.TARGET_VERIFY, ForwardMode.DRAFT_EXTEND_V2
# With several queries a request, these straddle the top-k size and a page boundary.
LENGTHS = {5: TOP_K + 2, 2: 322, 7: 9}
PHASES = [(DECODE, 1), (VERIFY, 4), (DRAFT_EXTEND, 4), (VERIFY, 6), (DRAFT_EXTEND, 6)]
each_phase = pytest.mark.parametrize(("mode", "next_n"), PHASES, ids=lambda value: getattr(value, "name", None))


def backend_for(rank, mode):
    return rank.draft_backends()[1] if mode == DRAFT_EXTEND else rank.target_backend()


def speculation(next_n):
    return mtp(next_n - 1) if next_n > 1 else ""


@each_phase
@pytest.mark.parametrize(("model", "kv"), [(DEEPSEEK_V32, FP8), (GLM_5, "")], ids=["deepseek-fp8", "glm-bf16"])
def test_eager(start, calls, model, kv, mode, next_n):
    rank = start(f"{kv} {speculation(next_n)}", model)
    backend, step = backend_for(rank, mode), Traffic(rank).step(mode, LENGTHS, next_n)
    backend.init_forward_metadata(step.batch)
    step.check(backend)
    assert calls.select_tokens.call_args.args[0].shape[:2] == (len(LENGTHS), next_n), "keys are read once a request"
    q_latent, q_rope = calls.sparse_mla.call_args.args[0]
    assert (q_latent.data_ptr(), q_rope.data_ptr()) == (step.q_latent.data_ptr(), step.q_rope.data_ptr())


@each_phase
def test_graph_replay_with_new_lengths_and_padded_requests(start, calls, mode, next_n):
    rank = start(f"{FP8} {speculation(next_n)}")
    backend, traffic = backend_for(rank, mode), Traffic(rank)
    backend.init_cuda_graph_state(4, 4 * next_n)
    captured = traffic.step(mode, {}, next_n, padded_requests=4)
    capture(backend, captured.batch)
    captured.select(backend)
    recorded = calls.select_tokens.call_args

    for lengths in (LENGTHS | {0: 500}, {3: 257, 1: 64}):
        step = traffic.step(mode, lengths, next_n, padded_requests=4 - len(lengths))
        replay(backend, step.batch)
        step.check(backend)
        # A real graph would read the lengths, the table and the schedule at the addresses that it recorded.
        replayed = calls.select_tokens.call_args
        assert [tensor.data_ptr() for tensor in replayed.args[3:5]] == [
            tensor.data_ptr() for tensor in recorded.args[3:5]
        ]
        assert replayed.kwargs["schedule"] is recorded.kwargs["schedule"]
        assert calls.paged_mqa_schedule.call_args.kwargs["out"] is recorded.kwargs["schedule"]
        assert calls.paged_mqa_schedule.call_args.args[0].data_ptr() == recorded.args[3].data_ptr()


def test_the_page_tables_slack_may_pass_the_kernels_limit(start, monkeypatch):
    for module in ("dsa_sglang.allow_list", "dsa_sglang.selector", "dsa_plugin.selection.op"):
        monkeypatch.setattr(f"{module}.MAX_CONTEXT", 384)
    rank = start(f"{FP8} --context-length 384")
    backend, step = rank.target_backend(), Traffic(rank).step(DECODE, LENGTHS | {0: 384})
    backend.init_cuda_graph_state(4, 4)
    capture(backend, step.batch)
    replay(backend, step.batch)
    assert backend.forward_metadata.real_page_table.shape[1] > 384 // 64
    step.check(backend)


@pytest.mark.parametrize("steps", [3, 5])
def test_every_draft_step_has_its_own_schedule(start, calls, steps):
    rank = start(f"{FP8} {mtp(steps)}")
    (draft, _), traffic = rank.draft_backends(), Traffic(rank)
    step = traffic.step(DECODE, LENGTHS)
    draft.init_cuda_graph_state(3, 3)
    capture(draft, step.batch)
    assert calls.paged_mqa_schedule.call_count == steps - 1

    draft.init_forward_metadata(step.batch)
    for backend in draft.attn_backends:
        step.check(backend)
    assert len({id(call.kwargs["schedule"]) for call in calls.select_tokens.call_args_list}) == steps - 1


def test_a_lower_native_limit_expands_the_draft_tokens(start, calls):
    rank = start(f"{FP8} {mtp(5)} --dsa-plugin-max-native-next-n 2")
    backend, step = rank.target_backend(), Traffic(rank).step(VERIFY, LENGTHS, 6)
    backend.init_forward_metadata(step.batch)
    step.check(backend)
    assert calls.select_tokens.call_args.kwargs["schedule"].layout.expansion == (3, 2)


@each_phase
def test_unfused_picks_are_positions(start, monkeypatch, mode, next_n):
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")
    rank = start(f"{FP8} {speculation(next_n)}")
    backend, step = backend_for(rank, mode), Traffic(rank).step(mode, LENGTHS, next_n)
    backend.init_forward_metadata(step.batch)
    picks, _ = step.check(backend)
    assert torch.equal(picks, step.expected_positions())


def test_ragged_picks_are_positions_plus_offsets(start):
    rank = start(FP8)
    backend, step = rank.target_backend(), Traffic(rank).step(DECODE, LENGTHS)
    backend.init_forward_metadata(step.batch)
    offsets = torch.tensor([0, 130, 452], dtype=torch.int32)
    metadata = dataclasses.replace(
        backend.get_indexer_metadata(0, step.batch),
        topk_transform_method=TopkTransformMethod.RAGGED,
        attn_metadata=dataclasses.replace(backend.forward_metadata, topk_indices_offset=offsets),
    )
    positions = step.expected_positions()
    assert torch.equal(step.select(backend, metadata), torch.where(positions < 0, -1, positions + offsets[:, None]))


@pytest.mark.parametrize("mode", [VERIFY, DRAFT_EXTEND], ids=lambda mode: mode.name)
@pytest.mark.parametrize("rows", [20, 24])
def test_queries_padded_for_data_parallel_attention(start, mode, rows):
    rank = start(f"{FP8} {mtp(5)}")
    backend, step = backend_for(rank, mode), Traffic(rank).step(mode, LENGTHS, 6, padded_rows=rows - 18)
    backend.init_forward_metadata(step.batch)
    picks, output = step.check(backend)
    assert picks.shape == (rows, TOP_K)
    assert picks[18:].eq(-1).all()
    assert output[18:].eq(0).all()


def test_a_padded_request_without_queries_gives_one_row_a_query(start, calls):
    rank = start(f"{FP8} {mtp(5)}")
    backend = backend_for(rank, DRAFT_EXTEND)
    step = Traffic(rank).step(DRAFT_EXTEND, LENGTHS, 6, padded_requests=1)
    step.batch.extend_seq_lens[-1] = step.batch.extend_seq_lens_cpu[-1] = 0
    backend.init_forward_metadata(step.batch)
    picks, _ = step.check(backend)
    assert calls.select_tokens.call_args.args[0].shape[:2] == (18, 1)
    assert picks[18:].eq(-1).all()


def test_an_idle_rank_without_metadata_picks_nothing(start, calls):
    rank = start(f"{FP8} {mtp(5)}")
    backend, step = rank.target_backend(), Traffic(rank).step(ForwardMode.IDLE, {}, padded_rows=6)
    backend.forward_metadata = None
    hidden = torch.empty(6, 16)
    with (
        mock.patch("sglang.srt.layers.attention.dsa.dsa_indexer._is_cuda", True),
        forward_context(ForwardContext(attn_backend=backend)),
    ):
        picks = rank.indexer.forward_cuda(hidden, hidden, None, step.batch, 0)
    assert torch.equal(picks, torch.full((6, TOP_K), -1, dtype=torch.int32))
    assert not calls.mock_calls


@pytest.mark.parametrize("flags", ["", mtp(5)], ids=["plain", "mtp"])
def test_an_idle_ranks_padding_stays_on_page_zero(start, flags):
    rank = start(f"{FP8} {flags}")
    backend, step = rank.target_backend(), Traffic(rank).step(ForwardMode.IDLE, {}, padded_requests=2, padded_rows=4)
    backend.init_forward_metadata(step.batch)
    expected = torch.full((6, TOP_K), -1, dtype=torch.int32)
    expected[:2, 0] = 0
    assert torch.equal(step.select(backend), expected)


@each_phase
def test_an_idle_rank_replays_a_graph_of_padding_alone(start, mode, next_n):
    rank = start(f"{FP8} {speculation(next_n)}")
    backend, traffic = backend_for(rank, mode), Traffic(rank)
    backend.init_cuda_graph_state(3, 3 * next_n)
    idle, busy = traffic.step(mode, {}, next_n, padded_requests=3), traffic.step(mode, LENGTHS, next_n)
    capture(backend, idle.batch)
    replay(backend, busy.batch)
    replay(backend, idle.batch)
    longest = 1 + next_n if mode == VERIFY else 1
    assert idle.select(backend).unique().tolist() == list(range(-1, longest))


def test_picks_survive_the_next_layer(start):
    """Layers that reuse a top-k read it after other layers have selected."""
    rank = start(model=GLM_5)
    backend, traffic = rank.target_backend(), Traffic(rank)
    first, second = traffic.step(DECODE, LENGTHS), traffic.step(DECODE, LENGTHS)
    backend.init_forward_metadata(first.batch)
    picks = first.select(backend)
    second.check(backend)
    torch.testing.assert_close(first.attend(backend, picks), first.expected_attention())


def test_the_index_cache_is_fetched_on_every_call(start):
    rank = start()
    backend, step = rank.target_backend(), Traffic(rank).step(DECODE, LENGTHS)
    backend.init_forward_metadata(step.batch)
    hicache = rank.token_to_kv_pool.layer_transfer_counter = mock.Mock()
    for call in (1, 2):
        step.select(backend)
        assert hicache.wait_until.call_count == call


def test_a_named_decode_kernel_gets_the_plugins_picks(start):
    rank = start("--dsa-decode-backend fa3")
    backend, step = rank.target_backend(), Traffic(rank).step(DECODE, LENGTHS)
    backend.init_forward_metadata(step.batch)
    with mock.patch.object(stock_class(backend), "_forward_fa3") as fa3:
        assert step.attend(backend, step.select(backend)) is fa3.return_value
    assert torch.equal(fa3.call_args.kwargs["page_table"], step.expected_slots())


def test_a_named_logits_kernel_selects_for_the_plugins_attention(start):
    rank = start("--dsa-paged-mqa-logits-backend deepgemm")
    backend, step = rank.target_backend(), Traffic(rank).step(DECODE, LENGTHS)
    backend.init_forward_metadata(step.batch)
    with mock.patch.object(stock_class(rank.indexer), "_get_topk_paged", return_value=step.expected_slots()) as stock:
        step.check(backend)
    stock.assert_called_once()


@pytest.mark.parametrize("refresh", ["_refresh_paged_mqa_schedule_metadata", "_refresh_topk_v2_plan"])
@pytest.mark.parametrize("flags", ["", "--dsa-paged-mqa-logits-backend deepgemm"], ids=["plugin", "stock"])
def test_stocks_plans_are_refreshed_exactly_when_stock_selects(start, flags, refresh):
    backend = start(flags).target_backend()
    with mock.patch.object(stock_class(backend), refresh) as stock_refresh:
        getattr(backend, refresh)(mock.sentinel.metadata)
    assert stock_refresh.called == bool(flags)
