from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Watch


cdef bytearray all_gather(Watch team, comm, const char *own, i64 size)


cdef class Agreement:
    cdef Watch team
    cdef int rank, size, tag
    cdef i64 distance
    cdef bytearray lowest, received
    cdef object receiving, sending
    cdef int wait(self) except -2
