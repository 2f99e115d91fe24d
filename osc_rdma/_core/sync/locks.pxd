from osc_rdma._core.domain cimport Domain
from osc_rdma._core.sync.lock_queue cimport Claim
from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._core.target cimport Peer


cdef class Locks:
    cdef Domain domain
    cdef object team
    cdef bint gated, one_gate
    cdef RemoteCounters gate       # the control block that has this host's gate, once it has been needed
    cdef list everyone    # the control blocks that `Lock_all` goes to, once they have been needed
    cdef Claim all_held   # by `Lock_all`; None if it has the one gate
    cdef bint holds_all
    cdef dict met         # see `Claim`
    cdef list unreleased   # claims that an interrupt has kept from leaving their doors
    cdef set far_gates    # control blocks through which this rank has used the gates of other hosts

    cdef int lock(self, Peer peer, bint exclusive) except -1
    cdef int unlock(self, Peer peer) except -1
    cdef int lock_all(self) except -1
    cdef int unlock_all(self) except -1
    cdef list held_doors(self)
    cpdef int wait_for_releases(self) except -1
