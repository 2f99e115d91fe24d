from osc_rdma._protocol.active cimport Fences
from osc_rdma._protocol.attachments cimport Attachments
from osc_rdma._protocol.locks cimport Locks
from osc_rdma._protocol.peers cimport STARTED, Peer, Peers, peer_of
from osc_rdma._system.atomics cimport i64

cdef enum Fence:
    NO_FENCE
    FENCED  # the next operation opens an epoch
    ACTIVE

cdef enum All:
    UNLOCKED
    CHANGING
    LOCKED


cdef class Window:
    cdef readonly Peers peers
    cdef Locks locks
    cdef readonly Attachments attachments
    cdef readonly object state
    cdef public str closed  # why the window can't be used; None while it can
    cdef public object exported  # NumPy holds only the `Win` whose buffer it took, so that must hold the memory
    cdef Fences fences
    cdef int size

    cdef Fence fence_state
    cdef All all_state
    cdef bint all_unchecked
    cdef i64 locked          # targets
    cdef tuple started, posted
    cdef i64 completes       # that the exposure epochs so far call for
    cdef dict groups

    cdef int check_free(self) except -1
    cpdef int finish(self) except -1
    cdef int discard(self) except -1
    cdef Peer peer(self, int rank)
    cdef Peer unlocked_target(self, int rank)
    cdef int require_no_access(self) except -1
    cdef int lock(self, int rank, int kind, int assertion) except -1
    cdef int unlock(self, int rank) except -1
    cdef int lock_all(self, int assertion) except -1
    cdef int unlock_all(self) except -1
    cdef int flush_target(self, int rank, bint local) except -1
    cdef int flush_all(self, bint local) except -1
    cdef int fence(self, int assertion) except -1
    cdef tuple ranks_of(self, group)
    cdef int post(self, group, int assertion) except -1
    cdef int start(self, group, int assertion) except -1
    cdef int complete(self) except -1
    cdef bint test(self, bint block) except -1


cdef inline Peer target_of(Window window, int rank):
    """The peer, if an epoch allows operations on it."""
    cdef Peer peer
    if 0 <= rank < window.size:
        peer = peer_of(window.peers, rank)
        if window.all_state == LOCKED or peer.access >= STARTED:
            return peer
    return window.unlocked_target(rank)
