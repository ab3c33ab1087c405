"""Examples that need a GPU, a server or a download go as far as their command's own argument parser."""

import argparse
import importlib
import importlib.util
import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main
from doc_examples import PAGES, ROOT, shell_examples
from typer.testing import CliRunner

from dsa_plugin import cli

MACHINE_CODE = "mkdir", 'python -c "from dsa_plugin.cute', "cuobjdump"
MODULES = "python -m e2e", "python -m tools"
# `sglang serve` is in `sglang_plugin/in_sglang/test_documented_servers.py`.
CHECKED = "dsa-plugin", "./run", *MODULES, "pip install", "pytest", ".ci/", "sglang serve", *MACHINE_CODE


def each_example(*starts):
    examples = [example for start in starts for example in shell_examples(start)]
    return pytest.mark.parametrize("example", examples, ids=lambda example: " ".join(example.words))


def parse(command, arguments):
    """Raises on an unknown option or a bad value."""
    if commands := getattr(command, "commands", None):
        command, arguments = commands[arguments[0]], arguments[1:]
    return command.make_context(command.name, list(arguments))


def test_the_library_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL):
        exec(example, names)
        assert names["out"].isfinite().all()
    assert names["out"].dim() == 4


def test_every_shell_example_has_a_test():
    checked = {example.line for start in CHECKED for example in shell_examples(start)}
    assert {example.line for example in shell_examples()} == checked


@each_example("dsa-plugin", "./run demo")
def test_the_command_takes_the_documented_arguments(example):
    assert parse(typer.main.get_command(cli.app), example.words[1:]).command.name == example.words[1]


@each_example("dsa-plugin doctor")
def test_the_doctor_examples_run(example):
    result = CliRunner().invoke(cli.app, example.words[1:], env=example.variables)
    assert result.exit_code == 0 or "needs an NVIDIA GPU" in result.output, result.output


@each_example("python -m e2e")
def test_the_modules_take_the_documented_arguments(example, tmp_path, monkeypatch):
    module, arguments = example.words[2], example.words[3:]
    if not arguments:
        assert importlib.util.find_spec(module)
        return
    monkeypatch.chdir(tmp_path)
    Path("trace.json").touch()
    command = typer.main.get_command(importlib.import_module(f"{module}.command").app)
    assert not parse(command, arguments).args


@each_example("python -m tools")
def test_the_tools_take_the_documented_arguments(example, monkeypatch):
    def parse_and_stop(parser, _arguments=None):
        sys.exit(len(parser.parse_known_args(example.words[3:])[1]))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module(example.words[2], run_name="__main__")


@each_example("pip install")
def test_the_documented_extras_exist(example):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    project, *named = re.findall(r"[\w.]+", example.words[2])
    assert project == "."
    assert set(named) <= set(extras)


@each_example("pytest", ".ci/", "./run")
def test_the_documented_scripts_and_tests_exist(example):
    paths = [ROOT / word for word in example.words if "/" in word]
    assert paths
    assert all(path.exists() for path in paths)


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs the CuTe DSL compiler")
def test_the_machine_code_example_runs(tmp_path):
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    path = os.pathsep.join([str(Path(sys.executable).parent), str(tools), os.environ["PATH"]])
    script = "\n".join(example.line for start in MACHINE_CODE for example in shell_examples(start))
    environment = os.environ | {"PATH": path, "TMPDIR": str(tmp_path)}
    result = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "HGMMA" in result.stdout, result.stderr


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [
        (page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]
    assert links
    assert [
        (file, anchor) for file, anchor in links if not file.exists() or (anchor and anchor not in anchors(file))
    ] == []


def test_troubleshooting_quotes_real_messages():
    sources = "".join(
        file.read_text() for name in ("dsa_plugin", "integration") for file in (ROOT / name).rglob("*.py")
    )
    messages = re.findall(
        r"^\| `([^`]*?)(?: \(?\.\.\.\)?)?`", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE
    )
    assert messages
    assert [message for message in messages if message not in sources] == []
