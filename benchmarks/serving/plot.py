"""Draws valid documents a second from the output of serving.py, with a panel for each workload.

    python -m benchmarks.serving.plot runs.jsonl docs/benchmarks/serving.svg

A bar is the median of the runs that share a label, a workload and a number of clients.
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(runs: list[dict]) -> Figure:
    rates = defaultdict(list)
    for run in runs:
        rates[run["workload"], run["label"], run["concurrency"]].append(run["valid_documents_per_second"])
    workloads, labels, _ = (list(dict.fromkeys(column)) for column in zip(*rates, strict=True))
    figure = Figure(figsize=(1 + 3 * len(workloads), 3.4), layout="constrained")
    panels = figure.subplots(1, len(workloads), squeeze=False)[0]
    width, legend = 0.8 / len(labels), {}
    for workload, panel in zip(workloads, panels, strict=True):
        loads = sorted({clients for name, _, clients in rates if name == workload})
        for index, label in enumerate(labels):
            for place, clients in enumerate(loads):
                if measured := rates.get((workload, label, clients)):
                    centre = place - 0.4 + (index + 0.5) * width
                    legend[label] = panel.bar(centre, statistics.median(measured), width, color=f"C{index}")
                    panel.bar_label(legend[label], fmt="%.2f", fontsize=8)
        panel.set_xticks(range(len(loads)), map(str, loads))
        panel.set(title=workload, xlabel="clients")
        panel.margins(y=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("valid documents a second")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path, help="JSON Lines")
    parser.add_argument("picture", type=Path, help="its suffix chooses the format")
    options = parser.parse_args()
    runs = [json.loads(line) for line in options.runs.read_text("utf-8-sig").splitlines() if line.strip()]
    with rc_context({"svg.fonttype": "none"}):
        draw([run for run in runs if "valid_documents_per_second" in run]).savefig(options.picture)


if __name__ == "__main__":
    main()
