from osc_rdma._core.domain cimport Domain, peer_of
from osc_rdma._core.regions.attachments cimport Attachments
from osc_rdma._core.sync.fence cimport Fences
from osc_rdma._core.sync.locks cimport Locks
from osc_rdma._core.sync.notify cimport Counters
from osc_rdma._core.target cimport SHARED, STARTED, Peer, Target
from osc_rdma._system.atomics cimport i64, peek

cdef enum Fence:
    NO_FENCE
    FENCED  # the next operation opens an epoch
    ACTIVE

cdef enum All:
    UNLOCKED
    CHANGING
    LOCKED


cdef class Epochs:
    cdef readonly Domain domain
    cdef Locks locks
    cdef Fences fences
    cdef Attachments attachments  # of a dynamic window
    cdef Counters made_counters   # once they have been needed
    cdef object checks            # its `EpochChecks`; None unless races are checked
    cdef dict producers           # by address: the `ForeignBuffer`s of its memory that kernels may write
    cdef int size

    cdef readonly object hints
    cdef bint overlaps            # its requests do
    cdef public object name
    cdef public object stand_in   # see handles.py
    cdef public object exported   # NumPy holds only the `Win` whose buffer it took, so that must hold the memory

    cdef Fence fence_state
    cdef All all_state
    cdef bint all_unchecked
    cdef i64 locked          # targets
    cdef tuple started, posted
    cdef i64 completes       # that the exposure epochs so far call for
    cdef dict groups

    cpdef set_hints(self, hints)
    cpdef Counters counters(self)
    cdef int note_producer(self, owner) except -1
    cdef int forget_producer(self, i64 address) except -1
    cdef int publish(self) except -1
    cdef Peer fenced_peer(self, int rank)
    cdef int require_no_access(self) except -1
    cdef int lock(self, int rank, int kind, int assertion) except -1
    cdef int unlock(self, int rank, bint is_checked=*) except -1
    cdef int lock_all(self, int assertion) except -1
    cdef int unlock_all(self, bint is_checked=*) except -1
    cdef int flush_peer(self, int rank, bint local) except -1
    cdef int flush_all(self, bint local) except -1
    cdef int fence(self, int assertion) except -1
    cdef tuple ranks_of(self, group)
    cdef int post(self, group, int assertion) except -1
    cdef int start(self, group, int assertion) except -1
    cdef int complete(self) except -1
    cdef bint test(self, bint block) except -1


cdef inline bint may_access(Epochs window, const Target *target) noexcept nogil:
    """Whether an epoch is open for operations on the target."""
    return window.all_state == LOCKED or target.access >= STARTED or window.fence_state == ACTIVE


cdef inline bint may_flush(Epochs window, const Target *target) noexcept nogil:
    """Whether a passive epoch is open on the target; or on any, if that is null."""
    return window.all_state == LOCKED or (peek(&window.locked) > 0 if target == NULL else target.access >= SHARED)


cdef inline Peer accessible(Epochs window, int rank):
    """The rank's peer, if an epoch is open on it, or a fence lets this operation open one."""
    cdef Peer peer = peer_of(window.domain, rank) if 0 <= rank < window.size else None
    return peer if peer is not None and may_access(window, &peer.target) else window.fenced_peer(rank)
