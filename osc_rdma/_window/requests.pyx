"""The requests of `Rput` and its kin. They must be the MPI's own, to mix with others in `Waitall` and `Waitany`.

An unfinished transfer gets a generalized request. The MPI polls nothing for those, so a thread drives their
completions and tells it. That thread shares its processor with a program that spins inside the MPI: so it never yields,
which would cost it a whole time slice, but sleeps, from which it is woken at once.

The program lets go of the GIL when it has begun its transfers and comes to wait. So the thread gets the GIL just then,
and sends them as one batch. Starting a generalized request would let go of it too soon, so the thread keeps spares.

It is quicker still to do without the thread. So `Wait` drives its own request, as does the `Waitall` that `install`
puts in place, and the thread dozes while the program keeps calling those.
"""

import functools
import os
import sys
import threading

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.string cimport memcpy
from posix.resource cimport PRIO_PROCESS, getpriority
from posix.time cimport timespec
from posix.unistd cimport read, write

from osc_rdma._core.domain cimport target_of
from osc_rdma._core.target cimport Target, is_pending
from osc_rdma._system.atomics cimport acquire, fence_acq_rel, i64, now
from osc_rdma._system.linux cimport POLLIN, pollfd, ppoll, schedule
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._transports.endpoint cimport Part

from mpi4py import MPI

from osc_rdma._system import shutdown as _shutdown
from osc_rdma._system import worker
from osc_rdma._system.errors import as_error
from osc_rdma._system.package_lock import locked
from osc_rdma._system.wait import until

cdef extern from "<sys/prctl.h>" nogil:
    enum: PR_SET_TIMERSLACK
    int prctl(int option, unsigned long value)

cdef enum:  # nanoseconds
    SHORTEST_NAP = 20_000
    LONGEST_NAP = 1_000_000
    DOZE = 250_000        # between looks at a program that finishes its requests by itself, and so needs no help
    LINGER = 500_000_000  # before an idle thread ends
    CHECK_EVERY = 100_000_000
    SLICE = 100_000

cdef enum:
    MOST_SPARES = 256
    MOST_DOZES = 40

cdef object PROC_NULL = MPI.PROC_NULL, NativeRequest = MPI.Request, NULL_REQUEST = MPI.REQUEST_NULL
cdef tuple NO_ARGUMENTS = ()
cdef Py_ssize_t HANDLE_OFFSET = MPI._addressof(NULL_REQUEST) - id(NULL_REQUEST)
cdef Py_ssize_t HANDLE_SIZE = MPI._sizeof(NULL_REQUEST)

cdef object shutdown = _shutdown, is_finalizing = sys.is_finalizing
cdef object finished = None  # a handle that stands for every finished request; False if the MPI has none

cdef dict pendings = {}   # the keys: what is unfinished, oldest first
cdef i64 polled = 0       # of those, how many the thread drives; a worker or a `Waitall` waits for the others
cdef list waited_in = []  # the domains of those that a worker is in the midst of
cdef i64 unpushed = 0     # requests; the thread reads this and the next two without the GIL
cdef i64 self_served = 0  # calls of `Wait` and `Waitall` in a row that have finished their own requests
cdef i64 last_batch = 0   # how many requests the latest of those had
cdef i64 completing = 0   # threads that are telling the MPI, without the GIL, of a request that has left `pendings`
cdef list spares = []
cdef object thread = None
cdef bint wants_bell = False
cdef int bell = -1  # an eventfd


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
        return NativeRequest.Wait(self, status)


cdef type OurRequest = Request


@cython.final
@cython.internal
cdef class Generalized:
    """A generalized request. One that the MPI has not been told to complete can serve another transfer."""

    cdef object handle
    cdef Completion completion  # None while it is a spare

    def __cinit__(self):
        self.handle = MPI.Grequest.Start(self.query)

    def query(self, status):
        with cython.critical_section(package_lock):
            if self.completion is not None and self.completion.error is not None:
                raise self.completion.error


