"""A domain: the memory that the ranks of a team expose to each other, and this rank's targets among them.

It is a window without epochs. A rank that this origin never touches costs one empty place in a list.
"""

import atexit
import os

cimport cython
from cpython.ref cimport Py_INCREF

from osc_rdma._core.create cimport Creation, create
from osc_rdma._core.target cimport raise_completed
from osc_rdma._system cimport progress_hook
from osc_rdma._system.atomics cimport acquire, exchange, fence, fence_release, peek
from osc_rdma._transports.endpoint cimport Completion, new_completion

from mpi4py import MPI

from osc_rdma._core import route
from osc_rdma._core.protocols.fragments import pool_for
from osc_rdma._system.errors import Error
from osc_rdma._team.collectives import begin_barrier
from osc_rdma._transports import plan

# Peers may use a domain that this rank has dropped, so only `close` ends it. Garbage collection starts no collective.
live = set()

cdef dict ACCUMULATES = {  # by identity, since an enum's hash is bytecode
    id(plan.Accumulates.IN_PLACE): IN_PLACE,
    id(plan.Accumulates.FRAGMENTS): FRAGMENTS,
    id(plan.Accumulates.NATIVE): NATIVE,
}


class FenceAwaited(BaseException):
    """Whoever watches a long wait of `agree_to_close` interrupts it with this, if other ranks are in a fence."""


