"""Stand pinned host memory in for an origin's device buffers, wherever the processor would have to touch them."""

from cpython.ref cimport PyObject
from libc.string cimport memset

from osc_rdma._datatypes.layout cimport contiguous
from osc_rdma._transports.endpoint cimport Endpoint, flush_now
from osc_rdma._transports.python_endpoint cimport PythonEndpoint
from osc_rdma._transports.transfer cimport GET, PUT, Kind

from osc_rdma._memory.device import copies


class _OwnDevice(PythonEndpoint):
    """Each copy is complete when it returns."""

    def write(self, source, address, key, runs, tracked):
        copies.to_device(source, address, runs)

    def read(self, result, address, key, runs, tracked):
        copies.from_device(result, address, runs)

    def complete(self, local):
        pass


cdef Endpoint own_device = _OwnDevice.__new__(_OwnDevice)  # it belongs to no transport


cdef int copy_between(Kind kind, const Span *device, const Span *host) except -1:
    cdef Transfer transfer
    memset(&transfer, 0, sizeof(transfer))
    transfer.kind, transfer.target = kind, device[0]
    transfer.source.owner = transfer.result.owner = host.owner
    (&transfer.source if kind == PUT else &transfer.result)[0] = host[0]
    own_device.start(&transfer)
    return flush_now(own_device, True)


cdef object bring_to_host(Span *span, bint copy):
    """Make a span on a device one of packed, pinned memory, with its contents if `copy`. Return that memory."""
    if not span.device:
        return None
    cdef Span device = span[0]
    pinned = copies.pinned(span.low, span.bytes)
    contiguous(span, pinned.address, span.bytes, <PyObject *>pinned)
    if copy:
        copy_between(GET, &device, span)
    return pinned


cdef int with_host_operands(Domain domain, Target target, Transfer *transfer, Step step) except -1:
    """A result on a device is complete when this returns."""
    cdef Span result = transfer.result
    _source, _result = bring_to_host(&transfer.source, True), bring_to_host(&transfer.result, False)
    if result.device:
        transfer.completion = NULL
    step(domain, target, transfer)
    if result.device:
        target.complete(True)
        target.report()
        copy_between(PUT, &result, &transfer.result)
    return 0
