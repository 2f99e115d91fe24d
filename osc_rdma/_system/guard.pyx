"""A lock between threads that signal handlers can't deadlock on: they are put off while their thread holds it."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

from osc_rdma._system cimport mutex, signals
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, pause, refuse_handler, stay_awake

cdef enum:  # nanoseconds
    ONE_ATTEMPT = 1_000_000
    SECOND = 1_000_000_000


cdef bint lock_soon(Mutex *lock) noexcept nogil:
    cdef timespec deadline
    clock_gettime(CLOCK_REALTIME, &deadline)
    deadline.tv_sec += (deadline.tv_nsec + ONE_ATTEMPT) // SECOND
    deadline.tv_nsec = (deadline.tv_nsec + ONE_ATTEMPT) % SECOND
    return mutex.lock_by(lock, &deadline) == 0


@cython.final
cdef class Guard:
    """`compiled`: its holders run no bytecode, which makes it cheaper."""

    def __cinit__(self, Progress progress not None, *, bint reentrant=False, bint compiled=False):
        self.progress, self.reentrant, self.compiled = progress, reentrant, compiled

    cdef bint attempt(self, bint waits) except -1:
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
        if waits:
            with nogil:
                taken = lock_soon(&self.lock)
        else:
            taken = mutex.try_lock(&self.lock) == 0
        if taken:
            self.owner, self.depth, self.overdue = thread, 1, signals.overdue()
        else:
            signals.resume()
        return taken

    cdef int acquire(self) except -1:
        cdef Waiter waiter
        if self.attempt(False):
            return 0
        if self.depth and self.owner == PyThread_get_thread_ident():
            refuse_handler()
        begin(&waiter, NULL)
        while not self.attempt(True):
            waiter.turns |= 15  # an attempt costs more than the clock
            stay_awake(&waiter)  # it sleeps, too
            pause(&waiter, self.progress, ANYONE)
        return 0

    cdef int release(self) except -1:
        self.depth -= 1
        if not self.depth:
            mutex.unlock(&self.lock)
            signals.resume()
        return 0

    def __enter__(self):
        self.acquire()

    def __exit__(self, *details):
        self.release()
