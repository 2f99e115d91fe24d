"""Post, start, complete and wait, by words in the control blocks. Every wait here can be interrupted and repeated.

A post sets the target's bit at each origin. It may come any number of the origin's epochs early, but never twice: the
target's next post follows its wait, which follows the origin's start.
"""

from osc_rdma._core.domain cimport target_of
from osc_rdma._core.protocols.put_get cimport finish_and_signal
from osc_rdma._core.sync.remote_counters cimport RemoteCounters, fetch_add, layout, offset_of, read, signal
from osc_rdma._core.target cimport CLOSED, STARTED, Target
from osc_rdma._system.wait cimport serve_arrived


cdef int post(Domain domain, tuple origins) except -1:
    cdef int rank
    for rank in origins:
        signal(target_of(domain, rank).control, post_word(domain.rank), post_bit(domain.rank))
    return 0


cdef int start(Domain domain, tuple targets) except -1:
    cdef RemoteCounters own = target_of(domain, domain.rank).control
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
    domain.begin_synchronising()
    try:
        return finish_access(domain, targets)
    finally:
        domain.synchronising = False


cdef int finish_access(Domain domain, tuple targets) except -1:
    cdef Target target
    cdef int rank
    for rank in targets:
        target = target_of(domain, rank)
        if target.access == STARTED:
            finish_and_signal(target, offset_of(&layout().completes), 1, True)
            target.access = CLOSED
    for rank in targets:
        # MPI asks for completion at the origin only. But only the target can tell that a cached region is gone.
        target = target_of(domain, rank)
        target.push(target.regions is None or target.control.mapped)
    for rank in targets:
        target = target_of(domain, rank)
        target.complete(target.regions is None or target.control.mapped)
    return 0


cdef bint completed(Domain domain, i64 count, bint block, int rank) except -1:
    """Whether `count` origins have completed, since the window was made. `rank` is one that has yet to, or ANYONE."""
    cdef RemoteCounters own = target_of(domain, domain.rank).control
    cdef i64 offset = offset_of(&layout().completes)
    if block:
        own.wait_until_reaches(offset, mask=-1, value=count, rank=rank)
    if block or read(own, offset) >= count:
        return True
    serve_arrived()  # as natively, so that one test is enough after a barrier that follows the origins' completes
    domain.team.drive()
    return read(own, offset) >= count
