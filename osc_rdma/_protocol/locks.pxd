from osc_rdma._protocol.peers cimport Peer, Peers
from osc_rdma._protocol.words cimport Words
from osc_rdma._system.atomics cimport i64


cdef class Locks:
    cdef Peers peers
    cdef Words master  # rank 0's control block, once it has been needed
    cdef i64 shared, exclusive  # held by this process
    cdef bint by_shortcut
    cdef list abandoned
    cdef bint may_use_threads

    cdef int lock(self, Peer peer, bint exclusive) except -1
    cdef int unlock(self, Peer peer) except -1
    cdef int lock_all(self) except -1
    cdef int unlock_all(self) except -1
    cdef int queue_up(self, Words words, i64 queue, int kind, i64 number) except -1
    cdef int take_shortcut(self) except -1
    cdef int settle(self) except -1
