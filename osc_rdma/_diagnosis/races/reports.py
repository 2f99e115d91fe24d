"""The reports of `--check`. Each is made once for a pair of lines, and makes the job's exit status non-zero."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from osc_rdma._core.domain import Domain
from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.races.exit_status import fail_at_exit
from osc_rdma._diagnosis.races.ledger import is_first_to_report

_VERBS = "gets", "puts", "reads atomically", "accumulates", "holds it shared", "holds it exclusively"  # by `Use`
_ATOMIC, _HOLDS = (2, 3), (4, 5)

_Step = tuple[int, str, int]  # a rank, what it does, and the site
_reported: set[tuple[object, ...]] = set()


class Races:
    """Of one domain. Sites are given by their keys. If its client `hides_offsets` from the program, so do reports."""

    def __init__(self, domain: Domain, ledgers: Domain, hides_offsets: bool) -> None:
        self._domain, self._ledgers, self._hides_offsets = domain, ledgers, hides_offsets

    def conflict(self, target: int, first: Mapping[str, int], second: Mapping[str, int], low: int, high: int) -> None:
        if not self._is_new("conflict", *sorted((first["site"], second["site"]))):
            return
        if first["use"] in _HOLDS:
            heading = f"MODE_NOCHECK is false: two ranks hold the lock of {self._rank(target)} at once"
        elif first["use"] in _ATOMIC and second["use"] in _ATOMIC:
            heading = f"accumulates with different elements meet on {self._bytes(target, low, high)}"
        else:
            heading = f"two operations touch {self._bytes(target, low, high)}, with no completion between them"
        pair = sorted((first, second), key=lambda access: (access["rank"], access["operation"]))
        self._say(heading, *map(_step, pair))

    def store(self, target: int, access: Mapping[str, int], completion: int) -> None:
        if self._is_new("store", access["site"]):
            cause = "by a store, or through a window that overlaps this one"
            heading = f"{self._bytes(target, access['low'], access['high'])} change under an unfinished operation"
            self._say(f"{heading}, {cause}", _step(access), (access["rank"], "completes that", completion))

    def buffer(self, fault: str, target: int, access: Mapping[str, int], verb: str, site: int) -> None:
        """`site` is the later line, of which `verb` tells."""
        if self._is_new("buffer", access["site"]):
            what = f"{_VERBS[access['use']]} ({self._bytes(target, access['low'], access['high'])})"
            steps = (access["rank"], what, access["site"]), (access["rank"], verb, site)
            self._say(f"{fault} before its operation is complete", *steps)

    def misuse(self, heading: str, first: _Step, second: _Step) -> None:
        if self._is_new(heading, first[2], second[2]):
            self._say(heading, first, second)

    def _is_new(self, *name: object) -> bool:
        if name in _reported:
            return False
        _reported.add(name)
        fail_at_exit()
        return is_first_to_report(self._ledgers, 1 + zlib.crc32(repr(name).encode()))

    def _rank(self, rank: int) -> str:
        return f"rank {output.job_rank(self._domain, rank)}"

    def _bytes(self, target: int, low: int, high: int) -> str:
        if self._hides_offsets:
            return f"{high - low} bytes that {self._rank(target)} exposes"
        form = hex if low >> 40 else str  # addresses, in a dynamic window
        return f"bytes {form(low)}..{form(high)} of {self._rank(target)}"

    def _say(self, heading: str, *steps: _Step) -> None:
        lines = (f"{self._rank(rank)} {verb} at {output.source(site)}" for rank, verb, site in steps)
        output.say(f"race: {heading}", *lines)


def _step(access: Mapping[str, int]) -> _Step:
    return access["rank"], _VERBS[access["use"]], access["site"]
