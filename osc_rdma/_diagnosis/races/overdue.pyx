"""The thread that lets operations take effect which `--check` has held back for a second.

It also reviews this rank's ledgers, so that a job which hangs still gets its reports.

It is a thread of Python's only while it has work: a waiter that has such a neighbour serves no requests.
"""

import contextlib
import threading

from posix.unistd cimport usleep

from osc_rdma._diagnosis.races.checker cimport holds_any, release_overdue
from osc_rdma._diagnosis.races.order cimport review_own
from osc_rdma._system.atomics cimport compare_swap, i64, release
from osc_rdma._system.threads cimport start_thread

from mpi4py import MPI

from osc_rdma._system import shutdown
from osc_rdma._system.limits import refusal
from osc_rdma._system.package_lock import locked

cdef enum:
    PERIOD = 250_000  # microseconds
    REVIEW_EVERY = 8  # periods

cdef enum:
    UNSTARTED, IDLE, IN_PYTHON, STOPPED

cdef i64 state = UNSTARTED


@locked
def _release(reviews):
    threading.current_thread().name = "osc_rdma check"
    with contextlib.suppress(MPI.Exception):  # the program's own flush will meet it too
        release_overdue()
        if reviews:
            review_own()


cdef void release_with_gil(bint reviews) noexcept with gil:
    _release(reviews)


cdef void *run(void *unused) noexcept nogil:
    cdef int period = 0
    while True:
        usleep(PERIOD)
        period = (period + 1) % REVIEW_EVERY
        if (holds_any() or not period) and compare_swap(&state, IDLE, IN_PYTHON) == IDLE:
            release_with_gil(not period)
            release(&state, IDLE)


def _stop():
    with nogil:
        for _ in range(1000):  # a lost peer must not hold up the exit
            if compare_swap(&state, IDLE, STOPPED) == IDLE:
                break
            usleep(1000)


def start():
    """Unless it has been started."""
    if compare_swap(&state, UNSTARTED, IDLE) != UNSTARTED:
        return
    shutdown.register(_stop, at_exit=True)
    cdef int error = start_thread("osc_rdma check", run, NULL)
    if error:
        raise refusal(error, "start the checker's thread")
