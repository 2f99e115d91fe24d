"""The thread that drives unfinished requests, and tells the MPI of their end: the MPI polls nothing for those.

It shares its processor with a program that spins inside the MPI: so it never yields, which would cost it a whole time
slice, but sleeps, from which it is woken at once.

The program lets go of the GIL when it has begun its transfers and comes to wait. So the thread gets the GIL just then,
and sends them as one batch. Starting a generalized request would let go of it too soon, so the thread keeps spares.

It sleeps while the program keeps finishing its own requests.
"""

import os
import threading

from posix.resource cimport PRIO_PROCESS, getpriority
from posix.time cimport timespec
from posix.unistd cimport read, write

from osc_rdma._system.atomics cimport acquire, now, poke
from osc_rdma._system.linux cimport POLLIN, pollfd, ppoll, schedule
from osc_rdma._transports.endpoint cimport Part
from osc_rdma._window.requests.generalized cimport Generalized
from osc_rdma._window.requests.pending cimport (
    MOST_SPARES, Pending, all_polled, complete_finished, pendings, polled, spares, unpushed,
)

from mpi4py import MPI

from osc_rdma._system import shutdown as _shutdown
from osc_rdma._system.package_lock import locked

cdef extern from "<sys/prctl.h>" nogil:
    enum: PR_SET_TIMERSLACK
    int prctl(int option, unsigned long value)

cdef enum:  # nanoseconds
    SHORTEST_NAP = 20_000
    LONGEST_NAP = 1_000_000
    SERVED_SLEEP = 250_000  # between looks at a program that finishes its requests by itself
    LINGER = 500_000_000  # before an idle thread ends
    CHECK_EVERY = 100_000_000
    SLICE = 100_000

cdef enum:
    MOST_SLEEPS = 40

cdef object shutdown = _shutdown

cdef i64 self_served = 0  # calls of `Wait` and `Waitall` in a row that have finished their own requests
cdef i64 last_batch = 0   # how many requests the latest of those had; the thread reads both without the GIL
cdef object thread = None
cdef bint wants_bell = False
cdef int bell = -1  # an eventfd


cdef bint is_running() noexcept:
    return thread is not None


cdef void note_self_served(i64 count) noexcept:
    poke(&self_served, self_served + 1)
    poke(&last_batch, count)


cdef int wake_thread() except -1:
    global wants_bell
    cdef i64 one = 1
    if thread is None:
        start_thread()
    elif wants_bell:
        wants_bell = False
        write(bell, &one, sizeof(one))
    return 0


cdef int start_thread() except -1:
    global thread, bell
    shutdown.register(stop, at_exit=True)
    new = threading.Thread(target=run, name="osc_rdma requests", daemon=True)
    if thread is not None:  # another thread has started one while that bytecode ran
        return 0
    thread = new
    try:
        if bell < 0:
            bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        new.start()
    except (RuntimeError, OSError):
        thread = None
        raise
    return 0


@locked
def stop():
    running = thread
    if running is not None and running.is_alive():
        wake_thread()
        running.join()


@locked
def run():
    global thread
    cdef Generalized spare
    schedule(getpriority(PRIO_PROCESS, 0), SLICE)
    prctl(PR_SET_TIMERSLACK, 1000)
    while True:
        try:
            serve()
        except Exception as error:
            for pending in all_polled():
                (<Pending>pending).fail(error)
        while spares:
            spare = spares.pop()
            spare.complete(None)
            spare.handle.Free()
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
            sleep_while_served()
            active = now()
        else:
            nap(LINGER, -1)
    return 0


cdef int look_for_lost_targets() except -1:
    cdef Pending pending
    cdef set alive = set()
    for pending in all_polled():
        try:
            if pending.peer not in alive:
                pending.domain.team.check(pending.peer.rank, 0)
                alive.add(pending.peer)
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


cdef void sleep_while_served() noexcept:
    """Sleep deaf to the bell, until a request is unfinished and the program has stopped waiting for its own.

    It has not while it is still beginning a batch no larger than its last.
    """
    global self_served
    cdef timespec limit
    cdef i64 served_before = 0, unpushed_before
    cdef bint is_active
    cdef int idle = 0
    limit.tv_sec, limit.tv_nsec = 0, SERVED_SLEEP
    with nogil:
        while idle < MOST_SLEEPS:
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
