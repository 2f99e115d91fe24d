from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Transfer, has_device_operand

cdef enum Protocol:
    NO_PROTOCOL
    # protocols/mapped.pxd:
    MAPPED_BLOCK
    MAPPED_COPY
    MAPPED_TURNS
    BY_ENDPOINT
    # These need Python:
    NATIVE_ACCUMULATE
    FRAGMENTS
    BY_DEVICE
    STAGED
    ACROSS_REGIONS
    # In no table:
    AFTER_STAGED  # an accumulate must first wait for those that are being staged
    DETACHED      # the region has gone amid the transfer

cdef enum:
    BLOCK = 65536  # bytes, at most, of a MAPPED_BLOCK, and under one taking of the accumulate lock

cdef enum:  # layouts
    CONTIGUOUS
    STRIDED_TARGET  # and a contiguous origin
    STRIDED_ORIGIN


cdef struct Choice:
    i64 largest
    Protocol protocol


cdef struct Route:
    # By operation, layout, the target's kind of memory, and whether the origin's is on a device. The smaller is first.
    Choice[4][3][4][2][2] choices


cdef const Route *route_for(frozenset features) except NULL


cdef inline Protocol choose(const Route *route, const Transfer *transfer) noexcept nogil:
    """For a transfer that has been aimed."""
    cdef int layout = STRIDED_TARGET if transfer.target.shape else CONTIGUOUS
    if transfer.source.shape or transfer.result.shape:
        layout = STRIDED_ORIGIN
    cdef bint from_device = has_device_operand(transfer)
    cdef const Choice *choices = route.choices[<int>transfer.kind][layout][<int>transfer.aim.memory][from_device != 0]
    return choices[transfer.target.bytes > choices[0].largest].protocol
