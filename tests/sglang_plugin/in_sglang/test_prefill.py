"""Prefill through SGLang's own metadata: who serves it, and what the picks mean on each route."""

from unittest import mock

import pytest
import torch
from rank import FP8, INDEX_FORMAT_FLAGS, PAGE, TOP_K, mtp, stock_class
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from traffic import Traffic

from e2e.stand_in import DEEPSEEK_V32, GLM_5

EXTEND = ForwardMode.EXTEND
# A whole prompt, a later chunk, and one token after a prefix hit or of a request that is decoding.
PROMPTS, NEW_TOKENS = {5: TOP_K + 12, 2: 322, 7: 4 * PAGE + 1}, [TOP_K + 12, 67, 1]


def prefill(rank, backend, mode=EXTEND, lengths=PROMPTS, new_tokens=NEW_TOKENS, **padding):
    step = Traffic(rank).step(mode, lengths, new_tokens, **padding)
    backend.init_forward_metadata(step.batch)
    return step


def prefill_of(line):
    return line.partition("prefill: ")[2]


@pytest.mark.parametrize("mode", [EXTEND, ForwardMode.MIXED], ids=lambda mode: mode.name)
@pytest.mark.parametrize(("model", "kv"), [(DEEPSEEK_V32, FP8), (GLM_5, "")], ids=["deepseek-fp8", "glm-bf16"])
def test_prompts_chunks_and_prefix_hits_with_padded_rows(start, calls, model, kv, mode):
    rank = start(kv, model)
    backend = rank.target_backend()
    picks, output = prefill(rank, backend, mode, padded_rows=3).check(backend)
    assert picks[-3:].eq(-1).all()
    assert output[-3:].eq(0).all()
    assert backend.forward_metadata.flashmla_metadata is None
    assert calls.select_tokens.call_args.args[4].shape == (len(PROMPTS), -(-322 // PAGE)), "as wide as the longest"


def test_whole_prompts_beside_a_padded_request(start):
    """Without a prefix, SGLang takes the rows' bounds from the lengths, where padding counts for one."""
    rank = start(FP8)
    backend = rank.target_backend()
    step = Traffic(rank).step(EXTEND, {1: TOP_K + 30, 4: 5}, [TOP_K + 30, 5, 0], padded_requests=1, padded_rows=2)
    step.batch.extend_prefix_lens_cpu = [0, 0, 0]
    backend.init_forward_metadata(step.batch)
    picks, _ = step.check(backend)
    assert picks[-2:].eq(-1).all()


def test_the_draft_models_prefill(start):
    rank = start(f"{FP8} {mtp(3)}", GLM_5)
    rank.is_draft_worker = True
    _, backend = rank.draft_backends()
    # As many rows as a draft extend of these requests would have.
    prefill(rank, backend, new_tokens=[9, 2, 1]).check(backend)


def test_picks_survive_the_next_layer(start):
    rank = start(model=GLM_5)
    backend, traffic = rank.target_backend(), Traffic(rank)
    first, second = (traffic.step(EXTEND, {2: 322}, [9]) for _ in range(2))
    backend.init_forward_metadata(first.batch)
    picks = first.select(backend)
    second.check(backend)
    torch.testing.assert_close(first.attend(backend, picks), first.expected_attention())


def test_a_prefill_graph_gets_its_picks_in_place(start):
    rank = start(FP8)
    backend, indexer = rank.target_backend(), rank.indexer
    step = prefill(rank, backend)
    indexer.use_dsa_indexer_fusion, indexer.prepare_index = True, None
    indexer._fused_q_prepare_and_store = lambda *_, **__: (step.index_q, step.weights)
    picks = step.select_in_graph(backend, *torch.empty(3, len(step.rows), 16))
    assert torch.equal(picks, step.expected_slots())


@pytest.mark.parametrize("keys", INDEX_FORMAT_FLAGS)
@pytest.mark.parametrize("meaning", ["slots", "positions", "positions in the gathered KV"])
def test_picks_mean_what_stocks_would(start, monkeypatch, keys, meaning):
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", str(int(meaning != "positions")))
    gathers = "gathered" in meaning
    rank = start(f"{keys} {FP8} {'--dsa-prefill-backend flashmla_sparse' if gathers else ''}")
    backend = rank.target_backend()
    step = prefill(rank, backend, padded_rows=2)
    expected = step.expected_slots() if meaning == "slots" else step.expected_positions()
    if gathers:
        expected = step.expected_gathered_positions()
    else:
        step.check(backend)
    assert torch.equal(step.select(backend), torch.nn.functional.pad(expected, (0, 0, 0, 2), value=-1))


@pytest.mark.parametrize("kernel", ["fa3", "flashmla_sparse"])
def test_a_named_prefill_kernel_gets_the_plugins_picks(start, start_up_lines, calls, kernel):
    rank = start(f"--dsa-prefill-backend {kernel}")
    backend = rank.target_backend()
    step = prefill(rank, backend)
    with mock.patch.object(stock_class(backend), f"_forward_{kernel}") as stock:
        assert step.attend(backend, step.select(backend)) is stock.return_value
    assert torch.equal(
        stock.call_args.kwargs["page_table" if kernel == "fa3" else "page_table_1"], step.expected_slots()
    )
    assert not calls.sparse_mla.called
    assert start_up_lines()[0].endswith(f"top-k=torch, attention=stock (the server names the prefill kernel {kernel})")


def test_short_prompts_keep_stocks_shortcuts(start, calls):
    rank = start(FP8)
    backend = rank.target_backend()
    step = prefill(rank, backend, lengths={0: TOP_K}, new_tokens=[TOP_K])
    assert rank.indexer._should_skip_logits_computation(step.batch)
    backend.use_mha = True  # As SGLang decides on a GPU.
    layer, tokens = mock.Mock(is_cross_attention=False, tp_k_head_num=2, tp_q_head_num=2), step.q_rope
    with mock.patch.object(stock_class(backend), "_forward_standard_mha") as dense:
        assert backend.forward_extend(tokens, tokens, tokens, layer, step.batch, False) is dense.return_value
    assert not calls.mock_calls


def assert_stock_selects(rank, backend):
    step = prefill(rank, backend)
    with mock.patch.object(stock_class(rank.indexer), "_get_topk_ragged", return_value=step.expected_slots()) as stock:
        step.check(backend)
    stock.assert_called_once()
    assert backend._plan.prefill_next_n is None
    prefill(rank, backend, ForwardMode.DECODE, new_tokens=1).check(backend)


def test_a_changed_seam_costs_only_prefills_selection(start, start_up_lines, monkeypatch):
    rank = start(FP8)
    monkeypatch.setattr(stock_class(rank.indexer), "_get_topk_ragged", lambda self, batch: None)
    assert_stock_selects(rank, rank.target_backend())
    assert prefill_of(start_up_lines()[0]).startswith("logits=stock (this SGLang has changed _get_topk_ragged)")


def test_an_adapter_serves_only_decode(start, start_up_lines, decide_for_gpu, monkeypatch):
    monkeypatch.setattr("dsa_plugin.logits.deep_gemm.refusal", lambda _problem: None)
    decide_for_gpu(start(f"{FP8} --no-use-cute-dsl-indexer-logits"))
    stock = "stock (the deep_gemm adapter is for decode)"
    assert prefill_of(start_up_lines()[0]) == f"logits={stock}, top-k={stock}, attention=cute_dsl"
