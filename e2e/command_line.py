"""What `python -m e2e.replay` and `python -m e2e.soak` have in common."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import requests
import typer

from dsa_plugin.versions import installed_versions

ServerArguments = Annotated[list[str] | None, typer.Argument(help="After --: passed to both servers.")]
Fp8Weights = Annotated[bool, typer.Option("--fp8-weights", help="Give the stand-in block-FP8 weights.")]
OutFolder = Annotated[
    Path | None, typer.Option(file_okay=False, help="A new or empty folder.", show_default="a new one in build/")
]
_OUR_FLAGS = ("--model-path", "--host", "--port", "--admin-api-key", "--dsa-plugin", "--no-dsa-plugin")


def main(app: typer.Typer, command: str) -> None:
    # As an exception, a signal unwinds the blocks that stop the servers and delete the stand-in.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    app(prog_name=f"python -m e2e.{command}")


def describe(error: Exception) -> str:
    """With the server's own words, if it refused a request."""
    refusal = error.response if isinstance(error, requests.HTTPError) else None
    return str(error) if refusal is None else f"{error}: {refusal.text}"


@contextlib.contextmanager
def failures_explained(command: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise SystemExit(f"{command}: {describe(error)}") from error


def prepare(command: str, flags: list[str], out: Path | None) -> Path:
    """Refuses what would keep the servers from starting. Returns an empty folder for results and logs."""
    for name in (flag.partition("=")[0] for flag in flags if flag.startswith("--")):
        if any(ours.startswith(name) for ours in _OUR_FLAGS):  # SGLang's parser accepts abbreviations.
            raise RuntimeError(f"{name} cannot be passed on: this command sets {', '.join(_OUR_FLAGS)}")
    if "sglang" not in installed_versions():
        raise RuntimeError('SGLang is not installed: pip install ".[sglang,e2e]"')
    out = out or Path("build", time.strftime(f"{command}-%Y%m%d-%H%M%S"))
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()):
        raise RuntimeError(f"{out} is not empty: name another folder with --out")
    return out
