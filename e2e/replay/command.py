"""The options of `python -m e2e.replay`, and the order of its work."""

import functools
import shlex
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from e2e.command_line import Fp8Weights, OutFolder, ServerArguments, failures_explained, prepare
from e2e.replay import ReplayError
from e2e.replay.fit import MEMORY_FRACTION, needed_bytes, require_fit
from e2e.replay.measure import Workload, measure
from e2e.replay.report import compare, write_report
from e2e.replay.trace import Trace, generate_trace, read_trace
from e2e.server import mtp_flags
from e2e.stand_in import STAND_INS
from e2e.tokenizer import write_tokenizer

_STAND_IN_NOTE = (
    "The stand-in has no experts and random weights: a real model gains a smaller share. "
    "Its replies are fixed by design, so their agreement says little."
)
_CHUNK = 4096
# SGLang would capture 50 prefill graphs, most of them for fewer tokens than any turn has.
_STAND_IN_FLAGS = f"""--kv-cache-dtype fp8_e4m3 --mem-fraction-static {MEMORY_FRACTION}
    --cuda-graph-bs-prefill {" ".join(map(str, range(256, _CHUNK + 1, 256)))} --chunked-prefill-size {_CHUNK}"""

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def replay(
    server_arguments: ServerArguments = None,
    model: Annotated[str | None, typer.Option(help="A checkpoint's folder or name.", show_default="a stand-in")] = None,
    stand_in: Annotated[Literal["deepseek", "glm"] | None, typer.Option(show_default="deepseek")] = None,
    fp8_weights: Fp8Weights = False,
    trace: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="In SGLang's agentic-trace format.", show_default="generated"),
    ] = None,
    concurrency: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable.", show_default="1, 4, 16")] = None,
    conversations: Annotated[
        int | None, typer.Option(min=1, help="How many to replay at each concurrency.", show_default="the concurrency")
    ] = None,
    mtp_steps: Annotated[
        list[int] | None, typer.Option(min=0, help="Repeatable.", show_default="0, and 3 for a stand-in")
    ] = None,
    output_tokens: Annotated[int, typer.Option(min=2, help="The length of each reply.")] = 220,
    out: OutFolder = None,
) -> None:
    """Replay multi-turn traffic against SGLang with the plugin and without, and compare them."""
    flags, levels = server_arguments or [], sorted(set(concurrency or (1, 4, 16)))
    all_steps = sorted(set(mtp_steps or ((0,) if model else (0, 3))))
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with failures_explained("replay"):
        traces = _traces(trace, levels, conversations)
        if model and stand_in:
            raise ReplayError("give --model or --stand-in, not both")
        if model and fp8_weights:
            raise ReplayError("--fp8-weights is for a stand-in: a checkpoint has its own format")
        name = stand_in or "deepseek"
        generated = STAND_INS[name].at_real_depth().with_weights(fp8=fp8_weights)
        sized_by_user = any(flag.startswith(("--max-total-tokens", "--mem-fraction-static")) for flag in flags)
        if not model and not sized_by_user and torch.cuda.is_available():
            needed = needed_bytes(generated, traces[levels[-1]], levels[-1], output_tokens)
            require_fit(needed, torch.cuda.get_device_properties(0).total_memory)
        out = prepare("replay", flags, out)

        columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
        with tempfile.TemporaryDirectory() as folder, Progress(*columns, console=console, transient=True) as progress:
            task = progress.add_task("", total=(not model) + 2 * len(all_steps) * (1 + 2 * len(levels)), completed=-1)

            def announce(*stage: str) -> None:
                progress.advance(task)
                console.print(time.strftime("%X"), ": ".join(stage))

            described = model or f"the {name} stand-in, with {'block-FP8' if fp8_weights else 'bf16'} weights"
            notes = [f"Model: {described}. Trace: {trace or 'generated'}."]
            if not model:
                announce("writing the stand-in")
                write_tokenizer(generated.write(Path(folder)))
                flags = [*_STAND_IN_FLAGS.split(), "--max-running-requests", str(levels[-1]), *flags]
                notes.append(_STAND_IN_NOTE)
            setting = {"notes": notes, "server_arguments": shlex.join(flags), "output_tokens": output_tokens}
            workload, cases = Workload(model or folder, traces, output_tokens), []
            for steps in all_steps:
                cases += _compare_servers(workload, flags, steps, out, announce)
                table = write_report(out, setting, cases)  # What is done survives a later failure.
    print(f"{table}The table, JSON, plot, profiles and logs are in {out}")


def _traces(path: Path | None, levels: list[int], conversations: int | None) -> dict[int, Trace]:
    needed = conversations or levels[-1]
    if needed < levels[-1]:
        raise ReplayError(f"--conversations {needed} cannot fill a concurrency of {levels[-1]}")
    available = (read_trace(path) if path else generate_trace(needed)).conversations
    if len(available) < needed:
        raise ReplayError(
            f"{path}: {needed} conversations are needed, and it has {len(available)}: "
            f"lower {'--conversations' if conversations else '--concurrency'}"
        )
    return {level: Trace(conversations=available[: conversations or level]) for level in levels}


def _compare_servers(
    workload: Workload, flags: list[str], steps: int, out: Path, announce: Callable[..., None]
) -> list[dict[str, Any]]:
    # The plugin goes first: if it cannot serve this model, stock's time would be wasted.
    plugin, stock = (
        measure(
            workload,
            [*mtp_flags(steps), *flags],
            plugin=server == "plugin",
            log=out / f"{server}-mtp{steps}.log",
            announce=functools.partial(announce, f"{server}, {steps} MTP steps"),
        )
        for server in ("plugin", "stock")
    )
    return list(map(compare, stock, plugin))