@cython.final
@cython.internal
cdef class Pending:
    cdef Domain domain
    cdef Target target
    cdef Completion completion
    cdef Generalized generalized  # None once the transfer is over
    cdef bint is_polled           # it counts in `polled`
    cdef bint needs_push          # it counts in `unpushed`

    cdef int wait_for_transfer(self) except -1:
        try:
            self.completion.wait()
        except MPI.Exception:
            pass  # `query` raises it
        return 0

    cdef int wait(self) except -1:
        self.wait_for_transfer()
        return self.complete()

    def wait_in_worker(self):
        waited_in.append(self.domain)
        try:
            self.wait()
        except Exception as error:
            self.fail(error)
        finally:
            waited_in.remove(self.domain)

    cdef int leave_to_thread(self) except -1:
        global polled, unpushed
        polled += not self.is_polled
        unpushed += not self.needs_push
        self.is_polled = self.needs_push = True
        return 0

    cdef void take_from_thread(self) noexcept:
        global polled
        polled -= self.is_polled
        self.is_polled = False

    cdef void count_as_pushed(self) noexcept:
        global unpushed
        unpushed -= self.needs_push
        self.needs_push = False

    cdef int push(self) except -1:
        if not self.needs_push:
            return 0
        self.count_as_pushed()
        try:
            return self.completion.push()
        except MPI.Exception as error:
            return self.fail(error)

    cdef int fail(self, error) except -1:
        if self.completion.error is None:
            self.completion.error = as_error(error)
        return self.complete()

    cdef Generalized withdraw(self):
        cdef Generalized generalized = self.generalized
        self.generalized = None
        self.count_as_pushed()
        self.take_from_thread()
        del pendings[self]
        return generalized

    cdef int complete(self) except -1:
        global completing
        if self.generalized is None:
            return 0
        cdef Generalized generalized = self.withdraw()
        completing += 1
        try:
            generalized.handle.Complete()
        finally:
            completing -= 1
            self.domain.requests -= 1
        return 0

    cdef bint can_recycle(self) noexcept:
        if self.generalized is None or self.completion.error is not None:
            return False
        return thread is not None and len(spares) < MOST_SPARES  # it is the thread that frees them

    cdef int recycle(self, request) except -1:
        """Make `request` null, as a wait would. To tell the MPI and start anew costs as much as a small transfer."""
        cdef Generalized generalized = self.withdraw()
        memcpy(handle_of(request), handle_of(NULL_REQUEST), HANDLE_SIZE)
        self.domain.requests -= 1
        generalized.completion = None
        spares.append(generalized)
        return 0


cdef inline char *handle_of(request) noexcept:
    return <char *><PyObject *>request + HANDLE_OFFSET


cdef list all_polled():
    cdef Pending pending
    return [pending for pending in list(pendings) if pending.is_polled] if polled else []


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
        is_predefined = HANDLE_SIZE > 4 or first.handle >> 30 & 3 == 1  # MPICH and its kin count references to others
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
    pending.domain, pending.target, pending.completion = domain, target_of(domain, rank), completion
    pending.generalized = spares.pop() if spares else Generalized()
    pending.generalized.completion = completion
    request = copy_of(OurRequest, pending.generalized.handle)
    request._pending = pending
    domain.requests += 1
    pendings[pending] = None
    try:
        if completion.may_block():  # in the MPI beneath, or in a plug-in
            worker.for_target(rank).submit(pending.wait_in_worker)
        else:
            pending.leave_to_thread()
            rouse()
    except RuntimeError:  # the job may start no more threads
        pending.wait()
    return request


def finishing_ours_first(native):
    """The function for a class method that does what `native`, mpi4py's `Waitall` or `waitall`, does."""

    @functools.wraps(native.__func__)
    @cython.binding(True)
    def wait_all(cls, /, *args, **kwargs):
        if polled or completing:
            finish_ours(args[0] if args else kwargs.get("requests"), wants_statuses=len(args) + len(kwargs) > 1)
        return native(*args, **kwargs)

    return wait_all


cdef int finish_ours(requests, bint wants_statuses) except -1:
    """What a worker has is left to it: a transport that blocks may give the native requests no progress."""
    if type(requests) is not list and type(requests) is not tuple:  # reading any other may run the program's code
        return 0
    cdef tuple given = tuple(requests)  # another thread may change a list
    cdef list ours = ours_among(given), taken = []  # from the thread
    cdef Pending pending, last = None
    cdef Py_ssize_t index
    # MPICH aborts on a null request beside an unfinished generalized one, so none is made null if that may remain.
    cdef bint recycles = not wants_statuses and MPI.Is_initialized()
    for pending in ours:
        if pending is None or (pending.generalized is not None and not pending.is_polled):
            recycles = False
        elif pending.is_polled:
            pending.take_from_thread()
            taken.append(pending)
        last = last if pending is None else pending
    if taken:
        note_self_served(len(ours))
        wait_for_transfers(taken)
    for index in range(len(ours) if recycles else 0):
        pending = ours[index]
        if pending.can_recycle():
            pending.recycle(given[index])
    for pending in taken:
        pending.complete()
    return 0 if last is None else wait_until_told(last.domain)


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
    cdef Target pushed = None
    try:
        for pending in reversed(taken):  # the newest first, whose acknowledgement covers the others
            if pending.target is pushed:
                pending.count_as_pushed()  # its wait sends whatever is left
            else:
                pushed = pending.target
                pending.push()
        for pending in taken:
            if pending.generalized is not None:
                pending.wait_for_transfer()
    except BaseException:  # an interrupt: the program may go on with a call that relies on the thread
        for pending in taken:
            if pending.generalized is not None:
                pending.leave_to_thread()
        rouse()
        raise
    return 0


