"""The 64-bit atomics of `mpi`. Compiled code runs no signal handler, so Ctrl-C never loses a value that was fetched.

A fetch-and-add is only begun, so that those on several targets overlap. MPI orders none on different words, so each
waits for the one before on its target.
"""

from array import array

from osc_rdma._system.atomics cimport fence, i64
from osc_rdma._transports.endpoint cimport Atomic
from osc_rdma._transports.python_endpoint cimport PythonEndpoint
from osc_rdma._transports.transfer cimport Remote

from mpi4py import MPI

cdef object WORD = MPI.INT64_T


cdef class NativeAtomics(PythonEndpoint):
    """The transport's `swapped` is the datatype of a swap. One narrower than a word must hold the values."""

    cdef list begun  # of each unfinished atomic: itself, its window, its operand and its result

    def __cinit__(self):
        self.begun = []

    cdef Atomic fetch_add(self, Remote remote, i64 offset, i64 value):
        cdef Atomic atomic = Atomic.__new__(Atomic)
        window, operand, old = self.transport.windows[remote.key & 3], array("q", [value]), array("q", [0])
        finish_all(self)
        window.Fetch_and_op((operand, WORD), (old, WORD), self.rank, remote.address + offset - (remote.key >> 2))
        self.begun.append((atomic, window, operand, old))
        return atomic

    cdef i64 finish(self, Atomic atomic) except? -1:
        finish_all(self)
        return atomic.old

    cdef int signal(self, Remote remote, i64 offset, i64 value, bint ordered) except -1:
        self.fetch_add(remote, offset, value)
        return finish_all(self)

    def swap(self, i64 address, i64 key, expected, value):
        window, kind = self.transport.windows[key & 3], self.transport.swapped
        new, compare, old = array("q", [value]), array("q", [expected]), array("q", [0])
        finish_all(self)
        window.Compare_and_swap((new, 1, kind), (compare, 1, kind), (old, 1, kind), self.rank, address - (key >> 2))
        window.Flush(self.rank)
        return old[0]


cdef int finish_all(NativeAtomics self) except -1:
    """The fences order loads and stores on mapped memory as a processor's atomic would."""
    fence()
    while self.begun:
        entry = self.begun[0]
        atomic, window, _, old = entry
        window.Flush(self.rank)
        (<Atomic>atomic).old = old[0]
        if self.begun and self.begun[0] is entry:  # or another thread was quicker
            del self.begun[0]
        fence()
    return 0
