from osc_rdma._protocol.peers cimport Peer, Peers
from osc_rdma._system.atomics cimport i64


cdef class Fences:
    cdef Peers peers
    cdef i64 count
    cdef int round, failed
    cdef bint begun, finished, signalled
    cdef object error
    cdef int cross(self, object error) except -2
    cdef int run_rounds(self, object error) except -2
    cdef int finish_transfers(self, Peer partner, i64 offset) except -1


cdef int post(Peers peers, tuple origins) except -1
cdef int start(Peers peers, tuple targets) except -1
cdef int complete(Peers peers, tuple targets) except -1
cdef bint completed(Peers peers, i64 count, bint block, int rank) except -1
