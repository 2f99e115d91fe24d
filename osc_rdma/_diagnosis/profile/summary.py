"""The profile's tables: figures by source line and by peer, summed over the ranks, and hints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.profile import shares, timing

_MOST_LINES, _MOST_PEERS = 20, 10
_HINTED_FROM = 100  # calls or transfers
_SMALL = 256  # bytes of a call
_SINGLE_KEYS = {"GlobalDict[] =": "update` or `accumulate", "GlobalDict[]": "take", "GlobalDict.get": "take"}
_BATCHED = "GlobalArray[] =", "GlobalArray.accumulate"
_FIGURES = "calls", "bytes", "nanoseconds", "moving", "unshared", "lone_flushes"
Summary = dict[tuple[str, str] | int | str, Counter[str]]  # figures by place and call, by peer, and by place of `share`


def of_this_rank() -> Summary:
    lines = [((output.place(site.key), name), tally) for (site, name), tally in list(timing.lines.items())]
    tallies: list[tuple[tuple[str, str] | int, timing.Tally]] = [*lines, *timing.peers.items()]
    summary: Summary = {key: Counter({name: getattr(tally, name) for name in _FIGURES}) for key, tally in tallies}
    return joined(summary, shares.by_place)


def joined(first: Summary, second: Mapping[Any, Counter[str]]) -> Summary:
    for key, figures in second.items():
        first.setdefault(key, Counter()).update(figures)
    return first


def table(total: Summary) -> list[str]:
    calls = {key: figures for key, figures in total.items() if isinstance(key, tuple)}
    lines = {f"{place} {call}": figures for (place, call), figures in calls.items()}
    peers = {f"rank {key}": figures for key, figures in total.items() if type(key) is int and any(figures.values())}
    hints = [f"hint: {place}: {hint}" for (place, call), figures in calls.items() for hint in _hints(call, figures)]
    shared = [shares.line(place, figures) for place, figures in total.items() if isinstance(place, str)]
    rows = [*_rows(lines, "line", "calls", _MOST_LINES), *_rows(peers, "peer", "transfers", _MOST_PEERS)]
    return [*rows, *shared, *hints]


def _rows(rows: dict[str, Counter[str]], title: str, counted: str, most: int) -> Iterator[str]:
    """Those that have waited longest come first."""
    ranked = sorted(rows.items(), key=lambda row: -row[1]["nanoseconds"])
    if len(ranked) > most:
        ranked[most:] = [(f"{len(ranked) - most} more", sum((figures for _, figures in ranked[most:]), Counter()))]
    yield f"{counted:>12} {'bytes':>16} {'waiting':>12}  by {title}"
    for name, figures in ranked:
        yield f"{figures['calls']:>12,} {figures['bytes']:>16,} {figures['nanoseconds'] / 1e9:>10.4f} s  {name}"


def _hints(call: str, figures: Counter[str]) -> Iterator[str]:
    if figures["unshared"] >= _HINTED_FROM or (figures["unshared"] and figures["bytes"] >> 20):
        yield (
            "this reaches ordinary memory of the same host, which is faster if it is shareable: "
            "use Allocate, osc_rdma.empty or --share-numpy"
        )
    if call in _SINGLE_KEYS and figures["calls"] >= 10 * _HINTED_FROM:
        yield f"each of these calls takes one key, and a round trip between hosts: give many to `{_SINGLE_KEYS[call]}`"
    most = max(_HINTED_FROM, figures["calls"] // 2)
    if call.startswith("Win.Flush") and figures["lone_flushes"] >= most:
        yield "a flush after every put or accumulate costs a round trip each between hosts: flush once for many"
    if call in _BATCHED and figures["moving"] >= most and figures["bytes"] <= _SMALL * figures["calls"]:
        yield "each of these small writes is a round trip between hosts: loop within `batch()`, or give many indices"
