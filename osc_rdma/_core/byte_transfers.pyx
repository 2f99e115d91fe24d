"""Puts and gets of plain bytes for clients in Python, each with a completion of its own."""

from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport Domain, keep_mpi_going
from osc_rdma._core.transfers cimport perform
from osc_rdma._datatypes.layout cimport Span, contiguous
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Completion, describe_bytes, new_completion
from osc_rdma._transports.transfer cimport GET, PUT, Transfer


def begin(Domain domain not None, bint is_put, int rank, i64 offset, view):
    """`view` is the local memory. The completion finishes once the bytes have arrived."""
    cdef Completion completion = new_completion(False, domain)
    cdef Transfer transfer
    cdef Span local
    keep_mpi_going(domain)
    domain.require_open()
    contiguous(&local, view.address, view.size, <PyObject *>view)
    describe_bytes(&transfer, PUT if is_put else GET, offset, local, completion)
    perform(domain, domain.checked(rank), &transfer)
    return completion
