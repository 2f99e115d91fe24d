from osc_rdma._core.domain cimport Domain
from osc_rdma._core.sync.remote_counters cimport layout, offset_of
from osc_rdma._core.target cimport Peer
from osc_rdma._memory.control cimport POSTS_A_WORD
from osc_rdma._system.atomics cimport i64


cdef int post(Domain domain, tuple origins) except -1
cdef int start(Domain domain, tuple targets) except -1
cdef int complete(Domain domain, tuple targets) except -1
cdef int finish_and_signal(Peer peer, i64 offset, i64 value, bint awaited) except -1
cdef bint completed(Domain domain, i64 count, bint block, int rank) except -1


cdef inline i64 post_word(int rank) noexcept:
    return offset_of(&layout().posts) + rank // POSTS_A_WORD * sizeof(i64)


cdef inline i64 post_bit(int rank) noexcept:
    return <i64>1 << rank % POSTS_A_WORD
