"""`python -m e2e.replay`, with SGLang's real client and a mock server; on a GPU, with real servers."""

import gzip
import importlib.util
import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from matplotlib.image import imread
from mock_sglang import (
    HELPERS,
    TESTS,
    assert_stopped,
    extend_path,
    has_logged,
    launch,
    mock_sglang,
    narrow_stand_in,
    status_after_signal,
    wait_until,
)
from sglang_versions import VERSIONS
from tokenizers import Tokenizer
from typer.testing import CliRunner

from e2e.replay import ReplayError, memory
from e2e.replay.client import require_replies
from e2e.replay.command import app
from e2e.replay.fit import needed_bytes, require_fit
from e2e.replay.measure import median_step_ms
from e2e.replay.trace import generate_trace, read_trace
from e2e.stand_in import DEEPSEEK_V32, STAND_INS
from e2e.tokenizer import write_tokenizer

HELLO = {"role": "user", "content": "hello"}


def trace_text(*conversations):
    return json.dumps({"conversations": [[{"messages": turn} for turn in turns] for turns in conversations]})


def user_turns(*texts):
    return [[HELLO | {"content": text}] for text in texts]


def replay(folder, *arguments):
    return CliRunner().invoke(app, ["--out", str(folder / "out"), *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(("version", "stand_in", "steps"), [(VERSIONS[0], "deepseek", 3), (VERSIONS[1], "glm", 0)])
def test_a_whole_replay(tmp_path, monkeypatch, version, stand_in, steps):
    mock_sglang(monkeypatch, version)
    full = narrow_stand_in(monkeypatch, stand_in)
    monkeypatch.setattr("e2e.replay.memory.used_gib", iter([60.5, 61.0]).__next__)
    peaks = iter([70.5, 72.0])
    monkeypatch.setattr("e2e.replay.memory.with_peak_gib", lambda work: (work(), next(peaks)))
    trace = tmp_path / "[bold]$_$ :smile:.json"
    trace.write_text(trace_text(user_turns("a" * 96, "bbbb"), [[], *user_turns("c" * 94, "differ", "dddddd")]))
    options = "--stand-in", stand_in, "--trace", trace, "--mtp-steps", steps, "--concurrency", 2, "--output-tokens", 4
    options += ("--fp8-weights",) * (stand_in == "glm")
    logs = [tmp_path / f"out/{server}-mtp{steps}.log" for server in ("stock", "plugin")]
    write_tokenizer(model := full.at_real_depth().write_config(tmp_path / "model"))
    extend_path(monkeypatch, TESTS / "sglang_plugin/in_sglang")
    with ThreadPoolExecutor() as pool:  # Each import of SGLang takes seconds.
        as_read = pool.submit(read_as_sglang, model, logs)
        result = replay(tmp_path, *options, "--", "--context-length", 8192, "--dsa-plugin-topk-backend", "triton")

    assert result.exit_code == 0, result.output
    assert f"stock, {steps} MTP steps: replaying at concurrency 2" in result.stderr
    document = json.loads((tmp_path / "out/results.json").read_text())
    (case,) = document["cases"]
    assert (case["mtp_steps"], case["concurrency"], case["kernels"]) == (steps, 2, "logits=mock, attention=mock")
    assert case["replies"] == {"identical": 3, "comparable": 4, "turns": 5}
    step_ms = 5 if steps else 4
    assert (case["stock"]["gpu_step_ms"], case["plugin"]["gpu_step_ms"]) == (step_ms, step_ms / 2)
    for figures in (case["stock"], case["plugin"]):
        assert figures["cache_hit_rate_pct"] == round(100 * (100 + 98 + 108) / (96 + 104 + 94 + 104 + 114), 2)
        assert 0 < figures["median_tpot_ms"] <= figures["p99_tpot_ms"]
        assert 5 < figures["median_ttft_ms"] <= figures["p99_ttft_ms"]
        assert 0 < figures["output_throughput"] < 400
        assert figures["start_up_s"] > 0
        assert figures["cache_ktokens"] == 64

    table = (tmp_path / "out/results.txt").read_text()
    assert table in result.stdout
    assert re.search(rf"{steps} +2 +GPU time a step, ms +{step_ms}.00 +{step_ms / 2:.2f} +2.00x", table)
    assert re.search("identical replies +3 of 4", table)
    assert re.search("GPU memory after start-up, GiB +61.00 +60.50 ", table)
    assert re.search("GPU memory at its peak, GiB +72.00 +70.50 ", table)
    assert str(trace) in table
    assert ("block-FP8 weights" in table) == (stand_in == "glm")
    assert all("no experts and random weights" in text for text in (table, document["notes"][-1]))
    assert imread(tmp_path / "out/results.png").std() > 0

    for log in logs:
        assert_stopped(log)
        for phase in ("decode2", "prefill"):
            assert b"traceEvents" in gzip.decompress(log.with_name(f"{log.stem}-{phase}.trace.json.gz").read_bytes())
        assert not Path(launch(log)["arguments"][1]).exists()
    expected = {
        "host": "127.0.0.1",
        "skip_tokenizer_init": False,
        "speculative_num_steps": steps or None,
        "kv_cache_dtype": "fp8_e4m3",
        "context_length": 8192,
        "layers": {"deepseek": 61, "glm": 78}[stand_in],
        "own chat encoding": None,
        "tokens": [4096, 4096],
        "prompt tokens": 1 + 4 + 1 + 6 + 1,
        "history keeps its ids": True,
    }
    assert as_read.result() == [expected | {"plugin": on} for on in (False, True)]


def test_the_peak_is_one_that_passes_during_the_work(monkeypatch):
    readings = [3.0, 9.0, 4.0]
    monkeypatch.setattr(memory, "used_gib", lambda: readings.pop(0) if readings else 2.0)
    assert memory.with_peak_gib(lambda: wait_until(lambda: not readings) or "done") == ("done", 9.0)
    monkeypatch.setattr(memory, "used_gib", lambda: None)
    assert memory.with_peak_gib(list) == ([], None)


def read_as_sglang(model, logs):
    """The arguments of the servers that write `logs`, with `model` for their narrow and short-lived one."""
    wait_until(lambda: all(has_logged(log, "ready to roll") for log in logs))
    lists = [json.dumps([*launch(log)["arguments"], "--model-path", str(model)]) for log in logs]
    result = subprocess.run([sys.executable, HELPERS / "read_as_sglang.py", *lists], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()[-len(logs) :]]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "the server exited with status 3: see .*plugin-mtp0.log"),
        ("idle", r"the plugin runs no stage: every stage is stock \(no reason\)"),
        ("refuse", "400 .*/generate: the input is too long"),
        ("client", "benchmark client failed: see .*plugin-mtp0-client1.log"),
    ],
)
def test_a_failure_is_explained_and_stops_the_server(tmp_path, monkeypatch, fault, message):
    mock_sglang(monkeypatch)
    (tmp_path / "sglang.py").write_text("raise ImportError")
    extend_path(monkeypatch, tmp_path)
    result = replay(tmp_path, "--model", "some/model", "--concurrency", 1, "--", "--fault", fault)
    assert result.exit_code == 1
    assert re.search(message, result.output)
    log = tmp_path / "out/plugin-mtp0.log"
    assert launch(log)["arguments"][:2] == ["--model-path", "some/model"]
    assert_stopped(log)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_stops_the_server(tmp_path, monkeypatch, number, status):
    mock_sglang(monkeypatch)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    log = tmp_path / "out/plugin-mtp0.log"
    arguments = "--model", "some/model", "--concurrency", "1", "--out", log.parent, "--", "--fault", "hang"
    assert status_after_signal(number, log, "e2e.replay", *arguments) == status
    assert_stopped(log)
    assert number == signal.SIGKILL or not list(tmp_path.glob("tmp*"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a JSON document: Expecting value: line 1 column 1"),
        ('{"conversations": [\n[}', "not a JSON document: Expecting value: line 2 column 2"),
        (f"{trace_text([[HELLO]])}\n{trace_text([[HELLO]])}", "not a JSON document: Extra data: line 2"),
        ("[]", "top level: Input should be a valid dictionary"),
        ("{}", "conversations: Field required"),
        (trace_text(), "conversations: List should have at least 1 item"),
        (trace_text([[HELLO]], [[]]), "conversations[1]: Value error, the conversation has no messages"),
        (json.dumps({"conversations": [[HELLO]]}), "conversations[0][0].messages: Field required"),
        (trace_text(user_turns("fine", None)), "conversations[0][1].messages[0].content: Input should be a valid str"),
        (trace_text([[HELLO, HELLO | {"role": "assistant"}]]), "conversations[0][0].messages[1].role: Input should be"),
        (trace_text([[HELLO]]), "16 conversations are needed, and it has 1: lower --concurrency"),
    ],
)
def test_a_bad_trace_is_refused_before_anything_starts(tmp_path, text, message):
    (trace := tmp_path / "trace.json").write_text(text)
    result = replay(tmp_path, "--trace", trace)
    assert result.exit_code == 1
    assert f"{trace}: {message}" in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-- --host=localhost", "--host cannot be passed on"),
        ("-- --por 1", "--por cannot be passed on"),
        ("--model m --stand-in glm", "not both"),
        ("--model m --fp8-weights", "--fp8-weights is for a stand-in"),
        ("--concurrency 2 --conversations 1", "cannot fill a concurrency of 2"),
        ("", "is not empty"),
    ],
)
def test_bad_options_are_refused(tmp_path, monkeypatch, arguments, message):
    mock_sglang(monkeypatch)
    (tmp_path / "out/earlier").mkdir(parents=True)
    result = replay(tmp_path, "--concurrency", 1, *arguments.split())
    assert result.exit_code == 1
    assert message in result.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_documented_trace_is_read(tmp_path, encoding):
    example = re.search(r"```json\n(.*?)```", (TESTS.parent / "docs/replay.md").read_text(), re.DOTALL)[1]
    (tmp_path / "trace.json").write_text(example, encoding=encoding, newline="\r\n")
    assert read_trace(tmp_path / "trace.json").model_dump() == json.loads(example)


