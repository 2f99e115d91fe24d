from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._memory.lock_protocol cimport Contender, Role
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Grant


cdef class LockRequest:
    cdef int take(self) except -1
    cdef int acquire(self, list unreleased) except -1
    cdef int give_up(self, list unreleased) except -1


cdef class OwnRequest(LockRequest):
    cdef Contender contender
    cdef list places
    cdef bint attempted

    cdef int add_lock_word(self, RemoteCounters words, i64 lock_word, const Role *role) except -1
    cdef bint wait_at_entry(self) except -1


cdef class ProxyRequest(LockRequest):
    cdef RemoteCounters words
    cdef int wish
    cdef Grant grant

    cdef i64 obstacle(self) except? -1
