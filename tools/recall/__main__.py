import argparse
import json
from pathlib import Path
from typing import NamedTuple

import torch

from tools import recall
from tools.recall.activations import MODEL_SETS
from tools.recall.measure import Selection, overlap, rotated, scores, select_by_format, top
from tools.recall.sets import SYNTHETIC_SETS, Inputs

SETS = SYNTHETIC_SETS | MODEL_SETS
ROW = "{:<20}{:<22}{:<16}{:<16}{:<19}{:<12}{}"
HEADINGS = ("set", "format", "kept (worst)", "as fp8 (worst)", "queries below fp8", "candidates", "")


class Result(NamedTuple):
    """Shares are the mean of the queries, and then the worst."""

    kept: tuple[float, float]
    as_fp8: tuple[float, float]
    queries_below_fp8: int
    median_candidates: int | None
    needles_found: int | None


def mean_and_worst(shares: torch.Tensor) -> tuple[float, float]:
    return shares.mean().item(), shares.min().item()


def summarize(inputs: Inputs, selection: Selection, unquantized: torch.Tensor, fp8: torch.Tensor) -> Result:
    picks, candidates = selection
    kept = overlap(picks, unquantized)
    return Result(
        mean_and_worst(kept),
        mean_and_worst(overlap(picks, fp8)),
        int((kept < overlap(fp8, unquantized)).sum()),
        None if candidates is None else int(candidates.median()),
        None if inputs.needles is None else int(picks.gather(1, inputs.needles[:, None]).sum()),
    )


def cells(result: Result, queries: int) -> list[str]:
    return [
        *(f"{mean:.3f} ({worst:.3f})" for mean, worst in (result.kept, result.as_fp8)),
        str(result.queries_below_fp8),
        str(result.median_candidates or ""),
        "" if result.needles_found is None else f"{result.needles_found} of {queries} needles",
    ]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.recall", description=recall.__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS), help="the model's need a download")
    parser.add_argument("--k", type=positive, default=2048)
    parser.add_argument("--queries", type=positive, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args(arguments)
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: {options.json.parent} is not a directory")

    print(ROW.format(*HEADINGS).rstrip())
    results: dict[str, dict[str, object]] = {name: {} for name in options.sets}
    for name in results:
        torch.manual_seed(options.seed)
        inputs = rotated(SETS[name](options.queries))
        unquantized = top(scores(inputs), options.k)
        selections = select_by_format(inputs, options.k)
        for label, selection in selections.items():
            result = summarize(inputs, selection, unquantized, selections["fp8"].picks)
            results[name][label] = result._asdict()
            print(ROW.format(name, label, *cells(result, options.queries)).rstrip(), flush=True)
    if options.json:
        document = {"k": options.k, "queries": options.queries, "seed": options.seed, "sets": results}
        options.json.write_text(json.dumps(document, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
