"""Transfers that need answers from their target before they can go on, where it answers only while it calls MPI.

A communication call must not wait for a busy target. So these are queued, and run in order by the next flush; or, if
none comes within a millisecond, by a thread.
"""

import contextlib
import time
from collections import deque

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._core.regions.region_cache cimport Regions
from osc_rdma._core.route cimport CONTIGUOUS, NATIVE_ACCUMULATE, Protocol
from osc_rdma._core.spans cimport move_to_copy, owner_of
from osc_rdma._core.target cimport mark_dirty
from osc_rdma._transports.endpoint cimport Completion, Endpoint, Part, new_completion
from osc_rdma._transports.transfer cimport ACCUMULATE, ON_DEVICE, ORDINARY, has_device_operand

from osc_rdma._system import worker
from osc_rdma._system.errors import as_error
from osc_rdma._system.signals import Deferral

cdef enum:
    MOST_QUEUED = 1024
    COPIED = 65536  # bytes of a source: an MPI copies small ones at once, and programs have come to count on that


@cython.final
@cython.internal
cdef class Queued:
    cdef Transfer transfer
    cdef object held
    cdef Completion completion  # the caller's, or None
    cdef bint is_done


@cython.final
@cython.internal
cdef class Queue(Endpoint):
    cdef Peer peer
    cdef Step step
    cdef object queued
    cdef bint is_scheduled

    cdef int send(self) except -1:
        if not self.queued:
            return 0
        with self.peer.fragment_lock:
            if self.peer.in_transfer or self.peer.is_staging:  # this very thread is, and has come to a flush
                return 0
            while self.queued:
                with Deferral() as deferral:  # a flush that is interrupted can be repeated; half of an accumulate can't
                    while self.queued and not deferral.caught:
                        self.run(self.queued[0])
        return 0

    cdef int run(self, Queued queued) except -1:
        cdef Completion own = None
        if queued.completion is not None:
            own = new_completion(queued.completion.local, self.peer.domain)
        queued.transfer.completion = NULL if own is None else <PyObject *>own
        self.peer.in_transfer = True
        failure, self.peer.late_error = self.peer.late_error, None  # an earlier transfer's is not this one's
        try:
            self.step(self.peer, &queued.transfer)
            if own is not None:
                own.wait()
        except Exception as error:
            if own is None:
                failure = failure or as_error(error)
            else:
                queued.completion.error = as_error(error)
        finally:
            self.peer.late_error = failure
            self.peer.in_transfer = False
            self.queued.popleft()
            queued.is_done = True
        return 0

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        if not (<Queued>part.request).is_done:
            self.send()
        return True

    def run_soon(self):
        time.sleep(0.001)
        self.is_scheduled = False
        self.send()


cdef bint may_defer(Peer peer, const Transfer *transfer) except -1:
    """Whether the transfer would wait, and can be queued. If it would and can't, run what it must not overtake."""
    cdef Regions regions = <Regions>peer.regions
    cdef Queue queue = <Queue>peer.deferred
    cdef bint must_wait = regions is not None and not regions.is_checked_in(&peer.target)
    if transfer.kind >= ACCUMULATE:
        must_wait |= (queue is not None and len(queue.queued) > 0) or not is_handed_down(peer, transfer)
    if not must_wait or peer.rank == peer.domain.rank:
        return False
    # A notification must need no flush, a range error must come from the call, and devices have their own waits.
    cdef bint on_device = peer.target.memory == ON_DEVICE or has_device_operand(transfer)
    if (regions is None or regions.knows(transfer.target.low, transfer.target.high)) and not (
        transfer.notify or on_device
    ):
        return True
    if queue is not None:
        queue.send()
    return False


cdef inline bint is_handed_down(Peer peer, const Transfer *transfer) except -1:
    cdef Protocol protocol = peer.target.route.choices[<int>transfer.kind][CONTIGUOUS][<int>ORDINARY][0][0].protocol
    return protocol == NATIVE_ACCUMULATE and peer.endpoint.accumulates(transfer.operator)


cdef int defer_transfer(Peer peer, Transfer *transfer, Step step) except -1:
    """Queue a transfer, for which `step` will be called."""
    cdef Queue queue = queue_of(peer, step)
    cdef Queued queued = Queued.__new__(Queued)
    cdef Part part
    cdef bytearray source = None, compare = None
    if len(queue.queued) >= MOST_QUEUED:
        queue.send()
    queued.transfer = transfer[0]
    queued.transfer.aim.is_known = False
    if 0 < transfer.source.bytes <= COPIED:
        source = move_to_copy(&queued.transfer.source)
    if transfer.compare:
        compare = bytearray(transfer.compare[:transfer.target.bytes])
        queued.transfer.compare = compare
    owners = owner_of(&transfer.source), owner_of(&transfer.result), owner_of(&transfer.target)
    queued.held = source, compare, owners
    if transfer.completion:
        queued.completion = <Completion>transfer.completion
        part = queued.completion.add(queue)
        part.request, part.may_block = queued, True
    queue.queued.append(queued)
    mark_dirty(&peer.target)
    if not (queue.is_scheduled or transfer.completion):  # whoever has a completion waits for it
        queue.is_scheduled = True
        with contextlib.suppress(RuntimeError):  # the job may start no more threads, so it is left to the flush
            worker.for_target(peer.rank).submit(queue.run_soon)
    return 0


cdef Queue queue_of(Peer peer, Step step):
    cdef Queue queue
    if peer.deferred is None:
        queue = Queue.__new__(Queue)
        queue.peer, queue.step, queue.queued = peer, step, deque()
        peer.deferred = queue
    return <Queue>peer.deferred
