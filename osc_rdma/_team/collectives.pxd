from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Watch


cpdef int finish(request, Watch watch=*) except -1


cdef class Exchange:
    cdef Watch team
    cdef object comm
    cdef int rank, size, tag
    cdef i64 width, distance
    cdef bytearray known, received
    cdef object receiving, sending
    cpdef int wait(self) except -2
    cdef int receive(self, int source) except -1
