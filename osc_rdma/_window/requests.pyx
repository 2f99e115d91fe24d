"""The requests of `Rput` and its kin. They must be the MPI's own, to mix with others in `Waitall` and `Waitany`.

An unfinished transfer gets a generalized request. The MPI polls nothing for those, so a thread drives their
completions and tells it. That thread shares its processor with a program that spins inside the MPI: so it never yields,
which would cost it a whole time slice, but sleeps, from which it is woken at once.

The program lets go of the GIL when it has begun its transfers and comes to wait. So the thread gets the GIL just then,
and sends them as one batch. Starting a generalized request would let go of it too soon, so the thread keeps spares.
"""

import os
import sys
import threading

cimport cython
from posix.resource cimport PRIO_PROCESS, getpriority
from posix.time cimport timespec
from posix.unistd cimport read, write

from osc_rdma._core.domain cimport target_of
from osc_rdma._core.target cimport Target
from osc_rdma._system.atomics cimport acquire, i64, now
from osc_rdma._system.linux cimport POLLIN, pollfd, ppoll, schedule
from osc_rdma._transports.endpoint cimport Part

from mpi4py import MPI

from osc_rdma._system import shutdown, worker
from osc_rdma._system.errors import as_error
from osc_rdma._system.wait import until

cdef extern from "<sys/prctl.h>" nogil:
    enum: PR_SET_TIMERSLACK
    int prctl(int option, unsigned long value)

cdef enum:  # nanoseconds
    SHORTEST_NAP = 20_000
    LONGEST_NAP = 1_000_000
    DOZE = 250_000        # between looks at a program that waits for each request by itself, and so needs no help
    LINGER = 500_000_000  # before an idle thread ends
    CHECK_EVERY = 100_000_000
    SLICE = 100_000

cdef enum:
    MOST_SPARES = 256
    MOST_DOZES = 40

cdef object PROC_NULL = MPI.PROC_NULL, NativeRequest = MPI.Request

cdef dict polled = {}    # the keys: what the thread drives, oldest first
cdef dict blocking = {}  # and what a worker waits for
cdef list waited_in = []  # the domains of those that a worker is in the midst of
cdef i64 unpushed = 0    # of `polled`; the thread reads this without the GIL
cdef i64 self_served = 0  # requests in a row that their own `Wait` has finished
cdef i64 completing = 0  # threads that are telling the MPI, without the GIL, of a request that is in neither dict
cdef list spares = []
cdef object thread = None
cdef bint wants_bell = False, stopping = False
cdef int bell = -1  # an eventfd


class Request(MPI.Request):
    """A request of a transfer that was unfinished when its call returned."""

    __slots__ = ("_pending",)

    def Wait(self, status=None):
        """Wait for the transfer to complete."""
        global self_served
        cdef Pending pending = getattr(self, "_pending", None)
        if pending is not None and pending.handle is not None:
            self_served += 1
            pending.wait()
        return NativeRequest.Wait(self, status)


@cython.final
@cython.internal
cdef class Pending:
    cdef Domain domain
    cdef Target target
    cdef Completion completion
    cdef object handle  # our own copy of the request, until it is complete
    cdef bint is_pushed

    def query(self, status):
        if self.completion is not None and self.completion.error is not None:
            raise self.completion.error

    def wait(self):
        try:
            self.completion.wait()
        except MPI.Exception:
            pass  # `query` raises it
        self.complete()

    def wait_in_worker(self):
        waited_in.append(self.domain)
        try:
            self.wait()
        except Exception as error:
            self.fail(error)
        finally:
            waited_in.remove(self.domain)

    cdef int push(self) except -1:
        global unpushed
        self.is_pushed = True
        unpushed -= 1
        try:
            return self.completion.push()
        except MPI.Exception as error:
            return self.fail(error)

    cdef int fail(self, error) except -1:
        if self.completion.error is None:
            self.completion.error = as_error(error)
        return self.complete()

    cdef int complete(self) except -1:
        global unpushed, completing
        handle, self.handle = self.handle, None
        if handle is None:
            return 0
        if polled.pop(self, False) is None and not self.is_pushed:
            unpushed -= 1
        self.is_pushed = True
        blocking.pop(self, None)
        completing += 1
        try:
            handle.Complete()
        finally:
            completing -= 1
            self.domain.requests -= 1
        return 0


cdef object new_request():
    cdef Pending pending = Pending.__new__(Pending)
    pending.handle = MPI.Grequest.Start(pending.query)
    request = Request(pending.handle)
    request._pending = pending
    return request


cdef object request_for(Domain domain, int rank, Completion completion, bint overlaps):
    global unpushed
    cdef Part part = completion.parts
    if part is None or not overlaps or shutdown.has_begun or sys.is_finalizing():
        completion.wait()
        return domain.team.comm.Isend(None, PROC_NULL)  # the cheapest finished request there is
    if part.next is None and isinstance(part.request, NativeRequest):
        return part.request
    request = spares.pop() if spares else new_request()
    cdef Pending pending = request._pending
    pending.domain, pending.target, pending.completion = domain, target_of(domain, rank), completion
    domain.requests += 1
    try:
        if completion.may_block():  # in the MPI beneath, or in a plug-in
            blocking[pending] = None
            worker.for_target(rank).submit(pending.wait_in_worker)
        else:
            polled[pending] = None
            unpushed += 1
            rouse()
    except RuntimeError:  # the job may start no more threads
        pending.wait()
    return request


