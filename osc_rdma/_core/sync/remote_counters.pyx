"""A block of one rank's 64-bit words that opens with a bell: mapped here, or reached by a transport's atomics."""

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._memory.control cimport POSTS_A_WORD
from osc_rdma._system.wait cimport Waiter, begin, end, pause

from mpi4py import MPI

from osc_rdma._system.errors import Error

LOCK, HOST_LOCK = offset_of(&layout().lock), offset_of(&layout().host_lock)


def control_size(i64 ranks):
    return sizeof(Control) + ranks // POSTS_A_WORD * sizeof(i64)


def anchor_offset():
    return offset_of(&layout().anchor)


def pins_offset():
    return offset_of(&layout().pins)


@cython.final
cdef class RemoteCounters:
    """`mapped` is the address here, or 0. `owner` keeps the memory alive."""

    def __init__(self, i64 mapped, Endpoint endpoint, i64 address, i64 key, Progress progress not None, owner):
        self.mapped, self.endpoint, self.remote = <char *>mapped, endpoint, Remote(address, key, 0)
        self.progress, self.owner = progress, owner

    cdef i64 wait_until_reaches(self, i64 offset, i64 mask, i64 value, int rank) except? -1:
        """Return the word once its bits under `mask` are `value` or more. `rank` is to raise them."""
        cdef Waiter waiter
        cdef i64 word = read(self, offset)
        if word & mask >= value:
            return word
        begin(&waiter, <Bell *>self.mapped)
        waiter.cause, waiter.word = <PyObject *>self, offset
        try:
            while word & mask < value:
                pause(&waiter, self.progress, rank)
                if self.freed:
                    raise Error(MPI.ERR_WIN, "the window has been freed during the wait")
                word = read(self, offset)
        finally:
            end(&waiter)
        return word
