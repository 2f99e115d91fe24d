"""Find the memory that a transfer names, before any byte moves, and keep it attached while the origin touches it."""

from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport IN_PLACE, keep_mpi_going
from osc_rdma._core.protocols.accumulate cimport is_handed_down
from osc_rdma._core.protocols.cma_policy cimport copy_unaided, goes_unaided
from osc_rdma._core.protocols.deferred cimport has_deferred, defer_transfer
from osc_rdma._core.protocols.put_get cimport move
from osc_rdma._core.protocols.remote_accumulate cimport accumulate_in_fragments
from osc_rdma._core.protocols.staging cimport with_host_operands
from osc_rdma._core.regions.region_cache cimport Regions, aim_at_region
from osc_rdma._core.spans cimport packed_copy, unpack_span
from osc_rdma._core.sync.remote_counters cimport fetch_add, layout, offset_of, read
from osc_rdma._core.target cimport flush, has_copier, way_for
from osc_rdma._datatypes.layout cimport Cursor, Fragment, Run, Span, advance, contiguous, place, rewind
from osc_rdma._datatypes.reduction cimport element_size
from osc_rdma._memory.region_table cimport DEVICE, Region, contains, enter, leave
from osc_rdma._system cimport signals
from osc_rdma._system.atomics cimport i64, load
from osc_rdma._transports.endpoint cimport Completion, describe_bytes, new_completion
from osc_rdma._transports.transfer cimport GET, PUT

from mpi4py import MPI

from osc_rdma._system.errors import Error


def put_or_get(Domain domain not None, bint is_put, int rank, i64 offset, view):
    """For clients in Python. `view` is the local memory. The completion finishes once the bytes have arrived."""
    cdef Completion completion = new_completion(False, domain)
    cdef Transfer transfer
    cdef Span local
    keep_mpi_going(domain)
    domain.require_open()
    contiguous(&local, view.address, view.size, <PyObject *>view)
    describe_bytes(&transfer, PUT if is_put else GET, offset, local, completion)
    perform(domain, domain.checked(rank), &transfer)
    return completion


cdef int out_of_range(Target target, const Transfer *transfer) except -1:
    raise Error(MPI.ERR_RMA_RANGE, f"bytes {transfer.target.low}..{transfer.target.high} lie outside "
                                   f"rank {target.rank}'s window of {target.size} bytes")


cdef int check_range(Target target, const Transfer *transfer) except -1:
    """For a transfer that is to be performed later."""
    cdef Regions regions = <Regions>target.regions
    cdef Transfer aimed
    if regions is None:
        return 0 if is_in_range(target, transfer.target.low, transfer.target.high) else out_of_range(target, transfer)
    if regions.anchor:
        regions.revalidate(load(&regions.anchor.detaches))
    aimed = transfer[0]
    return 0 if locate(target, regions, &aimed) else check_pieces(target, regions, transfer)


cdef int perform_or_defer_transfer(Domain domain, Target target, Transfer *transfer) except -1:
    """Where nothing completes unless the target calls MPI."""
    cdef Regions regions = <Regions>target.regions
    cdef bint must_wait = regions is not None and regions.checked_in != domain.epoch
    if transfer.kind == ACCUMULATE:
        must_wait |= has_deferred(target) or not is_handed_down(domain, target, transfer)
    if not must_wait or target.rank == domain.rank:
        return perform_now(domain, target, transfer)
    # A notification must need no flush, a range error must come from the call, and devices have their own waits.
    cdef bint is_known = regions is None or regions.knows(transfer.target.low, transfer.target.high)
    if is_known and not (transfer.notify or target.on_device or transfer.source.device or transfer.result.device):
        return defer_transfer(domain, target, transfer, perform_now)
    if target.deferred is not None:
        target.deferred.send()
    return perform_now(domain, target, transfer)


