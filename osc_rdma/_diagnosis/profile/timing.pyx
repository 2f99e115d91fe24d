"""What `--profile` measures at one rank: each public call's time, and the bytes and peers of its transfers.

A call's time is shared evenly among the peers that it has sent to, flushed or waited for.
"""

import functools

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

from osc_rdma._core.domain cimport Domain
from osc_rdma._core.submit cimport start_unobserved
from osc_rdma._core.target cimport Peer
from osc_rdma._diagnosis.sites cimport Site, current_site
from osc_rdma._system.atomics cimport i64, now
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._transports.endpoint cimport Endpoint
from osc_rdma._transports.transfer cimport ORDINARY, Transfer

from osc_rdma._diagnosis import output

cdef enum:
    MOST_EVENTS = 100000

cdef dict calls = {}  # that are in progress, by thread

lines = {}   # a `Tally` by site and name of the call
peers = {}   # a `Tally` by rank in the job
events = []  # the first calls: each one's name, site, thread, start, nanoseconds and bytes


@cython.final
@cython.freelist(4)
cdef class Tally:
    cdef readonly i64 calls, bytes, nanoseconds
    cdef readonly i64 moving        # calls that have made a transfer; in a batch, few do
    cdef readonly i64 unshared      # transfers to ordinary memory of this host
    cdef readonly i64 lone_flushes  # that have completed just one put or accumulate
    cdef dict peers                 # of a single call; the keys: their tallies


cdef inline Tally tally_of(dict tallies, key):
    tally = tallies.get(key)
    return <Tally>(tallies.setdefault(key, Tally()) if tally is None else tally)


@cython.final
cdef class Counting(Endpoint):
    """The observer of one target."""

    cdef Peer peer
    cdef Endpoint inner  # the checker, or None
    cdef Tally tally
    cdef bint is_near
    cdef i64 unflushed, unflushed_writes

    def __init__(self, Peer peer not None, Endpoint inner):
        cdef Domain domain = peer.domain
        self.peer, self.inner, self.tally = peer, inner, tally_of(peers, output.job_rank(domain, peer.rank))
        self.is_near = domain.plan.maps_rank(peer.rank) and not domain.has_own_atomics

    cdef int start(self, Transfer *transfer) except -1:
        cdef Tally call = self.join_call()
        if self.inner is None:
            start_unobserved(self.peer, transfer)
        else:
            self.inner.start(transfer)
        self.tally.calls += 1
        self.tally.bytes += transfer.target.bytes
        self.unflushed += 1
        self.unflushed_writes += not transfer.result.bytes
        if call is not None:
            call.bytes += transfer.target.bytes
            call.unshared += self.is_near and self.inner is None and transfer.aim.memory == ORDINARY
        return 0

    cdef int complete_all(self, bint local) except -1:
        self.count_flush()
        return 0 if self.inner is None else self.inner.complete_all(local)

    cdef int count_flush(self) except -1:
        cdef Tally call = self.join_call()
        if call is not None:
            call.lone_flushes += self.unflushed == self.unflushed_writes == 1
        self.unflushed = self.unflushed_writes = 0
        return 0

    cdef Tally join_call(self):
        cdef Tally call = calls.get(PyThread_get_thread_ident())
        if call is not None:
            call.peers[self.tally] = None
        return call


def note_wait(Domain domain not None, rank, bint is_flush):
    """The current call has locked or flushed this rank; or with None, all."""
    cdef Counting counting
    is_rank = type(rank) is int and 0 <= rank < domain.size
    for peer in domain.touched if rank is None else [domain.table[rank]] if is_rank else ():
        if peer is None or type((<Peer>peer).observer) is not Counting:
            continue
        counting = <Counting>(<Peer>peer).observer
        if not is_flush:
            counting.join_call()
        elif counting.unflushed:
            counting.count_flush()


def timed(function, str name, after=None):
    """The function, made to count as a call of that name. `after` gets its arguments, while it is still the call."""

    @cython.binding(True)
    def with_timing(*args, **kwargs):
        with cython.critical_section(package_lock):
            return run(function, name, after, args, kwargs)

    return functools.update_wrapper(with_timing, function)


cdef object run(function, str name, after, tuple args, dict kwargs):
    thread = PyThread_get_thread_ident()
    if thread in calls:  # one of our own, within the program's
        return function(*args, **kwargs)
    cdef Site site = current_site()
    cdef Tally call = Tally.__new__(Tally)
    call.peers = {}
    calls[thread] = call
    cdef i64 began = now(), ended = 0
    try:
        result = function(*args, **kwargs)
        ended = now()
        if after is not None:
            after(*args, **kwargs)
        return result
    finally:
        del calls[thread]
        record(call, site, name, thread, began, (ended or now()) - began)


cdef int record(Tally call, Site site, str name, thread, i64 began, i64 nanoseconds) except -1:
    cdef Tally line = tally_of(lines, (site, name)), peer
    line.calls += 1
    line.bytes += call.bytes
    line.moving += call.bytes > 0
    line.nanoseconds += nanoseconds
    line.unshared += call.unshared
    line.lone_flushes += call.lone_flushes
    for peer in call.peers:
        peer.nanoseconds += nanoseconds // len(call.peers)
    if len(events) < MOST_EVENTS:
        events.append((name, site, thread, began, nanoseconds, call.bytes))
    return 0
