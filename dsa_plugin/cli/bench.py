"""`dsa-plugin bench`."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from dsa_plugin.backends import hopper_refusal
from dsa_plugin.bench import dense, prefill
from dsa_plugin.bench.cases import SCOREBOARD, random_cases
from dsa_plugin.bench.contest import OURS, Contest
from dsa_plugin.bench.edges import measure_edges
from dsa_plugin.bench.measure import COMPARISONS, Result, Variant, environment, mean_speedups, measure
from dsa_plugin.bench.workload import Pools
from dsa_plugin.formats.kv_cache import TOKEN_BYTES

_CONTESTS = {"prefill": prefill, "dense": dense}


def _table(kv_format: str, results: list[Result]) -> Table:
    peers = [peer for peer, compared_on in COMPARISONS.items() if compared_on == kv_format]
    table = Table("case", title=f"{kv_format} KV, microseconds a layer", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("ours", "H100 floor", *peers):
        table.add_column(heading, justify="right")
    for result in results:
        times = result.chains_us
        rivals = [f"{times[p]:.1f} {result.speedup(p):.2f}x" if p in times else "-" for p in peers]
        ours, floor = times[f"ours_{kv_format}"], result.floor_us(kv_format)
        table.add_row(result.case.name, f"{ours:.1f}", f"{floor:.1f}", *rivals)
    return table


def _save(json_file: Path | None, document: dict[str, object]) -> None:
    if json_file:
        json_file.write_text(json.dumps(document, indent=1), encoding="utf-8")


def _print_setting(console: Console, results: Iterable[Result | Contest], setting: dict[str, str]) -> None:
    for name, reason in {name: why for result in results for name, why in result.missing_peers.items()}.items():
        console.print(f"{name} was not run: {reason}")
    console.print(", ".join(f"{name} {version}" for name, version in setting.items()))


def report_contests(contests: list[Contest], setting: dict[str, str], json_file: Path | None) -> None:
    console = Console(markup=False, highlight=False)
    table = Table("case", "ours", "H100 floor", "peers", title="microseconds", box=box.SIMPLE_HEAD)
    for contest in contests:
        ours = contest.times_us[OURS]
        rivals = [f"{name} {us:.1f} {us / ours:.2f}x" for name, us in contest.times_us.items() if name != OURS]
        table.add_row(contest.name, f"{ours:.1f}", f"{contest.floor_us:.1f}", ", ".join(rivals) or "-")
    console.print(table)
    _print_setting(console, contests, setting)
    _save(json_file, {"environment": setting, "cases": list(map(dataclasses.asdict, contests))})


def report(results: list[Result], setting: dict[str, str], json_file: Path | None) -> None:
    console = Console(markup=False, highlight=False)
    for kv_format in TOKEN_BYTES:
        console.print(_table(kv_format, results))
    groups = {"all": results, "tp8": [result for result in results if result.case.model.endswith("tp8")]}
    means = {name: mean_speedups(group) for name, group in groups.items() if group}
    for name, speedups in means.items():
        for peer, speedup in speedups.items():
            worst = min(result.speedup(peer) or 0 for result in groups[name])
            console.print(
                f"{name}, {len(groups[name])} cases: {speedup:.2f}x {peer} (geometric mean), worst {worst:.2f}x"
            )
    _print_setting(console, results, setting)
    _save(json_file, {"environment": setting, "mean_speedups": means, "cases": [r.as_json() for r in results]})


def _report_edges(times: dict[str, dict[str, float]], json_file: Path | None) -> None:
    table = Table("experiment", "input", "microseconds", box=box.SIMPLE_HEAD)
    for experiment, inputs in times.items():
        for name, microseconds in inputs.items():
            table.add_row(experiment, name, f"{microseconds:.1f}")
    Console().print(table)
    _save(json_file, {"environment": environment(), "times_us": times})


def bench(
    suite: Annotated[
        Literal["decode", "edges", "prefill", "dense"],
        typer.Argument(help="The decode scoreboard; awkward inputs, writers and eager calls; prefill; or mla_decode."),
    ] = "decode",
    match: Annotated[str, typer.Option(help="Run only the cases whose name contains this, such as tp8/n4.")] = "",
    random: Annotated[int, typer.Option(min=0, help="Run this many random decode shapes instead.")] = 0,
    backend: Annotated[Literal["auto", "cute_dsl", "triton"], typer.Option(help="Of our three stages.")] = "auto",
    index_format: Annotated[
        Literal["fp8", "mxfp4", "split8"], typer.Option(help="Of our keys. The peers read FP8.")
    ] = "fp8",
    seed: Annotated[int, typer.Option(help="Of the random shapes and of the data.")] = 0,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Also write the results here.")
    ] = None,
) -> None:
    """Time our kernels beside the installed public ones. Fills 20 GB of caches on a Hopper GPU."""
    if random and suite != "decode":
        raise typer.BadParameter(f"{suite} has no random shapes")
    if suite == "edges" and (match or Variant(backend, index_format) != Variant()):
        raise typer.BadParameter("edges takes no --match, --backend or --index-format")
    listed = _CONTESTS[suite].CASES if suite in _CONTESTS else random_cases(random, seed) or SCOREBOARD
    if not (cases := [case for case in listed if match in case.name]):
        raise typer.BadParameter(f"no case's name contains {match!r}; they look like {listed[0].name}")
    if json_file and not json_file.parent.is_dir():
        raise typer.BadParameter(f"{json_file.parent} is not a folder")
    if refusal := hopper_refusal(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        raise SystemExit(f"dsa-plugin bench {refusal}")
    torch.manual_seed(seed)
    if suite == "edges":
        return _report_edges(measure_edges(), json_file)
    pools, ours = Pools(index_format), Variant(backend, index_format)
    progress = track(cases, "Timing", console=Console(stderr=True), transient=True)
    setting = environment() | ours._asdict()
    if suite == "decode":
        return report([measure(case, pools, ours) for case in progress], setting, json_file)
    contests = [contest for case in progress for contest in _CONTESTS[suite].contests(case, pools, ours)]
    return report_contests(contests, setting, json_file)
