import re
from pathlib import Path

import pytest
import torch

import dsa_plugin
from tools.recall import sets
from tools.recall.__main__ import SETS, main
from tools.recall.measure import overlap, picks_by_format, rotated, scores, top

TOKENS, QUERIES, K, PAGE = 4096, 8, 128, 64


def kept(inputs: sets.Inputs) -> dict[str, float]:
    unquantized = top(scores(inputs), K)
    return {label: overlap(picks, unquantized).mean().item() for label, picks in picks_by_format(inputs, K).items()}


def test_overlap_is_the_share_of_each_rows_wanted_picks():
    wanted = top(torch.tensor([[4.0, 3, 2, 1], [1, 2, 3, 4], [1, 2, 3, 4]]), 2)
    picks = top(torch.tensor([[3.0, 4, 1, 2], [4, 1, 2, 3], [4, 3, 2, 1]]), 2)
    assert overlap(picks, wanted).tolist() == [1, 0.5, 0]


def test_rotation_keeps_the_scores():
    inputs = sets.uneven(TOKENS, QUERIES)
    before, after = scores(inputs), scores(rotated(inputs))
    assert (after - before).norm() < 0.01 * before.norm()


@pytest.mark.parametrize("label", ["fp8", "mxfp4", "mxfp4, MXFP4 queries"])
def test_the_measured_picks_are_the_librarys(label):
    inputs = rotated(sets.gaussian(TOKENS, QUERIES))
    index_format = label.partition(",")[0]
    cache = dsa_plugin.new_index_cache(TOKENS // PAGE, PAGE, index_format=index_format)
    dsa_plugin.write_index_keys(cache, torch.arange(TOKENS), inputs.keys, index_format=index_format)
    if label == index_format:
        q, weights = dsa_plugin.quantize_index_queries(inputs.q[:, None], inputs.weights)
    else:
        q, weights = dsa_plugin.quantize_mxfp4_queries(inputs.q[:, None]), inputs.weights
    lengths = torch.full((QUERIES,), TOKENS, dtype=torch.int32)
    table = torch.arange(TOKENS // PAGE, dtype=torch.int32).repeat(QUERIES, 1)
    selected = dsa_plugin.select_tokens(q, cache, weights, lengths, table, K, index_format=index_format)
    assert picks_by_format(inputs, K)[label].nonzero()[:, 1].view(QUERIES, K).tolist() == selected.tolist()


def test_fewer_bits_keep_fewer_picks():
    shares = kept(rotated(sets.gaussian(TOKENS, QUERIES)))
    assert 1 > shares["fp8"] > 0.94 > shares["mxfp4"] > shares["mxfp4, MXFP4 queries"] > 0.78


@pytest.mark.parametrize("hard", [sets.outliers, sets.near_duplicates])
def test_the_hard_sets_cost_mxfp4_picks(hard):
    easy = kept(rotated(sets.gaussian(TOKENS, QUERIES)))
    assert kept(rotated(hard(TOKENS, QUERIES)))["mxfp4"] < easy["mxfp4"] - 0.1


def test_every_format_finds_the_needles():
    inputs = rotated(sets.needle(TOKENS, QUERIES))
    for picks in picks_by_format(inputs, K).values():
        assert picks[torch.arange(QUERIES), inputs.needles].all()


def test_the_command_repeats_for_a_seed(monkeypatch, capsys):
    monkeypatch.setitem(SETS, "needle", lambda queries: sets.needle(TOKENS, queries))

    def report(seed):
        main(["--sets", "needle", "--k", str(K), "--queries", "4", "--seed", str(seed)])
        return capsys.readouterr().out

    first = report(0)
    assert first.count("4 of 4 needles") == 3
    assert report(0) == first != report(1)


@pytest.mark.parametrize("option", ["--k", "--queries"])
def test_the_command_refuses_zero(option, capsys):
    with pytest.raises(SystemExit):
        main([option, "0"])
    assert f"{option}: 0 is not positive" in capsys.readouterr().err


def test_the_docs_have_a_row_for_each_set():
    page = (Path(__file__).parents[1] / "docs/index-formats.md").read_text()
    assert re.findall(r"^\| `([\w-]+)` \|.*\d\) \|$", page, re.MULTILINE) == list(SETS)