@pytest.mark.parametrize(
    ("error", "cause"), [("Traceback\nDisconnected\n", "Disconnected"), ("", "the reply is empty")]
)
def test_a_failed_turn_is_not_averaged_away(error, cause):
    result = {"errors": ["", "", error, ""], "generated_texts": ["a", "b", "", "d"]}
    with pytest.raises(ReplayError, match=rf"conversations\[1\]\[0\] failed: {cause}"):
        require_replies(generate_trace(2, 10, 2), result, Path("log"))


def test_a_server_without_graphs_has_no_step_time():
    assert median_step_ms([]) is None


def test_the_generated_trace_has_an_agents_lengths(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer, trace = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), generate_trace(2)
    assert trace == generate_trace(2)
    assert trace.conversations[0][0] != trace.conversations[1][0]
    first, *later = (len(tokenizer.encode(turn.messages[0].content)) for turn in trace.conversations[0])
    assert (first, len(later)) == (50_000, 9)
    assert all(800 <= length <= 2000 for length in later)


def test_the_default_workload_fits_an_h100():
    trace, h100_bytes = generate_trace(16), 81_090 * 2**20
    needed = [needed_bytes(model.at_real_depth(), trace, 16, 220) for model in STAND_INS.values()]
    assert [round(size / 2**30) for size in needed] == [60, 69]
    require_fit(max(needed), h100_bytes)


