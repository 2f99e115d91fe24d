from osc_rdma._memory.table cimport RegionTable
from osc_rdma._protocol.peers cimport Peers
from osc_rdma._system.atomics cimport i64


cdef class Attachments:
    cdef Peers peers
    cdef RegionTable table
    cdef object registrations
    cdef dict held, empty
    cdef object undrained
    cdef bint private_allowed, changing

    cpdef int attach(self, i64 base, i64 address, i64 size, i64 flags, owner) except -1
    cpdef int detach(self, i64 base, i64 size) except -1
    cdef int drain(self, bint interrupted) except -1
