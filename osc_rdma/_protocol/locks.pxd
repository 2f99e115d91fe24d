from osc_rdma._protocol.peers cimport Peer, Peers
from osc_rdma._protocol.words cimport Words
from osc_rdma._system.atomics cimport i64


cdef class Locks:
    cdef Peers peers
    cdef i64 shared, exclusive  # held by this process
    cdef bint by_shortcut
    cdef list abandoned
    cdef bint may_use_threads

    cdef int lock(self, Peer peer, bint exclusive) except -1
    cdef int unlock(self, Peer peer) except -1
    cdef int lock_all(self) except -1
    cdef int unlock_all(self) except -1
    cdef int acquire(self, Words words, i64 queue, int kind) except -1
    cdef int pass_gate(self) except -1
    cdef int leave_gate(self) except -1
    cpdef int settle(self) except -1