cdef int complete_flushed(Domain domain) except -1:
    """After a flush, so that a `Test` finds what that has finished."""
    cdef Pending pending
    complete_finished([pending for pending in polled if pending.domain is domain])
    for pending in list(blocking):
        if pending.domain is domain and pending.target.issued == pending.target.completed:
            pending.wait()
    if completing:
        until(lambda: not completing, domain.team)
    return 0


cdef int wait_for_workers(Domain domain) except -1:
    """Before a flushed domain is closed: a worker may still be in a call of its transport."""
    if domain in waited_in:
        until(lambda: domain not in waited_in, domain.team)
    return 0


cdef Py_ssize_t complete_finished(list pendings) except -1:
    """Return how many there were. A lane finishes in order, so it is asked no more once it has said no."""
    cdef Pending pending
    cdef Part part
    cdef set stalled = set()
    cdef Py_ssize_t count = 0
    for pending in pendings:
        part = pending.completion.parts
        if stalled and part is not None and (part.endpoint, part.lane) in stalled:
            continue
        if pending.completion.test():
            pending.complete()
            count += 1
        elif (part := pending.completion.parts) is not None:
            stalled.add((part.endpoint, part.lane))
    return count


cdef int rouse() except -1:
    global thread, bell, wants_bell
    cdef i64 one = 1
    if thread is None:
        if bell < 0:
            bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        shutdown.register(stop, at_exit=True)
        thread = threading.Thread(target=run, name="osc_rdma requests", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            thread = None
            raise
    elif wants_bell:
        wants_bell = False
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
    schedule(getpriority(PRIO_PROCESS, 0), SLICE)
    prctl(PR_SET_TIMERSLACK, 1000)
    while True:
        try:
            serve()
        except Exception as error:
            for pending in list(polled):
                (<Pending>pending).fail(error)
        while spares:
            request = spares.pop()
            (<Pending>request._pending).handle.Complete()
            (<Pending>request._pending).handle = None
            request.Free()
        if stopping or not polled:
            thread = None
            return


cdef int serve() except -1:
    """Until there has been nothing to do for a while."""
    global self_served
    cdef i64 active = now(), checked = active, most = 0
    cdef bint keeps_spares = MPI.Is_initialized()  # the end of a session would come unannounced
    cdef Pending pending
    while not stopping and (polled or now() - active < LINGER):
        if unpushed:
            for pending in list(reversed(polled)):  # the newest first, whose acknowledgement covers the others
                if not pending.is_pushed:
                    pending.push()
            most = min(max(most, len(polled)), <i64>MOST_SPARES)
            while keeps_spares and len(spares) < most:
                spares.append(new_request())
            active = now()
        if complete_finished(list(polled)):
            active, self_served = now(), 0
        if now() - checked > CHECK_EVERY:
            checked = now()
            look_for_lost_targets()
        if unpushed or stopping:
            continue
        if polled:
            pending = next(iter(polled))
            nap(min(max((now() - active) // 8, <i64>SHORTEST_NAP), <i64>LONGEST_NAP), descriptor_of(pending))
        elif self_served:
            doze()
            active = now()
        else:
            nap(LINGER, -1)
    return 0


cdef int look_for_lost_targets() except -1:
    cdef Pending pending
    cdef set alive = set()
    for pending in list(polled):
        try:
            if pending.target not in alive:
                pending.domain.team.check(pending.target.rank, 0)
                alive.add(pending.target)
        except MPI.Exception as error:
            pending.fail(error)
    return 0


cdef int descriptor_of(Pending pending) noexcept:
    cdef Part part = pending.completion.parts
    return -1 if part is None else part.endpoint.descriptor(part)


cdef void nap(i64 nanoseconds, int descriptor) noexcept:
    global wants_bell
    cdef pollfd[2] descriptors = [pollfd(bell, POLLIN, 0), pollfd(descriptor, POLLIN, 0)]
    cdef timespec limit
    cdef i64 rings
    limit.tv_sec, limit.tv_nsec = 0, nanoseconds
    wants_bell = True
    with nogil:
        ppoll(descriptors, 2, &limit, NULL)
        if descriptors[0].revents:
            read(bell, &rings, sizeof(rings))
    wants_bell = False


cdef void doze() noexcept:
    """Sleep deaf to the bell, until a request is unfinished and the program has stopped waiting for its own."""
    global self_served
    cdef timespec limit
    cdef i64 seen
    cdef int idle = 0
    limit.tv_sec, limit.tv_nsec = 0, DOZE
    with nogil:
        while idle < MOST_DOZES:
            seen = acquire(&self_served)
            ppoll(NULL, 0, &limit, NULL)
            if acquire(&self_served) != seen and acquire(&unpushed) <= 1:
                idle = 0
            elif acquire(&unpushed):
                break
            else:
                idle += 1
    self_served = 0
