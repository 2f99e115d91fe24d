"""The 64-bit atomics of `mpi`. Compiled code runs no signal handler, so Ctrl-C never loses a value that was fetched."""

from array import array

from osc_rdma._system.atomics cimport i64

from mpi4py import MPI

cdef object WORD = MPI.INT64_T


cdef class NativeAtomics:
    """`windows` has the native windows by role. Keys are those of carrier.py.

    `swapped` is the datatype of a swap. One narrower than a word covers its first bytes, which must hold the values.
    """

    cdef dict windows
    cdef public object swapped

    def __init__(self, dict windows):
        self.windows, self.swapped = windows, WORD

    def fetch_add(self, rank, i64 address, i64 key, value):
        window, operand, old = self.windows[key & 3], array("q", [value]), array("q", [0])
        window.Fetch_and_op((operand, WORD), (old, WORD), rank, address - (key >> 2))
        window.Flush(rank)
        return old[0]

    def compare_swap(self, rank, i64 address, i64 key, expected, value):
        window, new, compare, old = self.windows[key & 3], array("q", [value]), array("q", [expected]), array("q", [0])
        kind = self.swapped
        window.Compare_and_swap((new, 1, kind), (compare, 1, kind), (old, 1, kind), rank, address - (key >> 2))
        window.Flush(rank)
        return old[0]
