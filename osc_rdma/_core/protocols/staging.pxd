from osc_rdma._core.target cimport Peer, Step
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Endpoint
from osc_rdma._transports.transfer cimport Transfer


cdef class Staging(Endpoint):
    cdef Peer peer
    cdef Step step
    cdef object chunks    # oldest first
    cdef list free_slots  # of ours in the target's bounce buffer

    cdef int add(self, Transfer *transfer, mapping) except -1
    cdef bint pump(self) except -1
    cdef int finish_up_to(self, chunk) except -1


cdef Staging new_staging(Peer peer, Step step)
cdef void cut(Transfer *piece, const Transfer *whole, i64 done, i64 most) noexcept
cdef int hand_to_agent(Peer peer, Transfer *transfer) except -1