cdef int dispatch_device(Domain domain, Target target, Transfer *transfer) except -1:
    """The driver copies between contiguous local memory of either kind and a device. All else needs host operands."""
    cdef bint local_device = transfer.source.device or transfer.result.device
    if transfer.on_device and transfer.kind != ACCUMULATE:
        if not (local_device and (transfer.source.shape or transfer.result.shape)):
            return move(domain, target, transfer)
    if local_device:
        return with_host_operands(domain, target, transfer, dispatch)
    return accumulate_in_fragments(domain, target, transfer)


cdef inline bint locate(Target target, Regions regions, Transfer *transfer) except -1:
    """Aim the transfer at the one region that holds all of it, if there is one."""
    cdef i64 low = transfer.target.low, high = transfer.target.high
    cdef const Region *region = &regions.known.region
    if not contains(region, low, high) and not (regions.find(target, low, high) and contains(region, low, high)):
        return False
    aim_at_region(transfer, target, &regions.known)
    transfer.on_device = region.flags & DEVICE != 0  # exactly 0 or 1: `way_for` compares it
    if transfer.on_device:
        transfer.mapped = False
        if regions.cache is not None:  # the agent, which would catch a stale region, has no part in this transfer
            regions.cache.discard(region.base)
            regions.drop_known(regions.known.detaches)
    return True


cdef int perform_dynamic(Domain domain, Target target, Transfer *transfer) except -1:
    cdef Regions regions = <Regions>target.regions
    if regions.anchor:
        return through_mapped_table(domain, target, regions, transfer)
    if domain.has_own_atomics and regions.checked_in != domain.epoch:
        epoch = domain.epoch
        if regions.cache is not None:
            regions.revalidate(read(target.control, offset_of(&layout().anchor.detaches)))
        regions.checked_in = epoch  # only now, or another thread would trust the cache during the read
    if not locate(target, regions, transfer):
        return across_regions(domain, target, regions, transfer)
    # A key must be the region's current one, and outlive the transfer.
    if domain.has_own_atomics and (domain.drains or transfer.remote.key) and not transfer.on_device:
        return with_round_trips(domain, target, regions, transfer)
    return dispatch(domain, target, transfer)


cdef inline int through_mapped_table(Domain domain, Target target, Regions regions, Transfer *transfer) except -1:
    cdef i64 detaches
    cdef bint defers, is_unaided
    while True:
        detaches = load(&regions.anchor.detaches)
        if detaches != regions.known.detaches:
            regions.revalidate(detaches)
        if not locate(target, regions, transfer):
            return across_regions(domain, target, regions, transfer)
        is_unaided = has_copier(target) and goes_unaided(domain, target, transfer)
        if not is_unaided and is_applied(domain, target, transfer):  # the agent checks again, and holds the region
            return dispatch(domain, target, transfer)
        defers = defer_handlers(domain, transfer, is_unaided)
        try:
            if enter(regions.anchor, detaches):
                try:
                    if not is_unaided:
                        return dispatch(domain, target, transfer)
                    if copy_unaided(domain, target, transfer):
                        return 0
                finally:
                    leave(regions.anchor, detaches)
        finally:
            if defers:
                signals.resume()


cdef inline bint is_applied(Domain domain, Target target, const Transfer *transfer) except -1:
    if transfer.mapped or transfer.on_device or target.endpoint is None:
        return False
    if transfer.kind == ACCUMULATE:
        return domain.accumulates == IN_PLACE
    return way_for(target, transfer) is target.endpoint


cdef inline bint defer_handlers(Domain domain, const Transfer *transfer, bint is_unaided) except -1:
    """A signal handler would hold up `Detach` while the transfer is counted in. False if none could run anyway."""
    cdef bint in_place = is_unaided or (transfer.mapped and not (transfer.source.device or transfer.result.device))
    if in_place and transfer.kind != ACCUMULATE:
        return False
    if in_place and domain.accumulates == IN_PLACE:
        signals.defer_compiled()
    else:
        signals.defer()
    return True


