"""The docs' `sglang serve` examples, as far as a scheduler gets before it loads the weights."""

import contextlib
import re

import pytest
from doc_examples import shell_examples
from rank import VERSION, parse, publish

from dsa_plugin import DSAConfig


@pytest.mark.parametrize("example", shell_examples("sglang serve"), ids=lambda example: " ".join(example.words[4:]))
def test_the_example_is_accepted(tmp_path, monkeypatch, pose_as, example):
    for name, value in example.variables.items():
        monkeypatch.setenv(name, value)
    assert example.words[2] == "--model-path"  # A stand-in takes the checkpoint's place.
    flags = " ".join(example.words[4:])
    pose_as((8, 9) if "backend triton" in flags else (9, 0))
    refused = VERSION == "0.5.23" and "--dsa-plugin-index-format" in flags
    with pytest.raises(SystemExit, match=re.escape(VERSION)) if refused else contextlib.nullcontext():
        publish(parse(tmp_path, flags))
    assert (DSAConfig.from_env() != DSAConfig()) == ("--dsa-plugin" in flags)
