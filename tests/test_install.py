"""What a user gets from pip: a wheel, an install from a git URL, and requirements that fit SGLang's pins."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from sglang_versions import VERSIONS, import_path

ROOT = Path(__file__).parents[1]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
FIND_PLUGIN = """
import importlib.metadata, inspect
from sglang.srt.plugins import GENERAL_PLUGINS_GROUP, load_plugins_by_group
register, distribution = load_plugins_by_group(GENERAL_PLUGINS_GROUP)["dsa_plugin"]
import dsa_plugin
print(inspect.getfile(register), dsa_plugin.__file__, importlib.metadata.distribution(distribution).locate_file(""),
      sep="\\n")
"""


def run(*command, cwd):
    # Git's variables, as in a hook, would point it at the checkout's own repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit. A build in the checkout would pick up whatever its `build/` still holds."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--message", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module", params=zip(["wheel", "git"], VERSIONS, strict=True), ids="-".join)
def environment(request, repository, wheel, tmp_path_factory):
    """A new environment with the project installed, which borrows this one's dependencies and an SGLang."""
    source, version = request.param
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    # Python reads no .pth file in a folder that a .pth file names, so the editable install stays out of reach.
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([sysconfig.get_path("purelib"), *import_path(version)]))
    install = [folder / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile"]
    run(*install, wheel if source == "wheel" else f"git+{repository.as_uri()}", cwd=folder)
    return folder


def test_the_wheel_holds_both_packages_whole_and_nothing_else(repository, wheel):
    sources = run("git", "ls-files", "dsa_plugin", "integration/dsa_sglang", cwd=repository).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {name.removeprefix("integration/") for name in sources}


def test_the_installed_demo_runs(environment):
    assert run(environment / "bin/dsa-plugin", "demo", cwd=environment).count(" top-k ") == 3


def test_sglang_finds_the_installed_plugin(environment):
    places = run(environment / "bin/python", "-c", FIND_PLUGIN, cwd=environment).splitlines()[-3:]
    assert [Path(place).is_relative_to(environment) for place in places] == [True] * 3


@pytest.mark.parametrize("version", VERSIONS)
def test_every_requirement_admits_what_sglang_pins(wheel, version):
    (ours,) = importlib.metadata.distributions(path=[str(wheel)])
    (sglang,) = importlib.metadata.distributions(path=import_path(version)[:1])
    theirs = {
        canonicalize_name(requirement.name): requirement
        for requirement in map(Requirement, [f"sglang=={version}", *sglang.requires])
        if not requirement.marker or requirement.marker.evaluate({"extra": ""})
    }
    compared = set()
    for requirement in map(Requirement, ours.requires):  # Those of our extras too.
        if (other := theirs.get(canonicalize_name(requirement.name))) is not None:
            assert requirement.extras <= other.extras
            for bound in other.specifier:
                if bound.operator in ("==", ">="):
                    assert bound.version in requirement.specifier, f"{requirement} against {other}"
                    compared.add(requirement.name)
    assert compared >= {"sglang", "torch", "nvidia-cutlass-dsl", "apache-tvm-ffi", "flashinfer-python"}
