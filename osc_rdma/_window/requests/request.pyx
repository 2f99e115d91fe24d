"""The requests of `Rput` and its kin. They must be the MPI's own, to mix with others in `Waitall` and `Waitany`.

An unfinished transfer gets a generalized request, which a thread drives. It is quicker to do without the thread, so
`Wait` drives its own request, and mpi4py's `Waitall` is wrapped to drive those that it is given.
"""

import functools
import sys

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.string cimport memcpy

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.target cimport Peer, is_pending
from osc_rdma._system.atomics cimport fence_acq_rel
from osc_rdma._transports.endpoint cimport Part
from osc_rdma._window.requests.generalized cimport HANDLE_SIZE, Generalized, handle_of
from osc_rdma._window.requests.pending cimport (
    Pending, all_polled, complete_finished, completing, count_requests, pendings, polled, raise_failures, spares,
    waited_in,
)
from osc_rdma._window.requests.request_thread cimport is_running, note_self_served, wake_thread

from mpi4py import MPI

from osc_rdma._system import shutdown as _shutdown
from osc_rdma._system import immutable, worker
from osc_rdma._system.package_lock import locked
from osc_rdma._system.wait import until

cdef object PROC_NULL = MPI.PROC_NULL, NativeRequest = MPI.Request
cdef tuple NO_ARGUMENTS = ()

cdef object shutdown = _shutdown, is_finalizing = sys.is_finalizing
cdef object finished = None  # a handle that stands for every finished request; False if the MPI has none


class Request(MPI.Request):
    """A request of a transfer that was unfinished when its call returned."""

    __slots__ = ("_pending",)

    @locked
    def Wait(self, status=None):
        """Wait for the transfer to complete."""
        cdef Pending pending = getattr(self, "_pending", None)
        if pending is not None and pending.generalized is not None:
            note_self_served(1)
            pending.wait()
        try:
            return NativeRequest.Wait(self, status)
        except MPI.Exception:
            if pending is None or pending.completion.error is None:
                raise
        raise pending.completion.error  # which names the cause


cdef type OurRequest = Request


cdef inline object copy_of(kind, handle):
    request = (<PyTypeObject *>kind).tp_new(<type>kind, <PyObject *>NO_ARGUMENTS, NULL)
    memcpy(handle_of(request), handle_of(handle), HANDLE_SIZE)
    return request


cdef object finished_request(Domain domain):
    """A send to no process. Most MPIs give all of those one predefined handle, so they need not be asked each time."""
    global finished
    fence_acq_rel()  # as in a local flush
    if finished is None:
        first, second = [domain.team.comm.Isend(None, PROC_NULL) for _ in range(2)]
        # Equal handles may also be one object that counts its references. MPICH and its kin mark the predefined ones.
        is_predefined = MPI.get_vendor()[0] == "Open MPI" or (HANDLE_SIZE == 4 and first.handle >> 30 & 3 == 1)
        finished = NativeRequest(first) if first == second and is_predefined else False
        NativeRequest.Waitall([first, second])
    return domain.team.comm.Isend(None, PROC_NULL) if finished is False else copy_of(NativeRequest, finished)


cdef object request_for(Domain domain, int rank, Completion completion, bint overlaps):
    cdef Part part = completion.parts
    if part is None or not overlaps or shutdown.has_begun or is_finalizing():
        completion.wait()
        return finished_request(domain)
    if part.next is None and part.request is not None and isinstance(part.request, NativeRequest):
        return part.request
    cdef Pending pending = Pending.__new__(Pending)
    pending.domain, pending.peer, pending.completion = domain, peer_of(domain, rank), completion
    pending.generalized = spares.pop() if spares else Generalized()
    request = copy_of(OurRequest, pending.generalized.handle)
    request._pending = pending
    count_requests(domain, 1)
    pendings[pending] = None
    try:
        if completion.may_block():  # in the MPI beneath, or in a plug-in
            worker.for_target(rank).submit(pending.wait_in_worker)
        else:
            pending.leave_to_thread()
            wake_thread()
    except (RuntimeError, OSError):  # the job may start no more threads, or open no more files
        pending.wait()
    return request