def test_a_workload_too_large_for_the_gpu_is_refused_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=10 * 2**30))
    result = replay(tmp_path, "--concurrency", 1)
    assert result.exit_code == 1
    assert "need 16 GiB, and the servers get 9 GiB of this GPU: lower --concurrency" in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs SGLang")
def test_a_replay_on_real_servers(tmp_path, monkeypatch):
    extend_path(monkeypatch, HELPERS / "placeholder")
    monkeypatch.setitem(STAND_INS, "deepseek", replace(DEEPSEEK_V32, real_layers=8))
    (trace := tmp_path / "trace.json").write_text(generate_trace(2, 6000, 3).model_dump_json())
    flags = ["--max-total-tokens", "65536", "--disable-prefill-cuda-graph"]
    result = replay(tmp_path, "--trace", trace, "--concurrency", 2, "--mtp-steps", 3, "--", *flags)
    assert result.exit_code == 0, result.output
    (case,) = json.loads((tmp_path / "out/results.json").read_text())["cases"]
    assert case["replies"] == {"identical": 6, "comparable": 6, "turns": 6}
    for figures in (case["stock"], case["plugin"]):
        assert figures["cache_hit_rate_pct"] > 50
        assert figures["gpu_step_ms"] > 0
        assert min(figures["idle_memory_gib"], figures["gpu_memory_gib"]) > 2
