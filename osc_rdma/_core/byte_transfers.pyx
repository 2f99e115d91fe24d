"""Puts and gets of plain bytes for clients in Python, each with a completion of its own."""

from cpython.ref cimport PyObject
from libc.string cimport memset

from osc_rdma._core.domain cimport Domain, keep_mpi_going
from osc_rdma._core.transfers cimport perform
from osc_rdma._datatypes.layout cimport contiguous
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport GET, PUT, Completion, Transfer, new_completion


def begin(Domain domain not None, bint is_put, int rank, i64 offset, view):
    """`view` is the local memory. The completion finishes once the bytes have arrived."""
    cdef Completion completion = new_completion(False, domain)
    cdef Transfer transfer
    keep_mpi_going(domain)
    domain.require_open()
    memset(&transfer, 0, sizeof(transfer))
    transfer.kind, transfer.completion = PUT if is_put else GET, <PyObject *>completion
    transfer.source.owner = transfer.result.owner = <PyObject *>view
    contiguous(&transfer.source if is_put else &transfer.result, view.address, view.size, <PyObject *>view)
    contiguous(&transfer.target, offset, view.size, NULL)
    perform(domain, domain.checked(rank), &transfer)
    return completion
