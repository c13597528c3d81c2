#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Plot the ICM pages held, the new ICM addresses and the capacity of each round.

trap "samples/plot-icm.py /dev/rdmastress icm.png" EXIT
echo cycle format=json >/dev/rdmastress
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Run = dict[str, Any]

# The column of "rounds" that each panel shows, and its label.
PANELS = {
    "icm_held": "ICM pages held",
    "new_addresses": "New ICM addresses",
    "created": "Objects granted",
}
# With more rounds than this, the figures would overlap.
MOST_LABELS = 16


def choose(report: Any, number: int | None) -> Run:
    """Return run `number`, or else the first with ICM figures, preferring a failure."""
    runs: list[Run] = report["runs"]
    if number is not None:
        runs = runs[number - 1 : number] if number > 0 else []
    runs = [run for run in runs if run.get("icm") and run.get("rounds")]
    if not runs:
        raise ValueError("no such run has ICM figures; see its 'ledgers'")
    return min(runs, key=lambda run: run["verdict"] != "fail")


def draw(run: Run) -> Figure:
    """Return a figure with a panel for each column, over the rounds of `run`."""
    figure = Figure(figsize=(7, 5.5), layout="constrained")
    device, command = run["device"], " ".join(run["command"].split()[:3])
    title = f"{command} on {device['name']}: {run['verdict']}"
    if "refusal" in run:
        title += f"\n{run['refusal']['errno']}: {run['refusal']['why']}"
    figure.suptitle(title, fontsize=11)

    rows = run["rounds"]
    rounds = [row.get("last_round", row["round"]) for row in rows]
    panels = figure.subplots(len(PANELS), sharex=True)
    for axes, (column, label) in zip(panels, PANELS.items(), strict=True):
        values = [row.get(column) for row in rows]
        axes.set_ylabel(label)
        axes.spines[["top", "right"]].set_visible(False)
        if None in values:
            axes.text(0.5, 0.5, "not observable", ha="center", transform=axes.transAxes)
            axes.set_yticks([])
            continue
        axes.plot(rounds, values, marker="o", markersize=4, clip_on=False)
        axes.set_ylim(1.25 * min(0, *values), 1.25 * max(1, *values))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        for point in zip(rounds, values, strict=True):
            if len(rows) <= MOST_LABELS:
                axes.annotate(
                    f"{point[1]:,}",
                    point,
                    xytext=(0, 5),
                    textcoords="offset points",
                    ha="center",
                    fontsize=8,
                )
    panels[-1].set_xlabel("Round")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.align_ylabels()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("report", type=Path, help="a report written with format=json")
    parser.add_argument("picture", type=Path, help="the .png, .svg or .pdf to write")
    parser.add_argument("--run", type=int, help="which run to plot, counting from 1")
    args = parser.parse_args()
    try:
        report = json.loads(args.report.read_bytes())
        draw(choose(report, args.run)).savefig(args.picture)
    except (json.JSONDecodeError, KeyError, TypeError):
        sys.exit(f"{parser.prog}: {args.report} is not a report in format=json")
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
