"""The SGLang releases that `.ci/install-sglang` keeps beside the environment."""

import sys
from pathlib import Path

import pytest

VERSIONS = ["1.0.1", "0.5.23"]
_INSTALLED = Path(sys.prefix, "sglang-versions")


def import_path(version):
    """The release's folder, then those of what it imports."""
    if not (_INSTALLED / version).exists():
        pytest.skip(f"needs SGLang {version}: run .ci/install-sglang {sys.executable}")
    return [str(_INSTALLED / folder) for folder in (version, "imports", "imports-no-deps")]
