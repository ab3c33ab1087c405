"""Runs `in_sglang/` on the CPU against each SGLang that `.ci/install-sglang` has installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

INSTALLED = Path(sys.prefix, "sglang-versions")


@pytest.mark.parametrize("version", ["1.0.1", "0.5.23"])
def test_plugin_inside_sglang(version):
    if not (INSTALLED / version).exists():
        pytest.skip(f"needs SGLang {version}: run .ci/install-sglang {sys.executable}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DSA_PLUGIN_")} | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(INSTALLED / version), os.environ.get("PYTHONPATH")])),
        "SGLANG_VERSION_UNDER_TEST": version,
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("in_sglang")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "skipped" not in result.stdout.splitlines()[-1]
