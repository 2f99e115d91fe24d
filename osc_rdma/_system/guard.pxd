from osc_rdma._system.mutex cimport Mutex
from osc_rdma._system.wait cimport Progress


cdef class Guard:
    cdef Mutex lock  # Python's own reads the clock even when it is free
    cdef Progress progress
    cdef bint reentrant, compiled
    cdef long owner      # a thread, while `depth` is not zero
    cdef int depth
    cdef int overdue     # what `signals.overdue` said when the owner took it

    cdef bint attempt(self, bint waits) except -1
    cdef int acquire(self) except -1
    cdef int release(self) except -1
