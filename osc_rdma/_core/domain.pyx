"""A domain: the memory that the ranks of a team expose to each other, and this rank's targets among them.

It is a window without epochs. A rank that this origin never touches costs one empty place in a list.
"""

import atexit
import os

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS

from osc_rdma._core.create cimport Creation, create
from osc_rdma._core.flush cimport COMPLETE, flush_dirty
from osc_rdma._system cimport progress_hook
from osc_rdma._system.atomics cimport i64, release

from mpi4py import MPI

from osc_rdma._core.connect import connect
from osc_rdma._core.protocols.fragments import pool_for
from osc_rdma._system.errors import Error
from osc_rdma._team.collectives import begin_barrier

# Peers may use a domain that this rank has dropped, so only `close` ends it. Garbage collection starts no collective.
live = set()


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
        self.origin.progress, self.origin.position = <PyObject *>self.team, self.team.position
        atomic_domain = self.plan.atomic_domain
        if atomic_domain is not None:
            self.has_own_atomics = True
            self.defers = atomic_domain.capabilities.needs_target and made.team.threaded and not self.spec.drains
            self.pool = pool_for(atomic_domain)
        live.add(self)
        progress_hook.renew()

    cdef Peer add(self, int rank):
        self.require_open()
        cdef Peer peer
        try:
            peer = connect(self, rank)
        finally:
            self.require_open()  # another thread may have freed the domain meanwhile
        peer.domain, peer.target.origin = self, &self.origin
        if self.observer is not None:
            peer.observer = self.observer.for_peer(peer)
        peer.target.is_observed = peer.observer is not None
        peer.target.has_other_queues = peer.target.is_observed or self.defers
        if self.table[rank] is None:  # or another thread was quicker
            Py_INCREF(peer)
            release(<i64 *>PySequence_Fast_ITEMS(self.table) + rank, <i64><PyObject *>peer)  # for `known_target`
            Py_DECREF(None)
            self.touched.append(peer)
        return self.table[rank]

    cdef Peer checked(self, int rank):
        if not 0 <= rank < self.size:
            raise Error(MPI.ERR_RANK, f"rank {rank} is not among the window's ranks 0..{self.size - 1}")
        return peer_of(self, rank)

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
        return peer_of(self, rank).refusal(low, high)

    cdef int flush_all(self, bint local, int steps) except -1:
        _peers = self.table  # another thread may free the domain during the wait
        return 0 if self.is_freed else flush_dirty(&self.origin, local, steps, True)

    cpdef int complete_all(self, bint local) except -1:
        return self.flush_all(local, COMPLETE)

    cpdef int agree_to_close(self, check) except -1:
        """Collective: return when no rank uses the domain any more; or raise on all, if `check()` raises on one.

        After an interrupt, this goes on where it was.
        """
        if self.closing is None:
            try:
                check()
                self.complete_all(False)
                self.memory.views.clear()  # so that their owners see which ones the program still has
                for peer in self.touched if self.opened_devices is not None else ():
                    if (<Peer>peer).device is not None:
                        (<Peer>peer).device.close_mappings(True)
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
    cdef Peer peer
    self.closed, self.is_freed = reason, True
    for peer in self.touched:
        peer.control.freed = True
        peer.deferred = peer.observer = peer.device = None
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
