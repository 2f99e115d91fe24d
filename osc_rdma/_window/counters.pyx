"""This rank's notification counters, which another thread or a signal handler may replace or free at any time.

Each read looks them up afresh, so a wait goes on with the new counters, or fails if its own is not among them.
"""

from osc_rdma._protocol.peers cimport Peer, Peers, peer_of
from osc_rdma._protocol.words cimport Words, fetch_add, read
from osc_rdma._system.atomics cimport Bell
from osc_rdma._system.wait cimport ANYONE, Waiter, Watch, begin, end, pause
from osc_rdma._window.operations cimport counter_offset

from mpi4py import MPI

from osc_rdma._system.errors import Error


cdef inline Peers peers_of(Window window):
    if window.closed is not None:
        raise Error(MPI.ERR_WIN, window.closed)
    return window.peers


cdef inline Peer own_peer(Window window):
    cdef Peers peers = peers_of(window)
    return peer_of(peers, peers.rank)


cdef inline i64 fetch(Peer own, int index, bint reset) except? -1:
    cdef i64 offset = counter_offset(own.counter_count, index, own.rank)
    cdef i64 value = read(own.counters, offset)
    if reset:
        fetch_add(own.counters, offset, -value)  # so that a notification in between is kept
    return value


cdef i64 value_of(Window window, int index, bint reset) except? -1:
    cdef Peer own = own_peer(window)
    if own.control.mapped:  # the GIL keeps the counters in place
        return fetch(own, index, reset)
    with peers_of(window).counter_guard:
        return fetch(own_peer(window), index, reset)


cdef i64 wait_for(Window window, int index, i64 value) except? -1:
    """Return the counter's value once it is `value` or more."""
    cdef Waiter waiter
    cdef Peer own = own_peer(window)
    cdef Watch watch = own.control.watch
    cdef Words counters
    cdef i64 current = value_of(window, index, False)
    while current < value:
        counters = own.counters  # held, and with it the bell
        begin(&waiter, <Bell *>counters.mapped)
        try:
            while current < value and own.counters is counters:
                pause(&waiter, watch, ANYONE)
                current = value_of(window, index, False)
        finally:
            end(&waiter)
    return current
