"""A report as text: a line for each case, then the geometric mean of the speed-ups and the worst of them."""

import statistics

from .results import NATIVE, OURS, Report, Row

WINDOWS = (NATIVE, OURS)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cells(row: Row) -> str:
    costs = [f"{figure(row.costs[name])} {row.case.unit}" if name in row.costs else "-" for name in WINDOWS]
    speedup, remarks = "", [f"{name}: {reason}" for name, reason in row.skipped.items()]
    if row.speedup is not None:
        speedup = f"{figure(row.speedup)}x"
    if row.case.nbytes:
        rates = (figure(row.bandwidth(name)) if name in row.costs else "-" for name in WINDOWS)
        remarks.append(" vs ".join(rates) + " GB/s")
    if row.speedup is not None and row.speedup < 1:
        remarks.append("SLOWER")
    return f"{costs[0]:>14}{costs[1]:>14}{speedup:>10}  {', '.join(remarks)}".rstrip()


def summary(rows: list[Row]) -> list[str]:
    speedups = {row.case.title: row.speedup for row in rows if row.speedup is not None}
    if not speedups:
        return []
    worst = min(speedups, key=speedups.__getitem__)
    mean, losses = statistics.geometric_mean(speedups.values()), sum(value < 1 for value in speedups.values())
    return [
        "",
        f"geometric mean {figure(mean)}x; slower in {losses} of {len(speedups)} cases; "
        f"worst {figure(speedups[worst])}x ({worst})",
    ]


def render(report: Report) -> str:
    width = max(len(row.case.name) for row in report.rows)
    lines = [f"{report.suite}: {report.caption}", f"  {'':{width}}{NATIVE:>14}{OURS:>14}{'speed-up':>10}"]
    for group, rows in report.groups().items():
        lines += [group, *(f"  {row.case.name:{width}}{cells(row)}" for row in rows)]
    return "\n".join(lines + summary(report.rows))
