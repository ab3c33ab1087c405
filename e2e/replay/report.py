"""The comparison as a table, JSON and a plot."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from dsa_plugin.versions import installed_versions
from e2e.replay.measure import Measurement

SERVERS = ("stock", "plugin")
_LABELS = {
    "median_ttft_ms": "time to first token, median, ms",
    "p99_ttft_ms": "time to first token, p99, ms",
    "median_tpot_ms": "time per output token, median, ms",
    "p99_tpot_ms": "time per output token, p99, ms",
    "gpu_step_ms": "GPU time a step, ms",
    "output_throughput": "output tokens a second",
    "cache_hit_rate_pct": "prompt tokens from the cache, %",
    "cache_ktokens": "cache size, thousands of tokens",
    "idle_memory_gib": "GPU memory after start-up, GiB",
    "gpu_memory_gib": "GPU memory at its peak, GiB",
    "start_up_s": "start-up, s",
}
_AGREEMENT = "identical replies"


def agreement(stock: list[list[str]], plugin: list[list[str]]) -> dict[str, int]:
    """Once a reply differs, the rest of its conversation has different prompts, and is not comparable."""
    identical = comparable = 0
    for theirs, ours in zip(stock, plugin, strict=True):
        same = next((turn for turn, reply in enumerate(ours) if reply != theirs[turn]), len(ours))
        identical += same
        comparable += min(same + 1, len(ours))
    return {"identical": identical, "comparable": comparable, "turns": sum(map(len, stock))}


def compare(stock: Measurement, plugin: Measurement) -> dict[str, Any]:
    return {
        "mtp_steps": plugin.mtp_steps,
        "concurrency": plugin.concurrency,
        "kernels": plugin.start_up_line,
        "stock": stock.figures,
        "plugin": plugin.figures,
        "replies": agreement(stock.replies, plugin.replies),
    }


def write_report(folder: Path, setting: dict[str, Any], cases: list[dict[str, Any]]) -> str:
    """Returns the table's text. `setting` says what ran, and has the `notes` that belong with every figure."""
    document = setting | {"versions": installed_versions(), "cases": cases}
    (folder / "results.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
    _plot(setting["notes"], cases).savefig(folder / "results.png")
    console = Console(markup=False, emoji=False, color_system=None, width=100)
    with console.capture() as capture:
        console.print(_table(cases))
    kernels = dict.fromkeys(f"Plugin: {case['kernels']}" for case in cases)
    text = "\n".join([capture.get(), *kernels, *setting["notes"], ""])
    (folder / "results.txt").write_text(text, encoding="utf-8")
    return text


def _gain(name: str, stock: float | None, plugin: float | None) -> str:
    if not stock or not plugin or not name.endswith(("_ms", "_throughput")):
        return ""
    return f"{stock / plugin if name.endswith('_ms') else plugin / stock:.2f}x"


def _table(cases: list[dict[str, Any]]) -> Table:
    table = Table("MTP steps", "concurrency", "", box=box.SIMPLE_HEAD)
    for heading in (*SERVERS, "gain"):
        table.add_column(heading, justify="right")
    for case in cases:
        key = str(case["mtp_steps"]), str(case["concurrency"])
        for name, label in _LABELS.items():
            values = [case[server][name] for server in SERVERS]
            cells = ("not measured" if value is None else f"{value:.2f}" for value in values)
            table.add_row(*key, label, *cells, _gain(name, *values))
        table.add_row(*key, _AGREEMENT, "", "{identical} of {comparable}".format(**case["replies"]), end_section=True)
    return table


def _plot(notes: list[str], cases: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(16, 11), layout="constrained")
    figure.suptitle("\n".join(notes), parse_math=False)
    panels = figure.subplots(3, 4).flatten()
    for color, steps in enumerate(dict.fromkeys(case["mtp_steps"] for case in cases)):
        series = [case for case in cases if case["mtp_steps"] == steps]
        levels = [str(case["concurrency"]) for case in series]
        for panel, name in zip(panels[:-1], _LABELS, strict=True):
            for server, style in zip(SERVERS, ("x--", "o-"), strict=True):
                values = [case[server][name] for case in series]
                panel.plot(levels, values, f"C{color}{style}", label=f"{server}, {steps} MTP steps")
        shares = [100 * case["replies"]["identical"] / case["replies"]["comparable"] for case in series]
        panels[-1].plot(levels, shares, f"C{color}o-")
    for panel, label in zip(panels, [*_LABELS.values(), f"{_AGREEMENT}, %"], strict=True):
        panel.set(title=label, xlabel="concurrency", ylim=(0, 1.1 * panel.get_ylim()[1]))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
