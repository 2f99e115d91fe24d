from osc_rdma._core.domain cimport Domain
from osc_rdma._memory.region_table cimport RegionTable
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.guard cimport Guard


cdef class Held:
    cdef object owner, registration
    cdef i64 references
    cdef i64 base, drained_at  # once it is unpublished: `drained` must reach the latter


cdef class Attachments:
    cdef Domain domain
    cdef RegionTable table
    cdef object transport  # with which each region is registered; None where one key serves for all
    cdef i64 key
    cdef object recall     # of the transport, if it lends keys; else None
    cdef dict held, empty
    cdef list undrained   # unpublished, oldest first
    cdef i64 drained      # the transfers that began at a lower count of `detaches` have all ended
    cdef Guard changing   # registering lets other threads run
    cdef bint reaches_ordinary

    cpdef int attach(self, i64 base, i64 address, i64 size, owner) except -1
    cpdef int detach(self, i64 base, i64 size) except -1
    cdef Held interrupted(self, i64 base)
    cdef int wait_for_drain(self, i64 detaches) except -1
    cdef int drain(self, i64 detaches) except -1
    cdef int release_drained(self) except -1
