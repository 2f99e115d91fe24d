"""A block of one rank's 64-bit words that opens with a bell: mapped here, or reached by a transport's atomics."""

cimport cython

from osc_rdma._memory.control cimport POSTS_A_WORD
from osc_rdma._system.wait cimport Waiter, begin, end, pause

from mpi4py import MPI

from osc_rdma._system.errors import Error


def control_size(i64 ranks):
    return sizeof(Control) + ranks // POSTS_A_WORD * sizeof(i64)


def anchor_offset():
    return offset_of(&layout().anchor)


def pins_offset():
    return offset_of(&layout().pins)


@cython.final
cdef class Words:
    """`mapped` is the address here, or 0. `owner` keeps the memory alive."""

    def __init__(self, i64 mapped, Endpoint endpoint, i64 address, i64 key, Watch watch not None, owner):
        self.mapped, self.endpoint, self.area = <char *>mapped, endpoint, Area(address, key)
        self.watch, self.owner = watch, owner

    cdef i64 wait_for(self, i64 offset, i64 mask, i64 value, bint at_least, int rank) except? -1:
        """Wait until the word's bits under `mask` equal `value`, or reach it. `rank` is to change it. Return it."""
        cdef Waiter waiter
        cdef i64 word = read(self, offset)
        if word & mask == value:
            return word
        begin(&waiter, <Bell *>self.mapped)
        try:
            while word & mask < value if at_least else word & mask != value:
                pause(&waiter, self.watch, rank)
                if self.freed:
                    raise Error(MPI.ERR_WIN, "the window has been freed during the wait")
                word = read(self, offset)
        finally:
            end(&waiter)
        return word
