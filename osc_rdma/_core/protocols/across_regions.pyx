"""A transfer that no one region of a dynamic window holds. If regions hold all its blocks, it goes in pieces."""

from cpython.ref cimport PyObject

from osc_rdma._core.flush cimport flush
from osc_rdma._core.regions.region_cache cimport Regions
from osc_rdma._core.spans cimport packed_copy, unpack_span
from osc_rdma._datatypes.layout cimport Cursor, Fragment, Run, Span, advance, contiguous, place, rewind
from osc_rdma._datatypes.reduction cimport element_size
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, describe_bytes, restart

from mpi4py import MPI

from osc_rdma._system.errors import Error


cdef struct Pieces:
    # The blocks of a transfer's target, cut where regions end.
    Cursor cursor
    i64 element
    Run run        # the blocks that come before the cursor, at their displacements
    i64 low, size  # the current piece
    i64 high       # the end of its block


cdef int across_regions(Peer peer, const Transfer *whole, Step step) except -1:
    cdef Pieces pieces
    cdef Transfer piece
    cdef i64 done = 0
    check_pieces(peer, whole)  # no byte moves unless all can
    cdef bytearray source = packed_copy(&whole.source), result = bytearray(whole.result.bytes)
    begin_pieces(&pieces, whole)
    while next_piece(&pieces, peer):
        piece = whole[0]
        restart(&piece)
        piece.notify = piece.aim.is_known = 0
        if result:  # which is complete when this returns
            piece.completion = NULL
        contiguous(&piece.target, pieces.low, pieces.size, NULL)
        if source:
            contiguous(&piece.source, <i64><char *>source + done, pieces.size, <PyObject *>source)
        if result:
            contiguous(&piece.result, <i64><char *>result + done, pieces.size, <PyObject *>result)
        step(peer, &piece)
        done += pieces.size
    if result:
        flush(&peer.target, True, True)
        unpack_span(&whole.result, result)
    return 0


cdef int check_pieces(Peer peer, const Transfer *transfer) except -1:
    cdef Pieces pieces
    check_ends(peer, &transfer.target)
    begin_pieces(&pieces, transfer)
    while next_piece(&pieces, peer):
        pass
    return 0


cdef i64 region_end(Peer peer, i64 low, i64 high) except? -1:
    """Of the region that holds byte `low`, or 0. A cached one will do only if it reaches `high` too."""
    cdef Transfer probe
    describe_bytes(&probe, GET, low, 0, high - low, NULL)
    (<Regions>peer.regions).locate(&peer.target, &probe)
    return probe.aim.region_end


cdef int outside_regions(Peer peer, i64 low, i64 high) except -1:
    raise Error(MPI.ERR_RMA_RANGE, f"bytes {low:#x}..{high:#x} lie outside every region that "
                                   f"rank {peer.rank} has attached")


cdef int check_ends(Peer peer, const Span *span) except -1:
    """Most mistakes show at an end of a datatype, and need no walk through its blocks."""
    cdef Span sent
    if span.shape == NULL or span.bytes < span.shape.size:
        return 0
    if not place(&sent, span.address, span.shape, span.bytes // span.shape.size):  # a target may be longer than that
        return 0
    if not (region_end(peer, sent.low, sent.low + 1) and region_end(peer, sent.high - 1, sent.high)):
        outside_regions(peer, sent.low, sent.high)
    return 0


cdef void begin_pieces(Pieces *pieces, const Transfer *transfer) noexcept:
    rewind(&pieces.cursor, &transfer.target)
    pieces.element = element_size(transfer.operator) if transfer.kind == ACCUMULATE else 1
    pieces.run.count = pieces.low = pieces.size = pieces.high = 0


cdef bint next_block(Pieces *pieces) noexcept:
    cdef Fragment fragment
    cdef Run *run = &pieces.run
    if run.count == 0:
        if not pieces.cursor.left:
            return False
        run[0] = Run(0, pieces.cursor.left, 1, 0)
        advance(&pieces.cursor, pieces.cursor.left, &fragment, run, 1)
        run.offset += fragment.address
    pieces.low, pieces.high = run.offset, run.offset + run.length
    run.offset += run.stride
    run.count -= 1
    return True


cdef bint next_piece(Pieces *pieces, Peer peer) except -1:
    pieces.low += pieces.size
    if pieces.low == pieces.high and not next_block(pieces):
        return False
    cdef i64 end = region_end(peer, pieces.low, pieces.high)
    pieces.size = min(pieces.high, end) - pieces.low
    if not end or pieces.size % pieces.element:
        outside_regions(peer, pieces.low, pieces.high)
    return True
