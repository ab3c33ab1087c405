import argparse

import torch

from tools import recall
from tools.recall.activations import MODEL_SETS
from tools.recall.measure import overlap, picks_by_format, rotated, scores, top
from tools.recall.sets import SYNTHETIC_SETS, Inputs

SETS = SYNTHETIC_SETS | MODEL_SETS
ROW = "{:<17}{:<22}{:<19}{:<19}{}"


def mean_and_worst(shares: torch.Tensor) -> str:
    return f"{shares.mean():.3f} ({shares.min():.3f})"


def needles_found(inputs: Inputs, picks: torch.Tensor) -> str:
    if inputs.needles is None:
        return ""
    return f"{picks.gather(1, inputs.needles[:, None]).sum()} of {len(picks)} needles"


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
    options = parser.parse_args(arguments)

    print(ROW.format("set", "format", "kept (worst)", "as fp8 (worst)", "").rstrip())
    for name in options.sets:
        torch.manual_seed(options.seed)
        inputs = rotated(SETS[name](options.queries))
        unquantized = top(scores(inputs), options.k)
        formats = picks_by_format(inputs, options.k)
        for label, picks in formats.items():
            shares = (mean_and_worst(overlap(picks, wanted)) for wanted in (unquantized, formats["fp8"]))
            print(ROW.format(name, label, *shares, needles_found(inputs, picks)).rstrip(), flush=True)


if __name__ == "__main__":
    main()
