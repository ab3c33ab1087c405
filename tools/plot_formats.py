"""Plots each index format's speed against the picks that it keeps. Needs matplotlib: `python -m tools.plot_formats`."""

import argparse
import json
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from dsa_plugin.bench.cases import Case
from dsa_plugin.formats.index_cache import INDEX_FORMATS

COLOURS = {"fp8": "#0072b2", "split8": "#009e73", "mxfp4": "#e69f00"}
PEER = "best_fp8"
# In a batch. With fewer, reading the keys is not most of the time.
MIN_TOKENS = 1_000_000


class Spread(NamedTuple):
    mean: float
    lowest: float
    highest: float

    @property
    def error_bar(self) -> list[list[float]]:
        # The mean of equal values can round past them.
        return [[max(0, self.mean - self.lowest)], [max(0, self.highest - self.mean)]]


def speedups(bench: dict[str, Any]) -> dict[Case, float]:
    """Of the `tp8` cases that decode one token a request, on at least `MIN_TOKENS`."""
    measured = {Case(*(entry[name] for name in Case._fields)): entry["speedups"] for entry in bench["cases"]}
    return {
        case: by_peer[PEER]
        for case, by_peer in measured.items()
        if case.model.endswith("tp8") and case.next_n == 1 and sum(case.lengths) >= MIN_TOKENS
    }


def draw(points: dict[str, tuple[Spread, Spread]], title: str) -> Figure:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    panel = figure.subplots()
    for name, (kept, speed) in points.items():
        panel.errorbar(kept.mean, speed.mean, speed.error_bar, kept.error_bar, "o", c=COLOURS[name], lw=1, capsize=3)
        panel.annotate(name, (kept.mean, speed.mean), (-6, 6), textcoords="offset points", ha="right", c=COLOURS[name])
    panel.axhline(1, c="grey", lw=1, ls="--")
    panel.set(xlabel="share of the unquantized picks kept", ylabel=f"speed-up over {PEER}", xlim=(None, 1))
    panel.set_title(title, fontsize="medium")
    panel.grid(alpha=0.3)
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.plot_formats", description=__doc__)
    parser.add_argument("recall", type=Path, help="from python -m tools.recall --json")
    parser.add_argument("out", type=Path, help="the image to write")
    parser.add_argument("benches", type=Path, nargs="+", help="from dsa-plugin bench --json, one for each format")
    options = parser.parse_args(arguments)
    try:
        recall, *benches = (json.loads(path.read_bytes()) for path in (options.recall, *options.benches))
        by_format = {bench["environment"]["index_format"]: speedups(bench) for bench in benches}
        gpus = {bench["environment"]["gpu"] for bench in benches}
        shares = {name: [one[name]["kept"][0] for one in recall["sets"].values()] for name in INDEX_FORMATS}
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"cannot read the results: {error!r}") from error
    if len(benches) != len(INDEX_FORMATS) or set(by_format) != set(INDEX_FORMATS):
        raise SystemExit(f"expected one file for each of {', '.join(INDEX_FORMATS)}")
    if len(gpus) > 1 or len(set(map(frozenset, by_format.values()))) > 1:
        raise SystemExit("the benchmarks differ in their GPU or their cases")
    if not by_format["fp8"]:
        raise SystemExit(f"the benchmarks have no tp8 case with next_n 1 and {MIN_TOKENS:,} tokens")

    points = {}
    for name, by_case in by_format.items():
        kept = Spread(fmean(shares[name]), min(shares[name]), max(shares[name]))
        speed = Spread(geometric_mean(by_case.values()), min(by_case.values()), max(by_case.values()))
        points[name] = kept, speed
        print(
            f"{name}: {speed.mean:.2f}x ({speed.lowest:.2f} to {speed.highest:.2f}) over {len(by_case)} cases, "
            f"keeps {kept.mean:.3f} ({kept.lowest:.3f} to {kept.highest:.3f}) over {len(shares[name])} sets"
        )
    title = f"{gpus.pop()}: mean and range of {len(by_format['fp8'])} decode cases and {len(recall['sets'])} sets"
    draw(points, title).savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
