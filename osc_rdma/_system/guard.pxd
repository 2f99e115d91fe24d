from cpython.pythread cimport PyThread_type_lock

from osc_rdma._system.wait cimport Watch


cdef class Guard:
    cdef PyThread_type_lock lock
    cdef Watch watch
    cdef bint reentrant, compiled
    cdef long owner      # a thread, while `depth` is not zero
    cdef int depth
    cdef int overdue     # what `signals.overdue` said when the owner took it

    cdef bint attempt(self, long long microseconds) except -1
    cdef int acquire(self) except -1
    cdef int release(self) except -1
