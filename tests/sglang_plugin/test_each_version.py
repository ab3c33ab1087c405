"""Runs `in_sglang/` on the CPU against each SGLang that `.ci/install-sglang` has installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from sglang_versions import VERSIONS, import_path


@pytest.mark.parametrize("version", VERSIONS)
def test_plugin_inside_sglang(version):
    release = import_path(version)[0]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DSA_PLUGIN_")} | {
        "PYTHONPATH": os.pathsep.join(filter(None, [release, os.environ.get("PYTHONPATH")])),
        "SGLANG_VERSION_UNDER_TEST": version,
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("in_sglang")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "skipped" not in result.stdout.splitlines()[-1]