def wrap_waitall():
    for name in ("Waitall", "waitall"):
        method = finishing_ours_first(getattr(NativeRequest, name))
        immutable.set_attributes(NativeRequest, {name: classmethod(locked(method))})


cdef object finishing_ours_first(native):
    """The function for a class method that does what `native`, mpi4py's `Waitall` or `waitall`, does."""

    @functools.wraps(native.__func__)
    @cython.binding(True)
    def wait_all(cls, /, *args, **kwargs):
        if polled:
            finish_ours(args[0] if args else kwargs.get("requests"), wants_statuses=len(args) + len(kwargs) > 1)
        return native(*args, **kwargs)

    return wait_all


cdef int finish_ours(requests, bint wants_statuses) except -1:
    """What a worker has is left to it: a transport that blocks may give the native requests no progress."""
    if type(requests) is not list and type(requests) is not tuple:  # reading any other may run the program's code
        return 0
    cdef tuple given = tuple(requests)  # another thread may change a list
    cdef list ours = ours_among(given), taken = []  # from the thread
    cdef Pending pending
    cdef Py_ssize_t index
    # MPICH aborts on a null request beside a generalized one of the program's, so beside others none is made null.
    cdef bint recycles = not wants_statuses and MPI.Is_initialized()
    for pending in ours:
        if pending is None or (pending.generalized is not None and not pending.is_polled):
            recycles = False
        elif pending.is_polled:
            pending.take_from_thread()
            taken.append(pending)
    if taken:
        note_self_served(len(ours))
        wait_for_transfers(taken)
    for index in range(len(ours) if recycles and is_running() else 0):  # it is the thread that frees the spares
        (<Pending>ours[index]).recycle(given[index])
    for pending in taken:
        pending.complete()
    return 0


cdef list ours_among(tuple requests):
    """For each request its `Pending`, or None."""
    cdef list ours = []
    for request in requests:
        if type(request) is OurRequest:
            ours.append(getattr(request, "_pending", None))
        elif isinstance(request, NativeRequest):
            ours.append(None)
        else:  # mpi4py refuses the call, without waiting
            return []
    return ours


cdef int wait_for_transfers(list taken) except -1:
    """Like any wait of ours, this gives MPI progress."""
    cdef Pending pending
    cdef Peer pushed = None
    try:
        for pending in reversed(taken):  # the newest first, whose acknowledgement covers the others
            if pending.peer is pushed:
                pending.count_as_pushed()  # its wait sends whatever is left
            else:
                pushed = pending.peer
                pending.push()
        for pending in taken:
            if pending.generalized is not None:
                pending.wait_for_transfer()
    except BaseException:  # an interrupt: the program may go on with a call that relies on the thread
        for pending in taken:
            if pending.generalized is not None:
                pending.leave_to_thread()
        wake_thread()
        raise
    return 0


cdef int complete_flushed(Domain domain, int rank) except -1:
    """After a flush of one rank, or of all if it is negative: so that a `Test` finds what that has finished."""
    cdef Pending pending
    complete_finished([pending for pending in all_polled() if pending.domain is domain])
    for pending in list(pendings):
        if pending.domain is domain and not pending.is_polled and not is_pending(&pending.peer.target):
            pending.wait()
    if completing:  # other threads have yet to tell the MPI of what they have found finished
        until(lambda: not completing, domain.team)
    return raise_failures(domain, rank)


cdef int wait_for_workers(Domain domain) except -1:
    """Before a flushed domain is closed: a worker may still be in a call of its transport."""
    if domain in waited_in:
        until(lambda: domain not in waited_in, domain.team)
    return 0
