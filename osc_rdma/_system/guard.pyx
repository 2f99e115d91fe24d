"""A lock between threads that signal handlers can't deadlock on: they are put off while their thread holds it."""

cimport cython
from cpython.pythread cimport (
    PyThread_allocate_lock, PyThread_free_lock, PyThread_get_thread_ident, PyThread_release_lock,
)

from osc_rdma._system cimport signals
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, end, pause, refuse_handler, stay_awake

cdef extern from "Python.h" nogil:
    int acquire_within "PyThread_acquire_lock_timed"(PyThread_type_lock lock, long long microseconds, int interruptible)

cdef enum:
    ONE_ATTEMPT = 1000  # microseconds


@cython.final
cdef class Guard:
    """`compiled`: its holders run no bytecode, which makes it cheaper."""

    def __cinit__(self, Watch watch not None, *, bint reentrant=False, bint compiled=False):
        self.watch, self.reentrant, self.compiled = watch, reentrant, compiled
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError("no memory for a lock")

    def __dealloc__(self):
        if self.lock:
            PyThread_free_lock(self.lock)

    cdef bint attempt(self, long long microseconds) except -1:
        cdef long thread = PyThread_get_thread_ident()
        cdef bint taken
        if self.depth and self.owner == thread:
            taken = self.reentrant and self.overdue == signals.overdue()
            self.depth += taken
            return taken
        if self.compiled:
            signals.defer_compiled()
        else:
            signals.defer()
        if microseconds:
            with nogil:
                taken = acquire_within(self.lock, microseconds, False)
        else:
            taken = acquire_within(self.lock, 0, False)
        if taken:
            self.owner, self.depth, self.overdue = thread, 1, signals.overdue()
        else:
            signals.resume()
        return taken

    cdef int acquire(self) except -1:
        cdef Waiter waiter
        if self.attempt(0):
            return 0
        if self.depth and self.owner == PyThread_get_thread_ident():
            refuse_handler()
        begin(&waiter, NULL)
        try:
            while not self.attempt(ONE_ATTEMPT):
                waiter.turns |= 15  # an attempt costs more than the clock
                stay_awake(&waiter)  # it sleeps, too
                pause(&waiter, self.watch, ANYONE)
        finally:
            end(&waiter)
        return 0

    cdef int release(self) except -1:
        self.depth -= 1
        if not self.depth:
            PyThread_release_lock(self.lock)
            signals.resume()
        return 0

    def call_if_free(self, step):
        """Call `step` with the lock, unless that would mean waiting. Compiled, so that Ctrl-C can't leave it held."""
        if self.attempt(0):
            try:
                step()
            finally:
                self.release()

    def __enter__(self):
        self.acquire()

    def __exit__(self, *details):
        self.release()
