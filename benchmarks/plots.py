"""Plot saved results. Needs matplotlib, but no MPI.

python -m benchmarks.plots benchmarks/results/*.json
python -m benchmarks.plots --merge scale.png benchmarks/results/scale-*.json
"""

from __future__ import annotations

import argparse
import importlib.util
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .results import NATIVE, OURS, Report, Row
from .table import figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLORS = {NATIVE: "#9a9a9a", OURS: "#0072b2"}


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def curves(axes: Axes, rows: list[Row], bandwidth: bool = False) -> None:
    for name, color in COLORS.items():
        points = sorted(
            (row.case.x or 0, row.bandwidth(name) if bandwidth else row.costs[name])
            for row in rows
            if name in row.costs
        )
        if points:
            axes.plot([x for x, _ in points], [y for _, y in points], marker=".", color=color, label=name)
    positive = all(cost > 0 for row in rows for cost in row.costs.values())
    axes.set(xscale="log", xlabel=rows[0].case.axis)
    axes.set(yscale="log" if positive else "linear", ylabel="GB/s" if bandwidth else rows[0].case.unit)
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    if len(rows) <= 8:
        ticks = [row.case.x or 0 for row in rows]
        axes.set_xticks(ticks, [f"{x:,.0f}" for x in ticks])
    axes.grid(alpha=0.25)


def bars(axes: Axes, rows: list[Row]) -> None:
    for offset, (name, color) in zip((-0.2, 0.2), COLORS.items(), strict=True):
        measured = {place + offset: row for place, row in enumerate(rows) if name in row.costs}
        if measured:
            drawn = axes.barh(list(measured), [row.costs[name] for row in measured.values()], 0.4, color=color)
            drawn.set_label(name)
            axes.bar_label(drawn, [bar_label(row, name) for row in measured.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.case.name for row in rows])
    axes.set(xscale="log", xlabel=f"{rows[0].case.unit}, logarithmic (shorter is better)")
    axes.margins(x=0.3)
    axes.invert_yaxis()


def bar_label(row: Row, name: str) -> str:
    label = f"{figure(row.costs[name])} {row.case.unit}"
    if name != OURS or row.speedup is None:
        return label
    if row.speedup < 1:
        return f"{label}, {figure(1 / row.speedup)}x slower"
    return f"{label}, {figure(row.speedup)}x faster"


def costs(axes: Axes, rows: list[Row]) -> None:
    (bars if rows[0].case.x is None else curves)(axes, rows)


def draw_panels(report: Report, panel: Callable[[Axes, list[Row]], None], path: Path) -> Path:
    from matplotlib.figure import Figure

    groups = report.groups()
    columns = min(len(groups), 2 if report.rows[0].case.x is None else 3)
    lines = math.ceil(len(groups) / columns)
    picture = Figure(figsize=(3 + 5.5 * columns, 0.5 + 4 * lines), layout="constrained")
    picture.supxlabel(report.caption, fontsize=8, color="#555555")
    for index, (group, rows) in enumerate(groups.items(), start=1):
        axes = picture.add_subplot(lines, columns, index)
        panel(axes, rows)
        axes.set_title(group)
        axes.spines[["top", "right"]].set_visible(False)
        if any(row.costs for row in rows):
            axes.legend(frameon=False)
    picture.savefig(path, dpi=120, bbox_inches="tight")
    return path


def draw(report: Report, path: Path) -> list[Path]:
    """Plot the costs to `path`, and any bandwidths beside it. Return the files written."""
    written = [draw_panels(report, costs, path)]
    if rows := [row for row in report.rows if row.case.nbytes and row.case.x is not None]:
        beside = path.with_stem(f"{path.stem}-bandwidth")
        written.append(draw_panels(replace(report, rows=rows), partial(curves, bandwidth=True), beside))
    return written


def merge(reports: list[Report]) -> Report:
    ranks = ", ".join(map(str, sorted({report.machine["ranks"] for report in reports})))
    rows = [row for report in reports for row in report.rows]
    return replace(reports[0], machine={**reports[0].machine, "ranks": ranks}, rows=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--format", default="png", choices=("png", "svg", "pdf"))
    parser.add_argument("--merge", type=Path, metavar="PICTURE", help="draw all the files in this one picture")
    arguments = parser.parse_args()
    if not available():
        parser.error("plots need matplotlib: pip install matplotlib")
    reports = {path.with_suffix(f".{arguments.format}"): Report.load(path) for path in arguments.files}
    if arguments.merge:
        reports = {arguments.merge: merge(list(reports.values()))}
    for path, report in reports.items():
        for picture in draw(report, path):
            print(f"wrote {picture}")


if __name__ == "__main__":
    main()
