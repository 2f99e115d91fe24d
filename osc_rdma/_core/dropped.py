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

from osc_rdma._system.signals import Deferral
from osc_rdma._team.collectives import Exchange

if TYPE_CHECKING:
    from osc_rdma._core.domain import Domain


class Note(NamedTuple):
    domain: Domain
    is_in_use: Callable[[], bool]  # by others than this rank's program
    free: Callable[[], None]  # collective


notes: dict[int, Note] = {}  # by serial number, so that a fence can tell whether there is a new one
_serials = itertools.count(1)


def watch(holder: object, note: Note) -> weakref.finalize[..., object]:
    """`note` must not refer to `holder`."""
    watcher = weakref.finalize(holder, lambda: notes.__setitem__(next(_serials), note))
    watcher.atexit = False
    return watcher


def reclaim(allgather: Callable[[Sequence[int]], Sequence[int]]) -> None:
    """Collective, with signals deferred. The notes are taken out meanwhile, so no other thread offers them too."""
    taken = {serial: note for serial in list(notes) if (note := notes.pop(serial, None)) and not note.domain.closed}
    offered = {_name_of(note.domain): note for note in taken.values() if not note.is_in_use()}
    try:
        if most := max(allgather([len(offered)])):
            table = allgather([*itertools.chain(*offered), *[0, 0] * (most - len(offered))])
            votes = Counter(zip(table[::2], table[1::2], strict=True))
            for name, note in sorted(offered.items()):
                if votes[name] == note.domain.size:
                    with contextlib.suppress(MPI.Exception):  # which ranks outside that domain would not share
                        note.free()
    finally:
        notes.update({serial: note for serial, note in taken.items() if not note.domain.closed})


def reclaim_among(domain: Domain) -> None:
    """Collective on one domain, beside which other threads may be in collective calls of other domains."""

    def allgather(row: Sequence[int]) -> Sequence[int]:
        exchange = Exchange(domain.team, domain.number, False, row)
        exchange.wait()
        return exchange.rows()

    with Deferral():
        reclaim(allgather)


def _name_of(domain: Domain) -> tuple[int, int]:
    """The same on all of its ranks, and no other live domain's."""
    return domain.team.nonces[0], domain.peers.of(0).control
