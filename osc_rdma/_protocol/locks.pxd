from osc_rdma._protocol.claims cimport Claim
from osc_rdma._protocol.peers cimport Peer, Peers
from osc_rdma._protocol.words cimport Words


cdef class Locks:
    cdef Peers peers
    cdef object team
    cdef bint gated, one_gate
    cdef Words gate       # the control block that has this host's gate, once it has been needed
    cdef list everyone    # the control blocks that `Lock_all` goes to, once they have been needed
    cdef Claim all_held   # by `Lock_all`; None if it has the one gate
    cdef dict met         # see `Claim`
    cdef list unsettled   # claims that an interrupt has kept from leaving their doors
    cdef set far_gates    # control blocks through which this rank has used the gates of other hosts

    cdef int lock(self, Peer peer, bint exclusive) except -1
    cdef int unlock(self, Peer peer) except -1
    cdef int lock_all(self) except -1
    cdef int unlock_all(self) except -1
    cdef int settle(self) except -1
