"""`python -m e2e.soak`, against a mock server; on a GPU, against real ones."""

import importlib.util
import itertools
import re
import signal
import threading

import pytest
from mock_sglang import assert_stopped, has_logged, launch, mock_sglang, narrow_stand_in, wait_until
from sglang_versions import VERSIONS, import_path
from typer.testing import CliRunner

from dsa_plugin.prologue.kernels import dsa_store_fp8_kv
from e2e.soak import command, probe
from e2e.soak.client import Event
from e2e.soak.resources import GPU, Reading, compile_faults, growth_faults
from e2e.soak.traffic import LONGEST, Traffic
from e2e.stand_in import END_OF_SEQUENCE, continuation


def soak(folder, *arguments):
    return CliRunner().invoke(command.app, ["--out", str(folder), *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def mock_soak(tmp_path, monkeypatch):
    """Without random arrivals, unless the options ask for them. Both servers must have stopped at the end."""
    mock_sglang(monkeypatch)
    monkeypatch.syspath_prepend(import_path(VERSIONS[0])[1])  # For psutil.
    narrow_stand_in(monkeypatch, "deepseek")
    monkeypatch.setattr(command, "_WARM_UP_ARRIVALS", 0)
    yield lambda fault, *options: soak(tmp_path, "--seconds", 0, *options, "--", "--fault", fault)
    for server in ("plugin", "stock"):
        assert_stopped(tmp_path / f"{server}.log")


def test_a_healthy_server_passes(mock_soak, tmp_path):
    result = mock_soak("none", "--seconds", 0.5, "--fp8-weights")
    assert result.exit_code == 0, result.output
    report = (tmp_path / "report.txt").read_text()
    assert result.stdout == f"{report}The soak passed.\n"
    assert int(re.search(r"(\d+) completed", report)[1]) > 8  # The drill's alone.
    for event in (Event.RETRACTED, Event.PREFIX_HIT, Event.LOADED_BACK, Event.AT_LIMIT):
        assert re.search(rf"[1-9]\d* {event}; [1-4] sampled, within 0.010 of stock", report)
    assert "1 CuTe and 1 Triton at start, 0 later" in report
    assert len(re.findall(r"(?: +\d+){6}  (?:GPU tensors|host memory of)", report)) == 3
    for server, flag in (("plugin", "--enable-hierarchical-cache"), ("stock", "--no-dsa-plugin")):
        arguments = launch(tmp_path / f"{server}.log")["arguments"]
        assert flag in arguments
        assert arguments[arguments.index("--host") + 1] == "127.0.0.1"


def test_every_fault_of_a_finished_soak_is_named(mock_soak):
    result = mock_soak("no-host,retraction,compile,gpu-leak,host-leak")
    assert result.exit_code == 1
    for fault in (
        "no request was loaded back from the host",
        "disagreement with stock: 0.500 for a request that was retracted",
        "compile while serving: Triton late",
        "memory growth: GPU tensors grew by 10 MiB",
        r"memory growth: host memory of python\S* \(\d+\) grew by 1\d\d MiB",
    ):
        assert re.search(fault, result.output), result.output
    assert "passed" not in result.output


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("die", "crash: the server exited with status 4: torch.AcceleratorError: an illegal memory access"),
        ("stall", "hang: .*timed out"),
        ("tokens", "wrong reply to a prompt of 3100 tokens"),
    ],
)
def test_a_fault_that_ends_the_soak_is_named(mock_soak, fault, message):
    result = mock_soak(fault, "--hang-seconds", 2)
    assert result.exit_code == 1
    assert re.search(f"soak: {message}.*plugin.log", result.output), result.output


@pytest.mark.timeout(30)
def test_an_interrupt_does_not_wait_for_replies(mock_soak, tmp_path):
    def interrupt():
        wait_until(lambda: has_logged(tmp_path / "plugin.log", "hanging"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        assert mock_soak("stall").exit_code == 130
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_arrivals_are_seeded_and_fit_the_context():
    first, again, other = (list(itertools.islice(Traffic(seed).arrivals(), 100)) for seed in (0, 0, 1))
    assert first == again != other
    assert max(len(request.prompt) + request.new_tokens for request in first) == LONGEST
    assert not any(END_OF_SEQUENCE in continuation(request.prompt, request.new_tokens) for request in first)
    assert {request.disconnects for request in first if request.abort_after is not None} == {False, True}


@pytest.mark.parametrize(
    ("sizes", "grows"), [([0, 0, 90, 90], False), ([0, 9, 0, 9], False), ([0, 2, 4, 6], True), ([0, 0, 200, 200], True)]
)
def test_steady_or_large_growth_is_a_fault(sizes, grows):
    assert bool(growth_faults({GPU: sizes})) == grows


def test_a_probe_that_sees_no_kernel_is_a_fault():
    assert "could not see a compile" in compile_faults(Reading({}, set()), Reading({}, set()))[0]


def test_the_probe_finds_a_new_triton_variant(monkeypatch):
    before = probe.triton_kernels()
    monkeypatch.setitem(dsa_store_fp8_kv.device_caches, -1, ({"variant": None}, {}))
    assert probe.triton_kernels() - before == {"Triton dsa_store_fp8_kv variant"}


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs SGLang")
def test_a_soak_on_real_servers(tmp_path):
    result = soak(tmp_path, "--seconds", 20)
    print(result.output)
    assert result.exit_code == 0
    assert re.search(r"[1-9]\d* CuTe and [1-9]\d* Triton at start, 0 later", result.stdout)
