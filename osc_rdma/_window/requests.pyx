"""The requests of `Rput` and its kin. They must be the MPI's own, to mix with others in `Waitall` and `Waitany`.

An unfinished transfer gets a generalized request. The MPI polls nothing for those, so a thread drives their
completions and tells it. That thread shares its processor with a program that spins inside the MPI: so it never yields,
which would cost it a whole time slice, but sleeps, from which it is woken at once.
"""

import os
import threading

cimport cython
from posix.resource cimport PRIO_PROCESS, getpriority
from posix.time cimport timespec
from posix.unistd cimport read, write

from osc_rdma._core.domain cimport target_of
from osc_rdma._core.target cimport Target
from osc_rdma._system.atomics cimport i64, now
from osc_rdma._system.linux cimport POLLIN, pollfd, ppoll, schedule
from osc_rdma._transports.endpoint cimport Part

from mpi4py import MPI

from osc_rdma._system import shutdown, worker

cdef extern from "<sys/prctl.h>" nogil:
    enum: PR_SET_TIMERSLACK
    int prctl(int option, unsigned long value)

cdef enum:  # nanoseconds
    SHORTEST_NAP = 20_000
    LONGEST_NAP = 1_000_000
    LINGER = 500_000_000  # before an idle thread ends
    CHECK_EVERY = 100_000_000
    SLICE = 100_000

cdef object Request = MPI.Request, Grequest = MPI.Grequest, start_request = MPI.Grequest.Start
cdef object PROC_NULL = MPI.PROC_NULL

cdef list unfinished = []
cdef i64 arrivals = 0
cdef object thread = None
cdef bint is_napping = False, stopping = False
cdef int bell = -1  # an eventfd


@cython.final
@cython.internal
cdef class Pending:
    cdef Domain domain
    cdef Target target
    cdef Completion completion
    cdef object request  # our own copy of the handle, until it is complete
    cdef bint is_pushed, may_block

    def query(self, status):
        if self.completion.error is not None:
            raise self.completion.error

    def wait(self):
        """In a thread of its own, since the MPI beneath or a plug-in may keep it."""
        try:
            self.completion.wait()
        except MPI.Exception:
            pass  # `query` raises it
        self.complete()

    cdef int fail(self, error) except -1:
        if self.completion.error is None:
            self.completion.error = error
        return self.complete()

    cdef int complete(self) except -1:
        request, self.request = self.request, None
        if request is not None:
            unfinished.remove(self)
            self.domain.requests -= 1
            request.Complete()
        return 0


cdef object request_for(Domain domain, int rank, Completion completion, bint overlaps):
    global arrivals
    cdef Part part = completion.parts
    if part is None or not overlaps:
        completion.wait()
        return domain.team.comm.Isend(None, PROC_NULL)  # the cheapest finished request there is
    if part.next is None and isinstance(part.request, Request):
        return part.request
    cdef Pending pending = Pending.__new__(Pending)
    pending.domain, pending.target, pending.completion = domain, target_of(domain, rank), completion
    pending.may_block = completion.may_block()
    pending.request = start_request(pending.query)
    request = Request(pending.request)
    unfinished.append(pending)
    domain.requests += 1
    if pending.may_block:
        worker.blocking.submit(pending.wait)
    else:
        arrivals += 1
        rouse()
    return request


cdef int complete_flushed(Domain domain) except -1:
    """After a flush, so that a `Test` finds what that has finished."""
    cdef Pending pending
    for pending in unfinished[:]:
        if pending.domain is domain and (pending.target.issued == pending.target.completed or not pending.may_block):
            if pending.completion.test():
                pending.complete()
    return 0


cdef int rouse() except -1:
    global thread, bell, is_napping
    cdef i64 one = 1
    if thread is None:
        if bell < 0:
            bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        shutdown.register(stop, at_exit=True)
        thread = threading.Thread(target=run, name="osc_rdma requests", daemon=True)
        thread.start()
    elif is_napping:
        is_napping = False
        write(bell, &one, sizeof(one))
    return 0


def stop():
    global stopping
    stopping, running = True, thread
    if running is not None and running.is_alive():
        rouse()
        running.join()


def run():
    global thread
    cdef i64 active = now(), checked = active, seen = 0
    schedule(getpriority(PRIO_PROCESS, 0), SLICE)
    prctl(PR_SET_TIMERSLACK, 1000)
    while not stopping:
        if seen != arrivals:  # more are likely to follow, and can leave in one batch
            seen = arrivals
            nap(SHORTEST_NAP, -1, False)
            active = now()
            if seen != arrivals:
                continue
        if advance():
            active = now()
        if now() - checked > CHECK_EVERY:
            checked = now()
            look_for_lost_targets()
        if seen != arrivals:
            continue
        oldest = first_polled()
        if oldest is None and now() - active > LINGER:
            break
        if oldest is None:
            nap(LINGER, -1, True)
        else:
            nap(min(max((now() - active) // 8, <i64>SHORTEST_NAP), <i64>LONGEST_NAP), descriptor_of(oldest), True)
    thread = None


cdef bint advance() except -1:
    """Return whether a request was completed."""
    cdef list polled = [each for each in unfinished if not (<Pending>each).may_block]
    cdef Pending pending
    cdef bint completed = False
    for pending in reversed(polled):  # the newest first, whose acknowledgement covers the others
        try:
            if not pending.is_pushed:
                pending.is_pushed = True
                pending.completion.push()
        except MPI.Exception as error:
            pending.fail(error)
    for pending in polled:
        if pending.completion.test():
            pending.complete()
            completed = True
    return completed


cdef int look_for_lost_targets() except -1:
    cdef Pending pending
    cdef set alive = set()
    for pending in unfinished[:]:
        try:
            if not pending.may_block and pending.target not in alive:
                pending.domain.team.check(pending.target.rank, 0)
                alive.add(pending.target)
        except MPI.Exception as error:
            pending.fail(error)
    return 0


cdef Pending first_polled():
    cdef Pending pending
    for pending in unfinished:
        if not pending.may_block:
            return pending
    return None


cdef int descriptor_of(Pending pending) noexcept:
    cdef Part part = pending.completion.parts
    return -1 if part is None else part.endpoint.descriptor(part)


cdef void nap(i64 nanoseconds, int descriptor, bint for_arrivals) noexcept:
    global is_napping
    cdef pollfd[2] descriptors = [pollfd(bell, POLLIN, 0), pollfd(descriptor, POLLIN, 0)]
    cdef timespec limit
    cdef i64 rings
    limit.tv_sec, limit.tv_nsec = 0, nanoseconds
    is_napping = for_arrivals
    with nogil:
        ppoll(descriptors, 2, &limit, NULL)
        if descriptors[0].revents:
            read(bell, &rings, sizeof(rings))
    is_napping = False
