"""Starts `replay_helpers/mock` in place of SGLang's server, and watches its log and processes."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from sglang_versions import VERSIONS, import_path

from e2e.stand_in import STAND_INS

TESTS = Path(__file__).parent
HELPERS = TESTS / "replay_helpers"


def extend_path(monkeypatch, *folders):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)), prepend=os.pathsep)


def mock_sglang(monkeypatch, version=VERSIONS[0]):
    extend_path(monkeypatch, HELPERS / "mock", HELPERS / "placeholder", *import_path(version))
    monkeypatch.syspath_prepend(import_path(version)[0])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def launch(log):
    return json.loads(log.read_text().splitlines()[0])


def has_logged(log, text):
    return log.exists() and text in log.read_text()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return Path(f"/proc/{process}/cmdline").read_bytes() == b""  # Ended, but not yet reaped.
    except (FileNotFoundError, ProcessLookupError):
        return True


def assert_stopped(log):
    wait_until(lambda: all(map(has_ended, launch(log)["processes"])))


def narrow_stand_in(monkeypatch, name):
    """Makes the stand-in quick to write, and returns the full one."""
    full = STAND_INS[name]
    widths = dict.fromkeys(("hidden_size", "q_lora_rank", "kv_lora_rank", "intermediate_size"), 8)
    monkeypatch.setitem(STAND_INS, name, replace(full, config=full.config | widths))
    return full


def status_after_signal(number, log, module, *arguments):
    """Runs the module until the mock hangs, and then sends it the signal."""
    # A shell's background job would inherit an ignored SIGINT.
    command = ["env", "--default-signal=INT", sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, cwd=TESTS.parent) as process:
        try:
            wait_until(lambda: has_logged(log, "hanging"))
        finally:
            process.send_signal(number)
    return process.returncode
