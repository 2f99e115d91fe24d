"""The 64-bit atomics of `mpi`. Compiled code runs no signal handler, so Ctrl-C never loses a value that was fetched."""

from array import array

from osc_rdma._system.atomics cimport i64
from osc_rdma._system.linux cimport sched_yield

from mpi4py import MPI

from osc_rdma._transports.carrier import CONTROL

cdef object WORD = MPI.INT64_T


cdef class NativeAtomics:
    """`windows` has the native windows by role. Keys are those of mpi.py."""

    cdef dict windows
    cdef bint crowded

    def __init__(self, dict windows, bint crowded):
        self.windows, self.crowded = windows, crowded

    def fetch_add(self, rank, i64 address, i64 key, value):
        window, operand, old = self.windows[key & 3], array("q", [value]), array("q", [0])
        if self.crowded:
            yield_until(window.Rget_accumulate((operand, WORD), (old, WORD), rank, address - (key >> 2)))
        else:
            window.Fetch_and_op((operand, WORD), (old, WORD), rank, address - (key >> 2))
        window.Flush(rank)
        return old[0]

    def compare_swap(self, rank, i64 address, i64 key, expected, value):
        window, new, compare, old = self.windows[key & 3], array("q", [value]), array("q", [expected]), array("q", [0])
        window.Compare_and_swap((new, WORD), (compare, WORD), (old, WORD), rank, address - (key >> 2))
        self.await_target(rank)
        window.Flush(rank)
        return old[0]

    cpdef await_target(self, rank):
        """Native calls spin. With more ranks than processors, let the target run until it has answered a later get."""
        if self.crowded:
            yield_until(self.windows[CONTROL].Rget(bytearray(1), rank, 0))


cdef yield_until(request):
    while not request.Test():
        with nogil:
            sched_yield()