@cython.final
cdef class Domain:
    """Collective. In place of its `WindowSpec`, a rank may give the exception that its arguments raised."""

    def __init__(self, comm, spec):
        cdef Creation made = create(comm, spec)
        self.team, self.number, self.spec, self.plan = made.team, made.number, made.spec, made.plan
        self.memory, self.peers, self.opened_devices = made.memory, made.peers, made.devices
        self.rank, self.size, self.slot = made.team.rank, made.team.size, made.slot
        self.guard, self.held = Guard(self.team, reentrant=True), []
        self.table, self.touched = [None] * self.size, []
        self.accumulates = ACCUMULATES[id(self.plan.accumulates)]
        self.drains = self.spec.drains
        atomic_domain = self.plan.atomic_domain
        if atomic_domain is not None:
            self.has_own_atomics = True
            self.defers = atomic_domain.capabilities.needs_target and made.team.threaded and not self.drains
            self.pool = pool_for(atomic_domain)
        live.add(self)
        progress_hook.renew()

    cdef Target add(self, int rank):
        self.require_open()
        cdef Target target
        try:
            target = route.connect(self, rank)
        finally:
            self.require_open()  # another thread may have freed the domain meanwhile
        if self.observer is not None:
            target.observer = self.observer.for_target(target)
        if self.table[rank] is None:  # or another thread was quicker
            fence_release()  # pairs with the acquire in `known_target`, for callers without the GIL
            self.table[rank] = target
            self.touched.append(target)
        return self.table[rank]

    cdef Target checked(self, int rank):
        if not 0 <= rank < self.size:
            raise Error(MPI.ERR_RANK, f"rank {rank} is not among the window's ranks 0..{self.size - 1}")
        return target_of(self, rank)

    cpdef int require_open(self) except -1:
        if self.closed is not None:
            raise Error(MPI.ERR_WIN, self.closed)
        return 0

    cdef int begin_synchronising(self) except -1:
        """A second call, from a signal handler or a thread, would take the signals that the first one waits for."""
        if self.synchronising:
            raise Error(MPI.ERR_RMA_SYNC, "a Fence, Start or Complete of this rank is still waiting")
        self.synchronising = True
        return 0

    def devices(self):
        """This domain's transport for device memory, which is opened when it is first needed."""
        with self.guard:
            if self.opened_devices is None:
                self.opened_devices = self.plan.devices.open(self.number, self.plan.ruled_out)
            return self.opened_devices

    def explain(self, int rank, i64 low, i64 high):
        """For a `Completion`."""
        return target_of(self, rank).refusal(low, high)

    cdef list dirty(self):
        """The targets that were in the list at this moment."""
        cdef list targets = []
        if self.is_freed:  # the table has gone
            return targets
        spin_lock.lock(&self.dirty_lock)
        cdef PyObject *target = self.first_dirty
        try:
            while target:
                targets.append(<object>target)
                target = (<Target>target).next_dirty
        finally:
            spin_lock.unlock(&self.dirty_lock)
        return targets

    cdef bint is_alone_dirty(self, Target target) noexcept:
        if peek(<i64 *>&self.first_dirty) != <i64><PyObject *>target:
            return False
        return not peek(<i64 *>&target.next_dirty)

    cdef void drop_completed(self) noexcept nogil:
        """One that another thread has completed stays until that thread has looked for its errors."""
        cdef PyObject **place = &self.first_dirty
        spin_lock.lock(&self.dirty_lock)
        while place[0]:
            exchange(&(<Target>place[0]).is_dirty, 0)
            if load(&(<Target>place[0]).issued) == load(&(<Target>place[0]).reported):
                poke(<i64 *>place, <i64>(<Target>place[0]).next_dirty)
            else:
                release(&(<Target>place[0]).is_dirty, 1)
                place = &(<Target>place[0]).next_dirty
        spin_lock.unlock(&self.dirty_lock)

    cpdef int complete_all(self, bint local) except -1:
        """One completion waits for all targets, so their round trips overlap."""
        cdef list dirty = self.dirty() if peek(<i64 *>&self.first_dirty) else None
        cdef Completion completion
        cdef Target target
        if dirty and len(dirty) == 1:
            (<Target>dirty[0]).complete(local)
        elif dirty:
            completion = new_completion(local, None)
            begun = [(target, target.begin_flush(completion)) for target in dirty]
            completion.wait()
            for target, issued in [] if local else begun:
                raise_completed(target, issued)
        fence()
        return 0

    cpdef int report_all(self) except -1:
        """After an error the list stays as it is, so that the next call reports the other targets' errors."""
        cdef Target target
        cdef i64 completed
        if peek(<i64 *>&self.first_dirty):
            for target in self.dirty():
                completed = acquire(&target.completed)
                target.report()
                release(&target.reported, completed)
            if not self.is_freed:
                self.drop_completed()
        return 0

    cpdef int agree_to_close(self, check) except -1:
        """Collective: return when no rank uses the domain any more; or raise on all, if `check()` raises on one.

        After an interrupt, this goes on where it was.
        """
        if self.closing is None:
            try:
                check()
                self.complete_all(False)
                self.memory.views.clear()  # so that their owners see which ones the program still has
                if self.opened_devices is not None:
                    self.opened_devices.let_go()
            except MPI.Exception as error:
                self.complaint = error
            self.closing = begin_barrier(self.team, self.number, self.slot, self.complaint is not None)
        cdef int rank
        while True:
            try:
                rank = self.closing.wait()
                break
            except FenceAwaited:
                self.fences.cross_for_free()
                self.complaint = Error(MPI.ERR_RMA_SYNC, "the ranks are in different collective calls: another is in "
                                                         "Fence or Set_num_notify")
        complaint, self.closing, self.complaint = self.complaint, None, None
        if rank >= 0:
            cause = f"rank {rank} has an epoch open or an unfinished operation, or was interrupted making the window"
            raise complaint or Error(MPI.ERR_RMA_SYNC, cause)
        return 0

    cdef int refuse_to_close(self) except -1:
        """Join the barrier of ranks that are in `agree_to_close`."""
        begin_barrier(self.team, self.number, self.slot, True).wait()
        return 0

    cpdef int close(self, str reason) except -1:
        """Collective, after `agree_to_close`. Threads that are still waiting get an error."""
        if self.has_own_atomics or self.opened_devices is not None or self.guard.depth:
            with self.guard:
                let_go(self, reason)
        else:  # no transport is closed, and to put off signals takes longer than all the rest
            let_go(self, reason)
        live.discard(self)
        observer, self.observer = self.observer, None
        if observer is not None:
            observer.close()
        return 0


cdef int let_go(Domain self, str reason) except -1:
    cdef Target target
    self.closed, self.is_freed = reason, True
    for target in self.touched:
        target.control.freed = True
        target.deferred = target.observer = None
    self.memory.close(self.plan.atomic_domain, self.opened_devices)
    if self.slot is not None:
        self.slot.vacate()
    self.memory = self.spec = self.pool = self.opened_devices = self.slot = self.fences = self.locks = None
    self.table, self.touched, self.held = [None] * self.size, [], []
    self.team.release()
    return 0


def _close_in_child():
    for domain in live:
        domain.closed = "a forked child cannot use its parent's window"


def _outlive_interpreter():
    """Peers may go on using our memory until MPI is finalised, which is after the interpreter has freed its objects."""
    Py_INCREF(live)


os.register_at_fork(after_in_child=_close_in_child)
atexit.register(_outlive_interpreter)
