from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Peer
from osc_rdma._system.atomics cimport i64


cdef class Fences:
    cdef Domain domain
    cdef i64 count
    cdef int round, failed
    cdef i64 call     # that of this crossing: 0, or a flag of a fence word
    cdef bint meets_free
    cdef bint reclaims   # some rank has dropped a domain since its last crossing
    cdef object reclaiming
    cdef i64 last_note   # of dropped.py, that this rank has announced
    cdef bint begun, finished, signalled, has_spread_loss
    cdef object error
    cpdef int cross(self, object error=*) except -1
    cpdef int cross_for_counters(self) except -1
    cdef int run_rounds(self, object error, i64 call) except -1
    cdef int exchange_signals(self) except -1
    cdef void hear(self, i64 word, int source) noexcept
    cdef int conclude(self) except -1
    cdef int finish_transfers(self, Peer partner, i64 offset) except -1
