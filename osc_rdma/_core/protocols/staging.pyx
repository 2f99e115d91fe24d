"""Stand pinned host memory in for an origin's device buffers, wherever the processor would have to touch them."""

from cpython.ref cimport PyObject

from osc_rdma._core.flush cimport flush
from osc_rdma._datatypes.layout cimport contiguous
from osc_rdma._transports.endpoint cimport Endpoint
from osc_rdma._transports.python_endpoint cimport PythonEndpoint
from osc_rdma._transports.transfer cimport GET, ORDINARY, PUT, Kind, Remote, aim_at, describe_bytes

from osc_rdma._memory.device import arrays, copies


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
    describe_bytes(&transfer, kind, 0, host.address, host.bytes, host.owner)
    transfer.target = device[0]
    aim_at(&transfer, ORDINARY, Remote(0, 0, 0), 0, NULL)
    own_device.start(&transfer)
    return own_device.complete_all(True)


cdef int wait_for_stream(const Span *span) except -1:
    if span.device:
        arrays.wait_for_stream(span.low, span.stream)
    return 0


cdef object bring_to_host(Span *span, bint copy):
    """Make a span on a device one of packed, pinned memory, with its contents if `copy`. Return that memory."""
    if not span.device:
        return None
    cdef Span device = span[0]
    wait_for_stream(span)
    pinned = copies.pinned(span.low, span.bytes)
    contiguous(span, pinned.address, span.bytes, <PyObject *>pinned)
    if copy:
        copy_between(GET, &device, span)
    return pinned


cdef int with_host_operands(Peer peer, Transfer *transfer, Step step) except -1:
    """A result on a device is complete when this returns."""
    cdef Span result = transfer.result
    _source, _result = bring_to_host(&transfer.source, True), bring_to_host(&transfer.result, False)
    if result.device:
        transfer.completion = NULL
    step(peer, transfer)
    if result.device:
        flush(&peer.target, True, True)
        copy_between(PUT, &result, &transfer.result)
    return 0
