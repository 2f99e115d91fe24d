"""Find the memory that a transfer names, before any byte moves, and keep it attached while the origin touches it."""

from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport (
    Cursor, Fragment, Run, advance, contiguous, element_size, pack, rewind, unpack,
)
from osc_rdma._memory.table cimport DEVICE, contains, enter, leave
from osc_rdma._protocol.fragments cimport accumulate_in_fragments
from osc_rdma._protocol.peers cimport IN_PLACE, count_in, flush, goes_by_agent, move
from osc_rdma._protocol.regions cimport Regions
from osc_rdma._protocol.staging cimport with_host_operands
from osc_rdma._protocol.words cimport fetch_add, layout, offset_of, read, signal
from osc_rdma._system cimport signals
from osc_rdma._system.atomics cimport i64, load
from osc_rdma._transports.endpoint cimport Area

from mpi4py import MPI

from osc_rdma._system.errors import Error


cdef int out_of_range(Peer peer, const Transfer *transfer) except -1:
    raise Error(MPI.ERR_RMA_RANGE, f"bytes {transfer.target.low}..{transfer.target.high} lie outside "
                                   f"rank {peer.rank}'s window of {peer.size} bytes")


cdef int notify(Peers peers, Peer peer, const Transfer *transfer) except -1:
    """For a transfer whose notification could not travel with it."""
    flush(peer, False)
    if peer.counters.mapped or not peer.endpoint.applies:
        return signal(peer.counters, transfer.notify, 1)
    peer.endpoint.signal(peer.counters.area, transfer.notify, 1, True)
    count_in(peers, peer)
    return peer.ask(True)


cdef int dispatch_device(Peers peers, Peer peer, Transfer *transfer) except -1:
    """The driver copies between contiguous local memory of either kind and a device. All else needs host operands."""
    cdef bint local_device = transfer.source.device or transfer.result.device
    if transfer.on_device and transfer.kind != ACCUMULATE:
        if not (local_device and (transfer.source.shape or transfer.result.shape)):
            return move(peers, peer, transfer)
    if local_device:
        return with_host_operands(peers, peer, transfer, dispatch)
    return accumulate_in_fragments(peers, peer, transfer)


cdef inline bint locate(Peers peers, Peer peer, Regions regions, Transfer *transfer) except -1:
    """Aim the transfer at the one region that holds all of it, if there is one."""
    cdef i64 low = transfer.target.low, high = transfer.target.high
    if not contains(&regions.last, low, high):
        if not regions.find(peers, peer, low, high) or not contains(&regions.last, low, high):
            return False
    transfer.area = Area(regions.last.address - regions.last.base, regions.last.key if peers.carried else peer.area.key)
    transfer.mapped, transfer.shift, transfer.on_device = regions.mapped, regions.shift, regions.last.flags & DEVICE
    if transfer.on_device:
        transfer.mapped, transfer.area.key = False, regions.last.address
        if regions.cache is not None:  # the agent, which would catch a stale region, has no part in this transfer
            regions.cache.discard(regions.last.base)
            regions.last.size = 0
    return True


cdef int perform_dynamic(Peers peers, Peer peer, Transfer *transfer) except -1:
    cdef Regions regions = <Regions>peer.regions
    if regions.anchor:
        return through_mapped_table(peers, peer, regions, transfer)
    if peers.carried and regions.checked_in != peers.epoch:
        regions.checked_in = peers.epoch
        if regions.cache is not None:
            regions.revalidate(read(peer.control, offset_of(&layout().anchor.detaches)))
    if not locate(peers, peer, regions, transfer):
        return across_regions(peers, peer, regions, transfer)
    # A key must be the region's current one, and outlive the transfer.
    if peers.carried and (peers.careful or transfer.area.key) and not transfer.on_device:
        return with_round_trips(peers, peer, regions, transfer)
    return dispatch(peers, peer, transfer)


