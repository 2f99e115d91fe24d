from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Progress
from osc_rdma._team.shm_collectives cimport BarrierSlot


cpdef int finish(request, Progress progress=*) except -1
cpdef vote_on_window(Progress team, i64 window, BarrierSlot seat, bint complains)


cdef class Exchange:
    cdef Progress team
    cdef object comm
    cdef int rank, size, tag
    cdef i64 width, distance
    cdef bytearray known, received
    cdef object receiving, sending
    cpdef int wait(self) except -2
    cdef int receive(self, int source) except -1