cdef int with_round_trips(Domain domain, Target target, Regions regions, Transfer *transfer) except -1:
    """`enter` and `leave`, by a transport's own atomics. The transfer is complete when this returns."""
    cdef i64 detaches, count, current
    transfer.completion = NULL
    while True:
        detaches = regions.known.detaches
        count = offset_of(&layout().anchor.in_flight[detaches & 1])
        signals.defer()
        try:
            fetch_add(target.control, count, 1)
            try:
                current = read(target.control, offset_of(&layout().anchor.detaches))
                if current == detaches:
                    dispatch(domain, target, transfer)
                    return target.complete(False)
            finally:
                fetch_add(target.control, count, -1)
        finally:
            signals.resume()
        regions.revalidate(current)
        if not locate(target, regions, transfer):
            return across_regions(domain, target, regions, transfer)


cdef int across_regions(Domain domain, Target target, Regions regions, Transfer *whole) except -1:
    """No one region holds the transfer. If regions hold all of its blocks, do it piece by piece."""
    cdef Pieces pieces
    cdef Transfer piece
    cdef i64 done = 0
    check_pieces(target, regions, whole)  # no byte moves unless all can
    if whole.source.device or whole.result.device:
        return with_host_operands(domain, target, whole, perform_dynamic)
    cdef bytearray source = packed_copy(&whole.source), result = bytearray(whole.result.bytes)
    begin_pieces(&pieces, whole)
    while next_piece(&pieces, target, regions):
        piece = whole[0]
        piece.notify = 0
        if result:  # which is complete when this returns
            piece.completion = NULL
        contiguous(&piece.target, pieces.low, pieces.size, NULL)
        if source:
            contiguous(&piece.source, <i64><char *>source + done, pieces.size, <PyObject *>source)
        if result:
            contiguous(&piece.result, <i64><char *>result + done, pieces.size, <PyObject *>result)
        perform_dynamic(domain, target, &piece)
        done += pieces.size
    if result:
        flush(target, True)
        unpack_span(&whole.result, result)
    return 0


cdef int check_pieces(Target target, Regions regions, const Transfer *transfer) except -1:
    cdef Pieces pieces
    check_ends(target, regions, &transfer.target)
    begin_pieces(&pieces, transfer)
    while next_piece(&pieces, target, regions):
        pass
    return 0


cdef int outside_regions(Target target, i64 low, i64 high) except -1:
    raise Error(MPI.ERR_RMA_RANGE, f"bytes {low:#x}..{high:#x} lie outside every region that "
                                   f"rank {target.rank} has attached")


cdef int check_ends(Target target, Regions regions, const Span *span) except -1:
    """Most mistakes show at an end of a datatype, and need no walk through its blocks."""
    cdef Span sent
    if span.shape == NULL or span.bytes < span.shape.size:
        return 0
    if not place(&sent, span.address, span.shape, span.bytes // span.shape.size):  # a target may be longer than that
        return 0
    if not (regions.find(target, sent.low, sent.low + 1) and regions.find(target, sent.high - 1, sent.high)):
        outside_regions(target, sent.low, sent.high)
    return 0


cdef struct Pieces:
    # The blocks of a transfer's target, cut where regions end.
    Cursor cursor
    i64 element
    Run run        # the blocks that come before the cursor, at their displacements
    i64 low, size  # the current piece
    i64 high       # the end of its block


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


cdef bint next_piece(Pieces *pieces, Target target, Regions regions) except -1:
    pieces.low += pieces.size
    if pieces.low == pieces.high and not next_block(pieces):
        return False
    if not regions.find(target, pieces.low, pieces.high):
        outside_regions(target, pieces.low, pieces.high)
    pieces.size = min(pieces.high, regions.known.region.base + regions.known.region.size) - pieces.low
    if not pieces.size or pieces.size % pieces.element:
        outside_regions(target, pieces.low, pieces.high)
    return True
