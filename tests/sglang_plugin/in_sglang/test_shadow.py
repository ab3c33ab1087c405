"""Shadow mode on SGLang's own routes. Stock's kernels need a GPU, so results with known faults stand in for them."""

import logging
from unittest import mock

import pytest
import torch
from rank import FP8, INDEX_FORMAT_FLAGS, TOP_K, mtp, stock_class
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from traffic import Traffic

from dsa_sglang import shadow

SHADOW = "--dsa-plugin-shadow --disable-decode-cuda-graph --disable-prefill-cuda-graph"
# Two requests have more tokens than top-k.
LENGTHS = {5: TOP_K + 9, 2: 322, 7: 9}


@pytest.fixture(autouse=True)
def _fresh_report():
    shadow.report.cache_clear()


def table_rows():
    return [line.split() for line in shadow.report().table().splitlines()[1:]]


@pytest.mark.parametrize(
    ("kv", "mode", "next_n", "kernel", "place"),
    [
        (FP8, "DECODE", 1, "flashmla_kv", "target decode"),
        ("", "DECODE", 1, "fa3", "target decode"),
        (FP8, "DRAFT_EXTEND_V2", 4, "flashmla_kv", "draft decode"),
        (FP8, "EXTEND", 4, "flashmla_kv", "target prefill"),
        ("", "EXTEND", 4, "flashmla_sparse", "target prefill"),
    ],
)
def test_known_differences_are_reported_and_ours_are_served(start, start_up_lines, kv, mode, next_n, kernel, place):
    mode = ForwardMode[mode]
    rank = start(f"{SHADOW} {kv} {mtp(3) if mode.is_draft_extend_v2() else ''}")
    rank.is_draft_worker = mode.is_draft_extend_v2()
    backend = rank.draft_backends()[1] if rank.is_draft_worker else rank.target_backend()
    assert start_up_lines()[0].endswith("; shadow: stock runs beside the plugin")
    step = Traffic(rank).step(mode, LENGTHS, next_n, padded_rows=2)

    # Stock's picks come in another order. In the first row, a quarter of them differ, and the output is twice ours.
    picks = torch.nn.functional.pad(step.expected_slots(), (0, 0, 0, 2), value=-1)
    picks[: 2 * next_n] = picks[: 2 * next_n].flip(1)
    picks[0, : TOP_K // 4] += 1 << 20
    output = torch.nn.functional.pad(step.expected_attention(), (0, 0, 0, 0, 0, 2), value=torch.nan)
    output[0] *= 2
    selection = "_get_topk_ragged" if mode == ForwardMode.EXTEND else "_get_topk_paged"
    with (
        mock.patch.object(stock_class(backend), "_compute_flashmla_metadata"),
        mock.patch.object(stock_class(rank.indexer), selection, return_value=picks),
        mock.patch.object(stock_class(backend), f"_forward_{kernel}", return_value=output) as stock_attention,
    ):
        for _ in range(2):
            backend.init_forward_metadata(step.batch)
            ours, _ = step.check(backend)
    assert (backend.forward_metadata.flashmla_metadata is not None) == (kernel == "flashmla_kv")
    assert torch.equal(stock_attention.call_args.kwargs["page_table" if kernel == "fa3" else "page_table_1"], ours)

    ((*where, selected, overlap, lowest, attended, error, highest),) = table_rows()
    assert (where, int(selected), int(attended)) == ([*place.split(), "0"], 4 * next_n, 6 * next_n)
    expected = [1 - 0.25 / (2 * next_n), 0.75, 0.5 / (3 * next_n), 0.5]
    assert [*map(float, (overlap, lowest, error, highest))] == pytest.approx(expected, abs=1e-3)


def test_a_layer_that_only_attends_has_no_overlap_and_a_nan_stays():
    picks, output = torch.zeros(2, 4), torch.ones(2, 8, 512)
    for ours in (output * torch.nan, output):
        shadow.report().compare_attention(shadow.Place("target", "decode", 1), picks, ours, output)
    assert table_rows() == [["target", "decode", "1", "0", "-", "-", "4", "nan", "nan"]]


def test_tables_come_early_and_then_periodically(start, caplog):
    caplog.set_level(logging.INFO, logger=shadow.logger.name)
    rank = start(SHADOW)
    rank.target_backend().init_forward_metadata(Traffic(rank).step(ForwardMode.DECODE, LENGTHS).batch)
    for _ in range(3072):
        shadow.report().begin_pass()
    passes = [record.args[0] for record in caplog.records if record.name == shadow.logger.name]
    assert passes == [16, 32, 64, 128, 256, 512, 1024, 2048, 3072]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--dsa-plugin-shadow", "needs --disable-decode-cuda-graph and --disable-prefill-cuda-graph"),
        (f"{SHADOW} --dtype float16", "the activations are torch.float16"),
        (f"{SHADOW} --attention-backend triton", "the attention backend is not dsa"),
        *((f"{SHADOW} {keys}", "needs stock to read the index keys") for keys in INDEX_FORMAT_FLAGS if keys),
    ],
)
def test_refusals_come_before_the_model(start, flags, reason):
    with pytest.raises(SystemExit, match=f"cannot serve .*{reason}"), mock.patch("rank.ModelConfig") as later:
        start(flags)
    assert not later.mock_calls


def test_a_gpu_without_stocks_kernels_is_refused(start, pose_as):
    pose_as((8, 9))
    with pytest.raises(SystemExit, match="shadow mode needs stock's kernels"):
        start(f"{SHADOW} --dsa-plugin-attention-backend triton")
