import importlib.util
import itertools
import json

import pytest
import torch
from typer.testing import CliRunner

import dsa_plugin
from dsa_plugin.bench.cases import MAX_TOKENS, SCOREBOARD, Case, random_cases
from dsa_plugin.bench.contest import Contest
from dsa_plugin.bench.measure import Result
from dsa_plugin.cli import app
from dsa_plugin.cli.bench import report, report_contests
from dsa_plugin.cute.cache import Kernel
from dsa_plugin.dense import cute_dsl as dense
from dsa_plugin.formats.kv_cache import DTYPES


def run(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})


def test_demo(target, monkeypatch):
    if target.backend == "triton":
        pytest.skip("the demo runs what auto chooses")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: target.device == "cuda")
    result = run("demo")
    assert result.exit_code == 0
    assert f"attention={target.backend}" in result.output
    assert "8400, 7200" in result.output


def test_demo_fails_on_a_wrong_stage(monkeypatch):
    topk = dsa_plugin.topk
    monkeypatch.setattr(dsa_plugin, "topk", lambda *a, **k: topk(*a, **k) - int(k["backend"] == "auto"))
    result = run("demo")
    assert result.exit_code == 1
    assert "differ from the reference: top-k in turn 1" in result.output


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs the CuTe DSL compiler")
def test_compile_fills_the_cache_once(tmp_path, monkeypatch):
    monkeypatch.setenv("DSA_PLUGIN_CACHE_DIR", str(tmp_path))
    first, second = (run("compile", "--index-heads", "32", "--next-n", "4", "--heads", "8") for _ in range(2))
    assert first.output.count("compiled ") == second.output.count("cached ") == len(list(tmp_path.glob("*.so"))) > 0
    assert "compiled " not in second.output


def test_compile_for_the_library_covers_dense_attention(monkeypatch):
    monkeypatch.setattr(Kernel, "ensure", lambda kernel: False)
    listed = set(run("compile", "--library").output.split())
    for shape in itertools.product(DTYPES, range(1, 300), (1, 48, 64, 256)):
        assert {kernel.name for kernel in dense.kernels(*shape)} <= listed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "--index-heads", "24"], "takes heads 16, 32, 64, not 24"),
        (["bench", "--match", "llama"], "no case's name contains 'llama'"),
        (["bench", "dense", "--match", "tp8"], "they look like bf16/n1/1x80000"),
        (["bench", "prefill", "--random", "3"], "prefill has no random shapes"),
        (["bench", "--json", "no/such/folder.json"], "is not a folder"),
    ],
)
def test_bad_options(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_floors():
    floors = {case.name: case.floor_us("fp8") for case in SCOREBOARD}
    assert len(floors) == 48
    assert floors["glm-tp8/n1/64x131072"] == pytest.approx(375.8, rel=1e-3)  # bound by memory
    assert floors["v32-dp/n4/64x131072"] == pytest.approx(558.2, rel=1e-3)  # bound by the tensor cores


def test_prefill_and_dense_floors():
    turn, dense = Case("", 32, 16, 4096, 1, 32768), Case("", 1, 16, 4, 4, 80_000)
    assert turn.logits_floor_us("fp8") == pytest.approx(695, rel=1e-3)  # a row scores only the keys before it
    assert turn.attention_floor_us("bf16") == pytest.approx(375, rel=1e-3)
    assert dense.attention_floor_us("bf16", k=80_000) == pytest.approx(116.1, rel=1e-3)


def test_the_floor_reads_a_short_context_once_for_all_draft_tokens():
    short = SCOREBOARD[0]._replace(batch=64, context=2048)
    assert short._replace(next_n=4).floor_us("fp8") < 1.1 * short.floor_us("fp8")


def test_random_cases_are_repeatable_and_fit_the_pools():
    cases = random_cases(200, seed=1)
    assert cases == random_cases(200, seed=1) != random_cases(200, seed=2)
    assert all(sum(length + -length % 64 for length in case.lengths) <= MAX_TOKENS for case in cases)
    assert max(case.context for case in cases) > 500_000


def test_report_averages_only_peers_that_ran(tmp_path, capsys):
    times = [{"ours_fp8": 10, "ours_bf16": 10, "stock_fp8": stock} for stock in (20, 80)]
    results = [Result(SCOREBOARD[0], chains, missing_peers={"flash_attention_3": "absent"}) for chains in times]
    report(results, {"gpu": "none"}, tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["mean_speedups"]["all"] == {"stock_fp8": pytest.approx(4)}
    assert "flash_attention_3 was not run: absent" in capsys.readouterr().out


def test_a_contest_reports_ratios_and_missing_peers(tmp_path, capsys):
    contest = Contest("turn", 5, {"ours": 10, "rival": 25})
    with contest.peer("other"):
        importlib.import_module("not_installed")
    report_contests([contest], {"gpu": "none"}, tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["cases"][0]["times_us"] == contest.times_us
    output = capsys.readouterr().out
    assert "rival 25.0 2.50x" in output
    assert "other was not run: No module named 'not_installed'" in output
