"""End the domains of arrays and stores that all of their ranks have dropped.

Garbage collection only notes a domain here. The ranks compare their notes in a later collective call, on any
communicator that has them all, and then free what they have in common.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from mpi4py import MPI

from osc_rdma._system.package_lock import locked
from osc_rdma._team.collectives import Exchange

if TYPE_CHECKING:
    from osc_rdma._core.domain import Domain


class Note(NamedTuple):
    domain: Domain
    is_in_use: Callable[[], bool]  # by others than this rank's program
    free: Callable[[], None]  # collective


notes: dict[int, Note] = {}  # by serial number, so that a fence can tell whether there is a new one
_serials = itertools.count(1)
_Allgather = Callable[[], Sequence[int]]


def watch(holder: object, note: Note) -> weakref.finalize[..., object]:
    """`note` must not refer to `holder`."""
    watcher = weakref.finalize(holder, locked(lambda: notes.__setitem__(next(_serials), note)))
    watcher.atexit = False
    return watcher


class Reclaiming:
    """Collective. `begin(row)` makes an allgather, and calling that gives all rows.

    The notes are taken out meanwhile, so that no other thread offers them too.
    """

    def __init__(self, begin: Callable[[Sequence[int]], _Allgather]) -> None:
        taken = {serial: note for serial in list(notes) if (note := notes.pop(serial, None))}
        self._taken = {serial: note for serial, note in taken.items() if not note.domain.closed}
        self._offered = {_name_of(note.domain): note for note in self._taken.values() if not note.is_in_use()}
        self._begin, self._counts = begin, begin([len(self._offered)])
        self._names: _Allgather | None = None

    @classmethod
    def among(cls, domain: Domain) -> Reclaiming:
        """On one domain, beside which other threads may be in collective calls of other domains."""
        return cls(lambda row: Exchange(domain.team, domain.number, False, row).rows)

    def finish(self) -> None:
        """After an interrupt, this goes on where it was, if the allgathers do."""
        if most := max(self._counts()):
            row = [*itertools.chain(*self._offered), *[0, 0] * (most - len(self._offered))]
            self._names = self._names or self._begin(row)
            table = self._names()
            offers = Counter(zip(table[::2], table[1::2], strict=True))
            for name, note in sorted(self._offered.items()):
                if offers[name] == note.domain.size:
                    with contextlib.suppress(MPI.Exception):  # which ranks outside that domain would not share
                        note.free()
        while self._taken:
            serial, note = self._taken.popitem()
            if not note.domain.closed:  # one that was not offered stays new, so that the next fence looks again
                notes[serial if _name_of(note.domain) in self._offered else next(_serials)] = note


def _name_of(domain: Domain) -> tuple[int, int]:
    """The same on all of its ranks, and no other live domain's."""
    return domain.team.nonces[0], domain.peers.of(0).control
