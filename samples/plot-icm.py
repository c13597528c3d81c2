#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Plot the ICM figures of each round of a cycle, or what is held during a track.

trap "samples/plot-icm.py /dev/rdmastress icm.png" EXIT
echo cycle format=json >/dev/rdmastress
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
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

# The same for a track's "timeline".
TRACK_PANELS = {
    "bytes": "Kernel memory",
    "dma_bytes": "DMA memory",
    "pinned_bytes": "Pinned memory",
    "objects": "Objects",
}
BYTE_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
TIME_UNITS = {"Seconds": 1, "Minutes": 60, "Hours": 3600, "Days": 86400}


def choose(report: Any, number: int | None) -> Run:
    """Return run `number`, or else the first with figures, preferring a failure."""
    runs: list[Run] = report["runs"]
    if number is not None:
        runs = runs[number - 1 : number] if number > 0 else []
    runs = [
        run
        for run in runs
        if run.get("timeline") or (run.get("icm") and run.get("rounds"))
    ]
    if not runs:
        raise ValueError("no such run has a timeline or ICM figures; see its 'ledgers'")
    return min(runs, key=lambda run: run["verdict"] != "fail")


def prepare(axes: Axes, label: str, values: list[float]) -> None:
    """Label a panel and fit it to `values`, or say that there are none."""
    axes.set_ylabel(label)
    axes.spines[["top", "right"]].set_visible(False)
    if values:
        axes.set_ylim(1.25 * min(0, *values), 1.25 * max(1, *values))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    else:
        axes.text(0.5, 0.5, "not observable", ha="center", transform=axes.transAxes)
        axes.set_yticks([])


def unit_for(values: list[float], units: dict[str, int]) -> tuple[str, int]:
    """Return the name and size of the largest unit of which `values` reach three."""
    largest = max(map(abs, values), default=0)
    fitting = [unit for unit in units.items() if unit[1] == 1 or 3 * unit[1] <= largest]
    return fitting[-1]


def draw_track(run: Run) -> Figure:
    """Return a figure with a panel for each column, over the time of `run`."""
    figure = Figure(figsize=(7, 7), layout="constrained")
    rows = run["timeline"]
    title = f"{run['name']}: {run['verdict']}"
    if rows[-1]["marks"]:
        title += f"\nrepetitions: {rows[-1]['marks']:,}"
    figure.suptitle(title, fontsize=11, parse_math=False)

    time_unit, seconds = unit_for([row["seconds"] for row in rows], TIME_UNITS)
    times = [row["seconds"] / seconds for row in rows]
    panels = figure.subplots(len(TRACK_PANELS), sharex=True)
    for axes, (column, label) in zip(panels, TRACK_PANELS.items(), strict=True):
        values = [row.get(column) for row in rows]
        known = [value for value in values if value is not None]
        unit, size = unit_for(known, BYTE_UNITS) if "bytes" in column else ("", 1)
        heading = f"{label}\n({unit})" if unit and known else label
        prepare(axes, heading, [value / size for value in known])
        # A reading that is missing leaves a gap in the line.
        points = [math.nan if value is None else value / size for value in values]
        axes.plot(times, points, marker="o", markersize=2, clip_on=False)
    panels[-1].set_xlabel(time_unit)
    figure.align_ylabels()
    return figure


def draw_rounds(run: Run) -> Figure:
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
        if None in values:
            prepare(axes, label, [])
            continue
        prepare(axes, label, values)
        axes.plot(rounds, values, marker="o", markersize=4, clip_on=False)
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
        run = choose(report, args.run)
        draw = draw_track if run.get("timeline") else draw_rounds
        draw(run).savefig(args.picture)
    except (json.JSONDecodeError, KeyError, TypeError):
        sys.exit(f"{parser.prog}: {args.report} is not a report in format=json")
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
