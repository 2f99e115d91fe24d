"""Make a domain with the observers that `--check` and `--profile` ask for. Without those, this is never imported."""

from __future__ import annotations

import threading
from typing import Any

from mpi4py import MPI

from osc_rdma._core.domain import Domain
from osc_rdma._core.target import Peer
from osc_rdma._core.window_spec import WindowSpec
from osc_rdma._diagnosis.profile.timing import Counting
from osc_rdma._diagnosis.races import ledger, messages, order, overdue
from osc_rdma._diagnosis.races.checker import Scope
from osc_rdma._diagnosis.races.epoch_checks import EpochChecks
from osc_rdma._diagnosis.races.order import Board
from osc_rdma._diagnosis.races.reports import Races
from osc_rdma._diagnosis.races.steps import Steps
from osc_rdma._memory.view import View
from osc_rdma._system import defaults
from osc_rdma._transports.endpoint import Endpoint

_creating: set[int] = set()  # the threads that are in `observed_domain`


class Observers:
    """Of one domain. It has a `scope` if races are checked."""

    def __init__(self, scope: Scope | None, is_written: bool, is_profiled: bool) -> None:
        self._scope, self._is_written, self._is_profiled = scope, is_written, is_profiled
        self._steps = None if scope is None else Steps(scope)

    def for_peer(self, peer: Peer) -> Endpoint | None:
        checker = self._scope.for_peer(peer) if self._scope is not None and self._is_written else None
        return Counting(peer, checker) if self._is_profiled else checker

    def epoch_checks(self) -> EpochChecks | None:
        return None if self._scope is None else EpochChecks(self._scope)

    def note(self, step: str, *details: object) -> Any:
        """Tell `--check` of a step that orders accesses, or that lets the program at its own memory: see steps.pyx."""
        return None if self._steps is None else getattr(self._steps, step)(*details)

    def close(self) -> None:
        if self._scope is not None:
            self._scope.close()
        else:  # its ranks have just met
            order.listen()


def observed_domain(
    comm: MPI.Intracomm, spec: WindowSpec, is_written: bool, synchronises: bool, hides_offsets: bool
) -> Domain:
    """Collective. A domain that is never written can have no race, though its client may say that it `synchronises`.

    One that is made during the creation of another is a plug-in's, to move bytes by. Nobody observes that, since its
    transfers are not the program's.
    """
    if (thread := threading.get_ident()) in _creating:
        return Domain(comm, spec)
    _creating.add(thread)
    try:
        domain = Domain(comm, spec)
        is_checked = spec.settings.checks_races and (is_written or synchronises)
        scope = _new_scope(domain, comm, hides_offsets) if is_checked else None
    finally:
        _creating.remove(thread)
    domain.observer = Observers(scope, is_written, defaults.profile is not None)
    return domain


def _new_scope(domain: Domain, comm: MPI.Intracomm, hides_offsets: bool) -> Scope:
    spec = domain.spec._replace(
        flavor=MPI.WIN_FLAVOR_ALLOCATE, memory=View(0, ledger.SIZE, None), unit=1, alignment=64, drains=False
    )
    ledgers = Domain(comm, spec)
    overdue.start()
    messages.watch()
    return Scope(Board(domain, ledgers, Races(ledgers, hides_offsets)))
