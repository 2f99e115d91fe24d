"""How a Python exception travels through Numba's functions, and out of the threads of a parallel loop.

Compiled code can raise only a class. So the exception waits in its thread, and the code raises `Thrown` in its place.
A thread whose share of a loop has failed leaves its exception in the `Loop`, whose caller throws it again. The other
threads may be waiting for the one that has failed, so they are abandoned after a while.
"""

cimport cython
from cpython.exc cimport PyErr_Fetch, PyErr_NormalizeException
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport INT64_MAX

from osc_rdma._system.atomics cimport i64, now, peek, poke
from osc_rdma._system.package_lock cimport package_lock


cdef struct Loop:  # `LOOP` of _numba/parallel.py
    Loop *outer
    i64 deadline   # for the other threads, once one has failed
    i64 order      # of the share whose exception is kept
    PyObject *error


cdef extern from * nogil:
    """
    static __thread PyObject *osc_thrown;
    static __thread void *osc_running;
    """
    PyObject *thrown "osc_thrown"
    void *running "osc_running"  # the `Loop` of which this thread runs a share

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void *) except -1, void *argument)

cdef enum:
    GRACE = 1_000_000_000  # nanoseconds

cdef object interrupt = None  # thrown, and not yet raised


class Thrown(Exception):
    """Numba makes an instance once no `try` has caught it."""

    def __new__(cls):
        global interrupt
        error = replace_thrown(None)
        with cython.critical_section(package_lock):
            if error is interrupt:
                interrupt = None
        raise error


class Abandoned(RuntimeError):
    pass


cdef object replace_thrown(error):
    global thrown
    old = <object>thrown if thrown else None
    Py_XDECREF(thrown)
    Py_INCREF(error)
    thrown = <PyObject *>error
    return old


cdef void throw(error) noexcept:
    """The caller goes on to raise `Thrown`."""
    global interrupt
    replace_thrown(error.with_traceback(None))  # if it is caught it stays here, and its frames would hold windows
    if not isinstance(error, Exception):  # Numba's `except Exception` catches even Ctrl-C
        with cython.critical_section(package_lock):
            interrupt = error
        Py_AddPendingCall(raise_interrupt, NULL)


cdef int raise_interrupt(void *_) except -1:
    global interrupt
    with cython.critical_section(package_lock):
        error, interrupt = interrupt, None
    if error is not None:
        raise error
    return 0


cdef bint is_abandoned() noexcept nogil:
    cdef Loop *loop = <Loop *>running
    while loop and now() < peek(&loop.deadline):
        loop = loop.outer
    return loop != NULL


cdef int leave_if_abandoned() except -1:
    if is_abandoned():
        raise Abandoned("another thread of the parallel loop has failed")
    return 0


cdef void begin_loop(Loop *loop) noexcept nogil:
    loop[0] = Loop(<Loop *>running, INT64_MAX, 0, NULL)


cdef void *enter_loop(void *loop) noexcept nogil:
    """Return what to enter when the share ends."""
    global running
    cdef void *previous = running
    running = loop
    return previous


cdef void fail_share(Loop *loop, i64 order) noexcept:
    """Take the exception that is set. A serial loop would have raised that of the earliest share."""
    cdef PyObject *kind
    cdef PyObject *value
    cdef PyObject *traceback
    PyErr_Fetch(&kind, &value, &traceback)
    PyErr_NormalizeException(&kind, &value, &traceback)
    if isinstance(<object>value, Abandoned):
        order = INT64_MAX
    elif not isinstance(<object>value, Exception):
        order = -1
    with cython.critical_section(package_lock):
        poke(&loop.deadline, min(loop.deadline, now() + GRACE))
        if loop.error == NULL or order < loop.order:
            loop.order, loop.error, value = order, value, loop.error
    Py_XDECREF(kind)
    Py_XDECREF(value)
    Py_XDECREF(traceback)


cdef int end_loop(Loop *loop) noexcept nogil:
    """Return whether it has thrown."""
    return loop.error != NULL and throw_again(loop.error)


cdef bint throw_again(PyObject *error) noexcept with gil:
    throw(<object>error)
    Py_XDECREF(error)
    return True


# For Numba, which links by name.
ADDRESSES = {
    "osc_rdma_begin_loop": <size_t>begin_loop,
    "osc_rdma_enter_loop": <size_t>enter_loop,
    "osc_rdma_fail_share": <size_t>fail_share,
    "osc_rdma_end_loop": <size_t>end_loop,
}
