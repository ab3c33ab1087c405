import json
import re
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

import dsa_plugin
from dsa_plugin.formats import split8
from tools import plot_formats
from tools.recall import sets
from tools.recall.__main__ import SETS, main
from tools.recall.measure import overlap, rotated, scores, select_by_format, top

TOKENS, QUERIES, K, PAGE = 4096, 8, 128, 64


@pytest.fixture(autouse=True)
def _short_rows_take_two_passes(monkeypatch):
    monkeypatch.setattr(split8, "ONE_PASS_LENGTH", TOKENS // 2)


def kept(inputs: sets.Inputs) -> dict[str, float]:
    unquantized = top(scores(inputs), K)
    return {label: overlap(one.picks, unquantized).mean().item() for label, one in select_by_format(inputs, K).items()}


def test_overlap_is_the_share_of_each_rows_wanted_picks():
    wanted = top(torch.tensor([[4.0, 3, 2, 1], [1, 2, 3, 4], [1, 2, 3, 4]]), 2)
    picks = top(torch.tensor([[3.0, 4, 1, 2], [4, 1, 2, 3], [4, 3, 2, 1]]), 2)
    assert overlap(picks, wanted).tolist() == [1, 0.5, 0]


def test_rotation_keeps_the_scores():
    inputs = sets.uneven(TOKENS, QUERIES)
    before, after = scores(inputs), scores(rotated(inputs))
    assert (after - before).norm() < 0.01 * before.norm()


@pytest.mark.parametrize(
    "label", ["fp8", "split8", "split8, one pass", "split8, e4m3 queries", "mxfp4", "mxfp4, MXFP4 queries"]
)
def test_the_measured_picks_are_the_librarys(monkeypatch, label):
    inputs = rotated(sets.uneven_norms(TOKENS, QUERIES))
    measured = select_by_format(inputs, K)
    assert not torch.equal(measured["split8"].picks, measured["split8, one pass"].picks)
    if label.endswith("one pass"):
        monkeypatch.setattr(split8, "ONE_PASS_LENGTH", TOKENS)
    index_format = label.partition(",")[0]
    cache = dsa_plugin.new_index_cache(TOKENS // PAGE, PAGE, index_format=index_format)
    dsa_plugin.write_index_keys(cache, torch.arange(TOKENS), inputs.keys, index_format=index_format)
    if label.endswith("MXFP4 queries"):
        q, weights = dsa_plugin.quantize_mxfp4_queries(inputs.q[:, None]), inputs.weights
    else:
        made_for = "fp8" if label.endswith("e4m3 queries") else index_format
        q, weights = dsa_plugin.quantize_index_queries(inputs.q[:, None], inputs.weights, index_format=made_for)
    lengths = torch.full((QUERIES,), TOKENS, dtype=torch.int32)
    table = torch.arange(TOKENS // PAGE, dtype=torch.int32).repeat(QUERIES, 1)
    selected = dsa_plugin.select_tokens(q, cache, weights, lengths, table, K, index_format=index_format)
    assert measured[label].picks.nonzero()[:, 1].view(QUERIES, K).tolist() == selected.tolist()


def test_fewer_bits_keep_fewer_picks():
    shares = kept(rotated(sets.gaussian(TOKENS, QUERIES)))
    assert 1 > shares["fp8"] > 0.94 > shares["mxfp4"] > shares["mxfp4, MXFP4 queries"] > 0.78


@pytest.mark.parametrize("hard", [sets.outliers, sets.near_duplicates])
def test_the_hard_sets_cost_mxfp4_picks(hard):
    easy = kept(rotated(sets.gaussian(TOKENS, QUERIES)))
    assert kept(rotated(hard(TOKENS, QUERIES)))["mxfp4"] < easy["mxfp4"] - 0.1


@pytest.mark.parametrize(
    "make", [sets.gaussian, sets.outliers, sets.near_duplicates, sets.uneven_norms, sets.alike_heads]
)
def test_split8_keeps_more_than_fp8(make):
    shares = kept(rotated(make(TOKENS, QUERIES)))
    assert shares["split8"] > shares["fp8"]


def test_a_fixed_count_fails_where_the_cutoff_is_crowded():
    shares = kept(rotated(sets.near_duplicates(TOKENS, QUERIES, originals=1)))
    assert shares["split8"] > shares["fp8"] > shares["split8, fixed count"]


def test_every_format_finds_the_needles():
    inputs = rotated(sets.needle(TOKENS, QUERIES))
    for picks, _ in select_by_format(inputs, K).values():
        assert picks[torch.arange(QUERIES), inputs.needles].all()


def test_the_command_repeats_for_a_seed(monkeypatch, capsys):
    monkeypatch.setitem(SETS, "needle", lambda queries: sets.needle(TOKENS, queries))

    def report(seed):
        main(["--sets", "needle", "--k", str(K), "--queries", "4", "--seed", str(seed)])
        return capsys.readouterr().out

    first = report(0)
    assert first.count("4 of 4 needles") == 7
    assert report(0) == first != report(1)


def bench_results(index_format, speedups):
    """The first two cases count: the others are not on eight ranks, have draft tokens, or are too small."""
    shapes = [("glm-tp8", 1, 16, 65536), ("v32-tp8", 1, 32, "mixed"), ("v32-dp", 1, 64, 131072)]
    shapes += [("v32-tp8", 4, 64, 131072), ("v32-tp8", 1, 4, 131072)]
    cases = [
        {"model": model, "index_heads": 64, "heads": 16, "next_n": next_n, "batch": batch, "context": context}
        | {"speedups": {"best_fp8": speedup}}
        for (model, next_n, batch, context), speedup in zip(shapes, [*speedups, 99, 99, 99], strict=True)
    ]
    return {"environment": {"gpu": "a GPU", "index_format": index_format}, "cases": cases}


@pytest.fixture
def plot_inputs(monkeypatch, tmp_path):
    monkeypatch.setitem(SETS, "gaussian", lambda queries: sets.gaussian(TOKENS, queries))
    main(["--sets", "gaussian", "--k", str(K), "--queries", "2", "--json", str(tmp_path / "recall.json")])
    for index_format, speedups in {"fp8": (1, 1), "split8": (1, 4), "mxfp4": (3, 3)}.items():
        (tmp_path / f"{index_format}.json").write_text(json.dumps(bench_results(index_format, speedups)))
    return [str(tmp_path / name) for name in ("recall.json", "plot.png", "fp8.json", "split8.json", "mxfp4.json")]


def test_the_plot_takes_the_long_decode_cases(plot_inputs, capsys):
    plot_formats.main(plot_inputs)
    share, _worst = json.loads(Path(plot_inputs[0]).read_text())["sets"]["gaussian"]["split8"]["kept"]
    assert 0.9 < share < 1
    assert f"split8: 2.00x (1.00 to 4.00) over 2 cases, keeps {share:.3f} " in capsys.readouterr().out
    assert imread(plot_inputs[1]).std() > 0


def test_the_plot_refuses_results_that_do_not_compare(plot_inputs):
    with pytest.raises(SystemExit, match="expected one file for each of fp8, mxfp4, split8"):
        plot_formats.main([*plot_inputs[:-1], plot_inputs[2]])
    fewer = bench_results("mxfp4", (3, 3))
    del fewer["cases"][0]
    Path(plot_inputs[-1]).write_text(json.dumps(fewer))
    with pytest.raises(SystemExit, match="differ in their GPU or their cases"):
        plot_formats.main(plot_inputs)


@pytest.mark.parametrize("option", ["--k", "--queries"])
def test_the_command_refuses_zero(option, capsys):
    with pytest.raises(SystemExit):
        main([option, "0"])
    assert f"{option}: 0 is not positive" in capsys.readouterr().err


def test_the_docs_have_a_row_for_each_set():
    page = (Path(__file__).parents[1] / "docs/index-formats.md").read_text()
    assert re.findall(r"^\| `([\w-]+)` \|.*\d\) \|$", page, re.MULTILINE) == list(SETS) * 2