cdef void note_self_served(i64 count) noexcept:
    global self_served, last_batch
    self_served += 1
    last_batch = count


cdef int complete_flushed(Domain domain) except -1:
    """After a flush, so that a `Test` finds what that has finished."""
    cdef Pending pending
    if not pendings:
        return wait_until_told(domain)
    complete_finished([pending for pending in all_polled() if pending.domain is domain])
    for pending in list(pendings):
        if pending.domain is domain and not pending.is_polled and not is_pending(pending.target):
            pending.wait()
    return wait_until_told(domain)


cdef int wait_until_told(Domain domain) except -1:
    """Until the MPI knows of each request that another thread has found finished."""
    if completing:
        until(lambda: not completing, domain.team)
    return 0


cdef int wait_for_workers(Domain domain) except -1:
    """Before a flushed domain is closed: a worker may still be in a call of its transport."""
    if domain in waited_in:
        until(lambda: domain not in waited_in, domain.team)
    return 0


cdef Py_ssize_t complete_finished(list candidates) except -1:
    """Return how many there were. A lane finishes in order, so it is asked no more once it has said no."""
    cdef Pending pending
    cdef Part part
    cdef set stalled = set()
    cdef Py_ssize_t count = 0
    for pending in candidates:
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


@locked
def stop():
    running = thread
    if running is not None and running.is_alive():
        rouse()
        running.join()


@locked
def run():
    global thread
    schedule(getpriority(PRIO_PROCESS, 0), SLICE)
    prctl(PR_SET_TIMERSLACK, 1000)
    while True:
        try:
            serve()
        except Exception as error:
            for pending in all_polled():
                (<Pending>pending).fail(error)
        while spares:
            handle = (<Generalized>spares.pop()).handle
            request = NativeRequest(handle)
            handle.Complete()
            request.Free()
        if shutdown.has_begun or not polled:
            thread = None
            return


cdef int serve() except -1:
    """Until there has been nothing to do for a while."""
    global self_served
    cdef i64 active = now(), checked = active, most = 0
    cdef bint keeps_spares = MPI.Is_initialized()  # the end of a session would come unannounced
    cdef Pending pending
    while not shutdown.has_begun and (polled or now() - active < LINGER):
        if unpushed:
            for pending in reversed(all_polled()):  # the newest first, whose acknowledgement covers the others
                pending.push()
            most = min(max(most, polled), <i64>MOST_SPARES)
            while keeps_spares and len(spares) < most:
                spares.append(Generalized())
            active = now()
        if complete_finished(all_polled()):
            active, self_served = now(), 0
        if now() - checked > CHECK_EVERY:
            checked = now()
            look_for_lost_targets()
        if unpushed or shutdown.has_begun:
            continue
        if polled:
            nap(min(max((now() - active) // 8, <i64>SHORTEST_NAP), <i64>LONGEST_NAP), oldest_descriptor())
        elif self_served:
            doze()
            active = now()
        else:
            nap(LINGER, -1)
    return 0


cdef int look_for_lost_targets() except -1:
    cdef Pending pending
    cdef set alive = set()
    for pending in all_polled():
        try:
            if pending.target not in alive:
                pending.domain.team.check(pending.target.rank, 0)
                alive.add(pending.target)
        except MPI.Exception as error:
            pending.fail(error)
    return 0


cdef int oldest_descriptor() except -2:
    """What announces the end of the oldest transfer that the thread drives, or -1."""
    cdef Pending pending
    cdef Part part
    for pending in pendings:
        if pending.is_polled:
            part = pending.completion.parts
            return -1 if part is None else part.endpoint.descriptor(part)
    return -1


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
    """Sleep deaf to the bell, until a request is unfinished and the program has stopped waiting for its own.

    It has not while it is still beginning a batch no larger than its last.
    """
    global self_served
    cdef timespec limit
    cdef i64 served_before = 0, unpushed_before
    cdef bint is_active
    cdef int idle = 0
    limit.tv_sec, limit.tv_nsec = 0, DOZE
    with nogil:
        while idle < MOST_DOZES:
            served_before = acquire(&self_served)
            unpushed_before = acquire(&unpushed)
            ppoll(NULL, 0, &limit, NULL)
            is_active = acquire(&self_served) != served_before or acquire(&unpushed) > unpushed_before
            if is_active and acquire(&unpushed) <= acquire(&last_batch):
                idle = 0
            elif acquire(&unpushed):
                break
            else:
                idle += 1
    if self_served == served_before:  # or the program came to wait while this thread waited for the GIL
        self_served = 0
