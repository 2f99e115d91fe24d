"""An endpoint's compiled calls for checks in Python, and an endpoint for a transport that only maps.

`remote` is the address and the two keys of a registration, and `offset` counts from that address.
"""

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport copy_span
from osc_rdma._system cimport atomics
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Atomic, Endpoint, flush_now, start_bytes
from osc_rdma._transports.transfer cimport GET, PUT, Remote, Transfer

from mpi4py import MPI


def put(Endpoint endpoint not None, remote, i64 offset, source):
    start_bytes(endpoint, PUT, remote_of(remote), offset, MPI.Get_address(source), len(source), <PyObject *>source)


def get(Endpoint endpoint not None, remote, i64 offset, result):
    start_bytes(endpoint, GET, remote_of(remote), offset, MPI.Get_address(result), len(result), <PyObject *>result)


def flush(Endpoint endpoint not None):
    flush_now(endpoint, False)


def fetch_add(Endpoint endpoint not None, remote, i64 offset, i64 value):
    return endpoint.finish(endpoint.fetch_add(remote_of(remote), offset, value))


def compare_swap(Endpoint endpoint not None, remote, i64 offset, i64 expected, i64 value):
    return endpoint.finish(endpoint.compare_swap(remote_of(remote), offset, expected, value))


cdef Remote remote_of(remote) except *:
    return Remote(remote[0], remote[1], remote[2])


@cython.final
cdef class MappedEndpoint(Endpoint):
    """Loads, stores and the processor's atomics on the segment that holds the rank's `address`."""

    cdef object segment
    cdef i64 shift

    def __init__(self, transport, int rank, i64 address):
        Endpoint.__init__(self, transport, rank)
        if rank != transport.team.rank:
            self.segment = transport.map(rank, address)
            self.shift = self.segment.shift

    cdef int start(self, Transfer *transfer) except -1:
        cdef i64 shift = transfer.aim.remote.address + self.shift
        if transfer.kind == PUT:
            copy_span(&transfer.target, shift, &transfer.source, 0)
        else:
            copy_span(&transfer.result, 0, &transfer.target, shift)
        return 0

    cdef Atomic fetch_add(self, Remote remote, i64 offset, i64 value):
        cdef Atomic atomic = Atomic.__new__(Atomic)
        atomic.old = atomics.fetch_add(<i64 *>(remote.address + self.shift + offset), value)
        return atomic

    cdef Atomic compare_swap(self, Remote remote, i64 offset, i64 expected, i64 value):
        cdef Atomic atomic = Atomic.__new__(Atomic)
        atomic.old = atomics.compare_swap(<i64 *>(remote.address + self.shift + offset), expected, value)
        return atomic