cdef inline int through_mapped_table(Peers peers, Peer peer, Regions regions, Transfer *transfer) except -1:
    cdef i64 detaches
    cdef bint defers
    while True:
        detaches = load(&regions.anchor.detaches)
        if detaches != regions.detaches:
            regions.revalidate(detaches)
        if not locate(peers, peer, regions, transfer):
            return across_regions(peers, peer, regions, transfer)
        if goes_by_agent(peers, peer, transfer):  # which checks again, and counts itself in
            return dispatch(peers, peer, transfer)
        defers = defer_handlers(peers, transfer)
        try:
            if enter(regions.anchor, detaches):
                try:
                    return dispatch(peers, peer, transfer)
                finally:
                    leave(regions.anchor, detaches)
        finally:
            if defers:
                signals.resume()


cdef inline bint defer_handlers(Peers peers, const Transfer *transfer) except -1:
    """A signal handler would hold up `Detach` while the transfer is counted in. False if none could run anyway."""
    cdef bint in_place = transfer.mapped and not (transfer.source.device or transfer.result.device)
    if in_place and transfer.kind != ACCUMULATE:
        return False
    if in_place and peers.accumulates == IN_PLACE:
        signals.defer_compiled()
    else:
        signals.defer()
    return True


cdef int with_round_trips(Peers peers, Peer peer, Regions regions, Transfer *transfer) except -1:
    """`enter` and `leave`, by a carrier's atomics."""
    cdef i64 detaches, count, current
    while True:
        detaches = regions.detaches
        count = offset_of(&layout().anchor.in_flight[detaches & 1])
        signals.defer()
        try:
            fetch_add(peer.control, count, 1)
            try:
                current = read(peer.control, offset_of(&layout().anchor.detaches))
                if current == detaches:
                    dispatch(peers, peer, transfer)
                    return peer.complete(False)
            finally:
                fetch_add(peer.control, count, -1)
        finally:
            signals.resume()
        regions.revalidate(current)
        if not locate(peers, peer, regions, transfer):
            return across_regions(peers, peer, regions, transfer)


cdef int across_regions(Peers peers, Peer peer, Regions regions, Transfer *whole) except -1:
    """No one region holds the transfer. If regions hold all of its blocks, do it piece by piece."""
    if whole.source.device or whole.result.device:
        return with_host_operands(peers, peer, whole, perform_dynamic)
    cdef list pieces = pieces_of(peers, peer, regions, whole)
    cdef bytearray source = bytearray(whole.source.bytes), result = bytearray(whole.result.bytes)
    cdef Transfer piece
    cdef Cursor cursor
    cdef i64 done = 0, offset, size
    rewind(&cursor, &whole.source)
    pack(&cursor, source, cursor.left)
    for offset, size in pieces:
        piece = whole[0]
        piece.notify, piece.wait = 0, False
        contiguous(&piece.target, offset, size, NULL)
        if source:
            contiguous(&piece.source, <i64><char *>source + done, size, <PyObject *>source)
        if result:
            contiguous(&piece.result, <i64><char *>result + done, size, <PyObject *>result)
        perform_dynamic(peers, peer, &piece)
        done += size
    if result:
        flush(peer, True)
        rewind(&cursor, &whole.result)
        unpack(&cursor, result, cursor.left)
    return 0


cdef list pieces_of(Peers peers, Peer peer, Regions regions, const Transfer *transfer):
    cdef list pieces = []
    cdef Cursor cursor
    cdef Fragment fragment
    cdef Run run
    cdef i64 block, low, high, end
    cdef i64 element = element_size(transfer.operator) if transfer.kind == ACCUMULATE else 1
    rewind(&cursor, &transfer.target)
    while cursor.left:
        run = Run(0, cursor.left, 1, 0)
        advance(&cursor, cursor.left, &fragment, &run, 1)
        for block in range(run.count):
            low = fragment.address + run.offset + block * run.stride
            high = low + run.length
            while low < high:
                end = min(high, regions.last.base + regions.last.size) if regions.find(peers, peer, low, high) else low
                if end == low or (end - low) % element:
                    raise Error(MPI.ERR_RMA_RANGE, f"bytes {low:#x}..{high:#x} lie outside every region that "
                                                   f"rank {peer.rank} has attached")
                pieces.append((low, end - low))
                low = end
    return pieces
