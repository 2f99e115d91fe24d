"""Give a new domain the observers that `--check` and `--profile` ask for. Without those it has none."""

import inspect

cimport cython

from osc_rdma._core.target cimport Target
from osc_rdma._diagnosis.checker cimport Scope
from osc_rdma._diagnosis.ledger cimport ledger_size
from osc_rdma._diagnosis.timing cimport counting, is_profiled

from mpi4py import MPI

from osc_rdma._diagnosis import overdue
from osc_rdma._memory.view import View
from osc_rdma._transports import adapter


@cython.final
@cython.internal
cdef class Observers:
    cdef Domain domain
    cdef Scope scope  # or None

    def for_target(self, Target target):
        checker = None if self.scope is None else self.scope.for_target(target)
        return counting(self.domain, target, checker) if is_profiled() else checker

    def close(self):
        if self.scope is not None:
            self.scope.close()


cdef Domain observe(Domain domain, comm, bint is_written):
    """Collective. Return the domain. One that is never written can have no race."""
    cdef bint is_checked = is_written and domain.terms.settings.checks_races
    cdef Observers observers
    if (is_checked or is_profiled()) and not is_for_plugin():
        observers = Observers.__new__(Observers)
        observers.domain = domain
        if is_checked:
            terms = domain.terms._replace(
                flavor=MPI.WIN_FLAVOR_ALLOCATE, memory=View(0, ledger_size(), None), unit=1, alignment=64, drains=False)
            observers.scope = Scope(domain, Domain(comm, terms))
            overdue.start()
        domain.observer = observers
    return domain


cdef bint is_for_plugin() except -1:
    """Whether a plug-in is making a window to move bytes by. Its transfers are not the program's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(adapter):
        frame = frame.f_back
    return frame is not None


cdef EpochChecks checks_for(Domain domain):
    """None unless races are checked."""
    if domain.observer is None or (<Observers>domain.observer).scope is None:
        return None
    return EpochChecks((<Observers>domain.observer).scope)
