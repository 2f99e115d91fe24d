"""What `direct` needs of a window beyond `Win`.

Notification counter 0 serves as a doorbell: ringing it completes no transfer, and listening costs no processor time.
"""

from osc_rdma._protocol.peers cimport Peer
from osc_rdma._protocol.words cimport Words, read, signal
from osc_rdma._system.atomics cimport Bell, acquire, fence, fetch_add, futex_wait, i64
from osc_rdma._system.wait cimport Watch
from osc_rdma._window.counters cimport value_of
from osc_rdma._window.epochs cimport Window
from osc_rdma._window.operations cimport counter_offset

from osc_rdma._system.wait import until

cdef enum:
    LONGEST_SLEEP = 900_000_000  # nanoseconds


def ring(Window window not None, int rank):
    """Return once the rank has counted the ring."""
    cdef Peer peer = window.peer(rank)
    cdef i64 offset = counter_offset(peer.counter_count, 0, rank)
    signal(peer.counters, offset, 1)
    read(peer.counters, offset)


def listen(Window window not None, i64 heard):
    """Return once this rank's bell has rung more than `heard` times. Raise if the window is freed meanwhile."""
    cdef Words words = window.peer(window.peers.rank).counters  # held, and with it the bell
    cdef Bell *bell = <Bell *>words.mapped
    cdef i64 rings
    if bell == NULL:  # a carrier's atomics wake nobody
        watch = Watch()
        watch.crowded = True  # this thread has no processor of its own to spin on
        until(lambda: value_of(window, 0, False) > heard, watch)
        return
    fetch_add(&bell.sleepers, 1)
    fence()  # pairs with `ring` of atomics.pxd: we see the count, or the ringer sees a sleeper
    try:
        while True:
            rings = acquire(&bell.rings)
            if value_of(window, 0, False) > heard:
                break
            with nogil:
                futex_wait(&bell.rings, rings, LONGEST_SLEEP)
    finally:
        fetch_add(&bell.sleepers, -1)


def is_idle(Window window not None, int rank):
    """Whether a flush would have nothing to wait for."""
    cdef Peer peer = window.peer(rank)
    return peer.issued == peer.completed


def hasten(Window window not None, int rank):
    """Send what is batched for the rank, without waiting."""
    window.peer(rank).ask(False)
