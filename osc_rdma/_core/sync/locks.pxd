from osc_rdma._core.domain cimport Domain
from osc_rdma._core.sync.lock_queue cimport LockRequest
from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._core.target cimport Peer


cdef class Locks:
    cdef Domain domain
    cdef object team
    cdef bint has_host_locks, one_host_lock
    cdef RemoteCounters host_lock  # the control block that has ours, once it has been needed
    cdef list everyone    # the control blocks that `Lock_all` goes to, once they have been needed
    cdef LockRequest all_held  # by `Lock_all`; None if it has the one host lock
    cdef bint holds_all
    cdef list unreleased   # requests that an interrupt has kept from leaving their lock words
    cdef set far_host_locks  # control blocks through which this rank has used those of other hosts

    cdef int lock(self, Peer peer, bint exclusive) except -1
    cdef int unlock(self, Peer peer) except -1
    cdef int lock_all(self) except -1
    cdef int unlock_all(self) except -1
    cdef list held_lock_words(self)
    cpdef int wait_for_releases(self) except -1
