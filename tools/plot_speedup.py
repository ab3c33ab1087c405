"""Plots `dsa-plugin bench --json` by batch and context. Needs matplotlib: plot_speedup.py RESULTS.json OUT.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.lines import Line2D

COLOURS = {1: "#0072b2", 4: "#e69f00", 16: "#009e73", 64: "#cc79a7"}
STYLES = {1: "o-", 4: "s--"}


def main(results: Path, out: Path) -> None:
    document = json.loads(results.read_text(encoding="utf-8"))
    cases = [case for case in document["cases"] if isinstance(case["context"], int)]
    models = list(dict.fromkeys(case["model"] for case in cases))
    figure, panels = plt.subplots(1, len(models), figsize=(11, 3.8), sharey=True, layout="constrained")
    for panel, model in zip(panels, models, strict=True):
        for next_n, style in STYLES.items():
            for batch, colour in COLOURS.items():
                line = [c for c in cases if (c["model"], c["next_n"], c["batch"]) == (model, next_n, batch)]
                panel.plot([c["context"] for c in line], [c["speedups"]["stock_fp8"] for c in line], style, c=colour)
        panel.set(title=model, xscale="log", xlabel="context", ylim=(1, None))
        panel.set_xticks([8192, 32768, 65536, 131072], ["8k", "32k", "64k", "128k"])
        panel.minorticks_off()
        panel.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("speed-up over stock, FP8 KV")
    panels[0].autoscale(axis="y")
    panels[0].set_ylim(bottom=1)
    batches = [Line2D([], [], c=colour, label=f"batch {batch}") for batch, colour in COLOURS.items()]
    drafts = [Line2D([], [], c="grey", marker=s[0], ls=s[1:], label=f"next_n {n}") for n, s in STYLES.items()]
    figure.legend(handles=batches + drafts, loc="outside right center", frameon=False)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
