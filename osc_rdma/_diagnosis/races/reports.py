"""The reports of `--check`. Each is made once for a pair of lines, and makes the job's exit status non-zero."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping

from mpi4py import MPI

from osc_rdma._core.domain import Domain
from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.races import unseen
from osc_rdma._diagnosis.races.exit_status import fail_at_exit
from osc_rdma._diagnosis.races.ledger import is_first_to_report

_VERBS = (  # by `Use`
    *("gets", "puts", "reads atomically", "accumulates", "holds it shared", "holds it exclusively"),
    *("reads its memory", "writes its memory", "writes its memory before its call", "uses its memory"),
)
_ATOMIC, _HOLDS, _FOUND_STORE = (2, 3), (4, 5), 8
_UNSEEN = "most reads of a rank's own memory, and races that only another order of locks or atomics would show"
_BLIND_SPOTS = (  # by `BlindSpot`
    "some races between ranks that are a multiple of 16 apart",
    "races across the use of a file, or across a message between ranks that share no window",
    "some stores in loops that do little but synchronise",
    "most stores to memory that is dynamic, in two windows, on a GPU, or larger than 32 MiB",
    "some blocks of operations that have hundreds",
    "races with thousands of other accesses in between",
    "a missing flush or wait, after thousands of operations or a second",
    "misuse of buffers that are on a GPU, or larger than 16 MiB",
)

_Step = tuple[int, str, int]  # a rank, what it does, and the site
_reported: set[tuple[object, ...]] = set()


class Races:
    """Of one domain. Sites are given by their keys. If its client `hides_offsets` from the program, so do reports."""

    def __init__(self, ledgers: Domain, hides_offsets: bool) -> None:
        self._ledgers, self._hides_offsets = ledgers, hides_offsets

    def conflict(
        self, target: int, first: Mapping[str, int], second: Mapping[str, int], low: int, high: int, is_certain: bool
    ) -> None:
        sites = sorted(access["site"] for access in (first, second) if access["use"] != _FOUND_STORE)
        name = ("conflict", *sites) if len(sites) == 2 else ("store", *sites)
        if name in _reported or (not is_certain and unseen.reason()) or not self._is_new(*name):
            return
        if first["use"] in _HOLDS:
            heading = f"MODE_NOCHECK is false: two ranks may hold the lock of {self._rank(target)} at once"
        elif first["use"] in _ATOMIC and second["use"] in _ATOMIC:
            heading = f"accumulates with different elements meet on {self._bytes(target, low, high)}"
        else:
            heading = f"two accesses touch {self._bytes(target, low, high)}, and nothing orders them"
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

    def misuse(self, heading: str, *steps: _Step) -> None:
        if self._is_new(heading, *(step[2] for step in steps)):
            self._say(heading, *steps)

    @staticmethod
    def conclude(accesses: int, why_unordered: str | None, blind_spots: int) -> None:
        """The job's closing line."""
        blind = _UNSEEN
        if reason := why_unordered or unseen.reason():
            blind = f"races between accesses that were not unfinished together, since {reason}"
        elif hit := [text for bit, text in enumerate(_BLIND_SPOTS) if blind_spots >> bit & 1]:
            blind += f". Nor, in this run: {'; '.join(hit)}"
        output.write(f"osc_rdma --check: {accesses:,} accesses checked. Not seen: {output.plain(blind)}.\n")

    def _is_new(self, *name: object) -> bool:
        if name in _reported:
            return False
        _reported.add(name)
        fail_at_exit()
        with contextlib.suppress(MPI.Exception):  # rank 0 has ended
            return is_first_to_report(self._ledgers, 1 + zlib.crc32(repr(name).encode()))
        return True

    def _rank(self, rank: int) -> str:
        return f"rank {output.job_rank(self._ledgers, rank)}"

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
