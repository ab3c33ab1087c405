"""The options of `python -m e2e.soak`, and the order of its work."""

import functools
import itertools
import tempfile
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import typer

from e2e.command_line import Fp8Weights, OutFolder, ServerArguments, failures_explained, prepare
from e2e.server import Server
from e2e.soak import probe, resources
from e2e.soak.driver import IN_FLIGHT, diagnosed, drive, for_seconds
from e2e.soak.ledger import Ledger
from e2e.soak.report import Report
from e2e.soak.traffic import OVERCOMMIT, PLUGIN_FLAGS, STOCK_FLAGS, Traffic
from e2e.stand_in import STAND_INS

_START_SECONDS = 1800  # A first start builds SGLang's kernels one by one.
_WARM_UP_ARRIVALS = 16
_STRETCHES = 5

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def soak(
    server_arguments: ServerArguments = None,
    seconds: Annotated[float, typer.Option(min=0, help="Of random arrivals, after warm-up.")] = 300,
    stand_in: Literal["deepseek", "glm"] = "deepseek",
    fp8_weights: Fp8Weights = False,
    seed: int = 0,
    hang_seconds: Annotated[float, typer.Option(min=1, help="The longest wait for a reply.")] = 300,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="For log-probabilities.", show_default="by the stand-in")
    ] = None,
    out: OutFolder = None,
) -> None:
    """Soak SGLang with the plugin in random arrivals, aborts, retraction, prefix hits and HiCache offload."""
    flags, generated = server_arguments or [], STAND_INS[stand_in].with_weights(fp8=fp8_weights)
    tolerance = generated.logprob_tolerance if tolerance is None else tolerance
    with failures_explained("soak"), ExitStack() as stack:
        out = prepare("soak", flags, out)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # Entered before the servers, so left after them: their end releases the threads that wait for a reply.
        pool = stack.enter_context(ThreadPoolExecutor(IN_FLIGHT))

        def start(name: str, own_flags: list[str], variables: dict[str, str]) -> Server:
            server = Server(model, out / f"{name}.log", [*own_flags, *flags], variables, hang_seconds)
            stack.enter_context(server)
            stack.enter_context(server.lifeline())
            return server

        _announce(f"starting the servers, with logs in {out}")
        model = generated.write(folder / "model")
        probe_file = folder / "probe.json"
        plugin = start("plugin", PLUGIN_FLAGS, OVERCOMMIT | probe.variables(probe_file))
        stock = start("stock", STOCK_FLAGS, {})
        for server in (plugin, stock):
            server.wait_until_ready(_START_SECONDS)
        line, traffic, ledger = plugin.start_up_line(), Traffic(seed), Ledger()
        read = functools.partial(resources.read, plugin, probe_file, hang_seconds)
        with diagnosed(plugin):
            at_start = read()
            _warm_up(plugin, pool, traffic)
            readings, began = [read()], time.monotonic()
            for stretch in range(_STRETCHES):
                _announce(f"stretch {stretch + 1} of {_STRETCHES}")
                drill = [] if stretch else traffic.drill()
                drive(plugin, pool, [*drill, for_seconds(seconds / _STRETCHES, traffic.arrivals())], ledger)
                readings.append(read())
        elapsed = time.monotonic() - began
        _announce("comparing samples with stock")
        with diagnosed(stock):
            report = Report(line, elapsed, ledger, at_start, readings, ledger.differences_from(stock), tolerance)
        (out / "report.txt").write_text(report.text())
        print(report.text(), end="")
        if faults := report.faults():
            raise RuntimeError("\n".join(faults))
    print("The soak passed.")


def _warm_up(server: Server, pool: Executor, traffic: Traffic) -> None:
    _announce("warming up")
    drive(server, pool, [*traffic.drill(), itertools.islice(traffic.arrivals(), _WARM_UP_ARRIVALS)], Ledger())


def _announce(stage: str) -> None:
    typer.echo(f"{time.strftime('%X')} {stage}", err=True)
