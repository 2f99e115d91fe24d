"""Active-target synchronisation, by counters in the control blocks. Every wait here can be interrupted and repeated.

A fence is a dissemination barrier. A post sets the target's bit at each origin. It may come any number of the origin's
epochs early, but never twice: the target's next post follows its wait, which follows the origin's start.
"""

cimport cython

from osc_rdma._memory.control cimport POSTS_A_WORD
from osc_rdma._protocol.peers cimport CLOSED, STARTED, finish_and_signal, peer_of
from osc_rdma._protocol.words cimport Words, fetch_add, layout, offset_of, read, signal

from mpi4py import MPI

from osc_rdma._system.errors import Error

cdef enum:
    COUNT_BITS = 40  # of a fence word; above them is a failing rank plus one

cdef i64 COUNT_MASK = (<i64>1 << COUNT_BITS) - 1


cdef inline int begin_synchronising(Peers peers) except -1:
    """A second call, from a signal handler or a thread, would take the signals that the first one waits for."""
    if peers.synchronising:
        raise Error(MPI.ERR_RMA_SYNC, "a Fence, Start or Complete of this rank is still waiting")
    peers.synchronising = True
    return 0


cdef inline i64 fence_word(i64 count, int round) noexcept:
    # A rank is at most one fence ahead of another, so alternate words keep two fences' failures apart.
    return offset_of(&layout().fences[count & 1][round])


@cython.final
cdef class Fences:
    def __init__(self, Peers peers not None):
        self.peers = peers

    cdef int finish_transfers(self, Peer partner, i64 offset) except -1:
        """The first round's signal travels with the transfers to that round's partner, if nothing else is pending."""
        cdef Peers peers = self.peers
        cdef bint alone
        cdef i64 failure = 1 + (<i64>(peers.rank + 1) << COUNT_BITS)
        try:
            alone = len(peers.dirty) == 1 and peers.dirty[0] is partner
            if alone and partner.can_follow() and self.error is None and not self.signalled:
                self.signalled = partner.endpoint.signal_outcome(partner.control.area, offset, failure)
                partner.issued += 1
            peers.complete_all(False)
            peers.report_all()
        except MPI.Exception as error:
            self.error = self.error or error
        self.finished, self.failed = True, 0 if self.error is None else peers.rank + 1
        return 0

    cdef int cross(self, object error) except -2:
        """Complete all transfers, and wait for all ranks. Raise our `error`; or return a failing rank, or -1."""
        cdef Peers peers = self.peers
        begin_synchronising(peers)
        try:
            return self.run_rounds(error)
        finally:
            peers.synchronising = False

    cdef int run_rounds(self, object error) except -2:
        cdef Peers peers = self.peers
        cdef Words own = peer_of(peers, peers.rank).control
        cdef i64 offset, word, distance
        if not self.begun:
            self.begun, self.finished, self.round, self.error = True, False, 0, error
            self.count += 1
        if not self.finished:
            self.finish_transfers(peer_of(peers, (peers.rank + 1) % peers.size), fence_word(self.count, 0))
        while (distance := <i64>1 << self.round) < peers.size:
            offset = fence_word(self.count, self.round)
            if not self.signalled:
                word = 1 + (<i64>self.failed << COUNT_BITS)
                signal(peer_of(peers, (peers.rank + distance) % peers.size).control, offset, word)
                self.signalled = True
            word = own.wait_for(
                offset, COUNT_MASK, (self.count + 1) // 2, False, (peers.rank + peers.size - distance) % peers.size)
            if word >> COUNT_BITS:
                self.failed = self.failed or word >> COUNT_BITS
                fetch_add(own, offset, -(word & ~COUNT_MASK))
            self.round, self.signalled = self.round + 1, False
        self.begun = False
        if self.error is not None:
            raise self.error
        return self.failed - 1


cdef inline i64 post_word(int rank) noexcept:
    return offset_of(&layout().posts) + rank // POSTS_A_WORD * sizeof(i64)


cdef inline i64 post_bit(int rank) noexcept:
    return <i64>1 << rank % POSTS_A_WORD


cdef int post(Peers peers, tuple origins) except -1:
    cdef int rank
    for rank in origins:
        signal(peer_of(peers, rank).control, post_word(peers.rank), post_bit(peers.rank))
    return 0


cdef int start(Peers peers, tuple targets) except -1:
    cdef Words own = peer_of(peers, peers.rank).control
    cdef int rank
    begin_synchronising(peers)
    try:
        for rank in targets:
            own.wait_for(post_word(rank), post_bit(rank), post_bit(rank), False, rank)
    finally:
        peers.synchronising = False
    for rank in targets:
        fetch_add(own, post_word(rank), -post_bit(rank))
    return 0


cdef int complete(Peers peers, tuple targets) except -1:
    begin_synchronising(peers)
    try:
        return finish_access(peers, targets)
    finally:
        peers.synchronising = False


cdef int finish_access(Peers peers, tuple targets) except -1:
    cdef Peer peer
    cdef int rank
    for rank in targets:
        peer = peer_of(peers, rank)
        if peer.access == STARTED:
            finish_and_signal(peer, offset_of(&layout().completes), 1, True)
            peer.access = CLOSED
    for rank in targets:
        # MPI asks for completion at the origin only. But only the target can tell that a cached region is gone.
        peer = peer_of(peers, rank)
        peer.ask(peer.regions is None or peer.control.mapped)
    for rank in targets:
        peer = peer_of(peers, rank)
        peer.complete(peer.regions is None or peer.control.mapped)
    return 0


cdef bint completed(Peers peers, i64 count, bint block, int rank) except -1:
    """Whether `count` origins have completed, since the window was made. `rank` is one that has yet to, or ANYONE."""
    cdef Words own = peer_of(peers, peers.rank).control
    if block:
        own.wait_for(offset_of(&layout().completes), -1, count, True, rank)
    return block or read(own, offset_of(&layout().completes)) >= count
