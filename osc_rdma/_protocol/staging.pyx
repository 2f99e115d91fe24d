"""Stand pinned host memory in for an origin's device buffers, wherever the processor would have to touch them."""

from cpython.ref cimport PyObject
from libc.string cimport memset

from osc_rdma._datatypes.layout cimport contiguous
from osc_rdma._transports.endpoint cimport GET, PUT, Endpoint, Kind

from osc_rdma._transports.cuda import copies
from osc_rdma._transports.primitive import PrimitiveEndpoint

cdef Endpoint own_device = PrimitiveEndpoint(0, copies.LOCAL)


cdef int copy_between(Kind kind, const Span *device, const Span *host) except -1:
    cdef Transfer transfer
    memset(&transfer, 0, sizeof(transfer))
    transfer.kind, transfer.target, transfer.wait = kind, device[0], True
    transfer.source.owner = transfer.result.owner = host.owner
    (&transfer.source if kind == PUT else &transfer.result)[0] = host[0]
    return own_device.start(&transfer)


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


cdef int with_host_operands(Peers peers, Peer peer, Transfer *transfer, Step step) except -1:
    """A result on a device is complete when this returns."""
    cdef Span result = transfer.result
    _source, _result = bring_to_host(&transfer.source, True), bring_to_host(&transfer.result, False)
    step(peers, peer, transfer)
    if result.device:
        peer.complete(True)
        peer.report()
        copy_between(PUT, &result, &transfer.result)
    return 0
