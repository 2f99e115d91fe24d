"""Post, start, complete and wait, by words in the control blocks. Every wait here can be interrupted and repeated.

A post sets the target's bit at each origin. It may come any number of the origin's epochs early, but never twice: the
target's next post follows its wait, which follows the origin's start.
"""

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.flush cimport Flush, begin_flush, complete_transfers, push_flush
from osc_rdma._core.sync.remote_counters cimport RemoteCounters, fetch_add, read, signal
from osc_rdma._core.target cimport CLOSED, STARTED, is_pending
from osc_rdma._system cimport atomics
from osc_rdma._system.wait cimport serve_arrived


cdef int post(Domain domain, tuple origins) except -1:
    cdef int rank
    for rank in origins:
        signal(peer_of(domain, rank).control, post_word(domain.rank), post_bit(domain.rank))
    return 0


cdef int start(Domain domain, tuple targets) except -1:
    cdef RemoteCounters own = peer_of(domain, domain.rank).control
    cdef int rank
    domain.begin_synchronising()
    try:
        for rank in targets:
            own.wait_until_reaches(post_word(rank), mask=post_bit(rank), value=post_bit(rank), rank=rank)
    finally:
        domain.synchronising = False
    for rank in targets:
        fetch_add(own, post_word(rank), -post_bit(rank))
    return 0


cdef int complete(Domain domain, tuple targets) except -1:
    cdef Peer peer
    cdef Flush flush
    cdef int rank
    domain.begin_synchronising()
    try:
        for rank in targets:
            peer = peer_of(domain, rank)
            if peer.target.access == STARTED:
                finish_and_signal(peer, offset_of(&layout().completes), 1, True)
                peer.target.access = CLOSED
        # MPI asks for completion at the origin only. But only the target can tell that a cached region is gone.
        for rank in targets:
            peer = peer_of(domain, rank)
            if is_pending(&peer.target):
                begin_flush(&flush, &peer.target, peer.regions is None or peer.control.mapped, True)
                push_flush(&flush, True)
                if peer.endpoint is not None:
                    peer.endpoint.send()
        for rank in targets:
            peer = peer_of(domain, rank)
            complete_transfers(&peer.target, peer.regions is None or peer.control.mapped, True)
    finally:
        domain.synchronising = False
    return 0


cdef int finish_and_signal(Peer peer, i64 offset, i64 value, bint awaited) except -1:
    """Add to a word of the target's once its transfers are done. A flush must follow: the two may travel together.

    They do if the word is not mapped, or if it is `awaited` by the target itself, which then learns of it sooner.
    """
    cdef RemoteCounters control = peer.control
    if is_pending(&peer.target):
        if (awaited or control.mapped == NULL) and peer.can_follow():
            peer.endpoint.signal(control.remote, offset, value, True)
            atomics.fetch_add(&peer.target.issued, 1)
            return 0
        complete_transfers(&peer.target, False, True)
    return signal(control, offset, value)


cdef bint completed(Domain domain, i64 count, bint block, int rank) except -1:
    """Whether `count` origins have completed, since the window was made. `rank` is one that has yet to, or ANYONE."""
    cdef RemoteCounters own = peer_of(domain, domain.rank).control
    cdef i64 offset = offset_of(&layout().completes)
    if block:
        own.wait_until_reaches(offset, mask=-1, value=count, rank=rank)
    if block or read(own, offset) >= count:
        return True
    serve_arrived()  # as natively, so that one test is enough after a barrier that follows the origins' completes
    domain.team.drive()
    return read(own, offset) >= count
