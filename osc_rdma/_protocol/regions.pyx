"""What an origin knows of one target's attached regions.

A mapped table is searched in place. Otherwise the origin keeps a table of its own, trusts a hit in it, and asks on a
miss: the target's agent, or, with primitives alone, the target's table by gets.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.string cimport memset

from osc_rdma._datatypes.layout cimport contiguous
from osc_rdma._memory.table cimport (
    ABSENT, IN_FLUX, LEAF, MOVED, SHAREABLE, Entry, Leaf, Search, Table, bisect, contains, leaf_offset, search,
)
from osc_rdma._protocol.words cimport layout, offset_of, read
from osc_rdma._system.atomics cimport acquire
from osc_rdma._system.wait cimport Waiter, begin, end, pause
from osc_rdma._transports.endpoint cimport GET, Area, Transfer

cdef enum:
    MOST_CACHED = 262144
    ENTRIES_A_GET = 256


@cython.final
cdef class Regions:
    """`anchor` is the address here of the anchor of the target's table, or 0."""

    def __init__(self, i64 anchor, PeerHeap heap):
        self.anchor, self.heap, self.checked_in = <Anchor *>anchor, heap, -1
        self.segments = []

    def forget(self):
        self.last.size, self.cache = 0, None

    cdef int revalidate(self, i64 detaches) except -1:
        if detaches != self.detaches:
            self.last.size, self.cache, self.detaches = 0, None, detaches
        return 0

    cdef bint find(self, Peers peers, Peer peer, i64 low, i64 high) except -1:
        """Make `last` the region that holds byte `low`. A cached one will do only if it reaches `high` too."""
        if self.anchor:
            return self.search_mapped(peers, peer, low)
        cdef Region found
        cdef const Region *region = NULL if self.cache is None else self.cache.overlapping(low, 1)
        if region == NULL or not contains(region, low, high):
            if not peer.endpoint.applies:
                self.fetch_leaf(peers, peer, low)
            elif peer.endpoint.look_up(peer.area, low, &found):
                self.remember(&found)
            else:
                return False
            region = NULL if self.cache is None else self.cache.overlapping(low, 1)
        if region:
            self.last = region[0]
        return region != NULL

    cdef bint search_mapped(self, Peers peers, Peer peer, i64 address) except -1:
        cdef Waiter waiter
        cdef Region found
        cdef PeerSegment segment
        cdef i64 table, shift, detaches = self.detaches
        cdef Search outcome = search(self.anchor, self.table, self.table_shift, address, &found)
        if outcome == IN_FLUX or outcome == MOVED:
            begin(&waiter, NULL)
            try:
                while outcome == IN_FLUX or outcome == MOVED:
                    if outcome == MOVED:
                        table = acquire(&self.anchor.table)  # pairs with the release in `RegionTable.grow`
                        shift = 0 if self.heap is None else self.segment_at(peers, peer, table).shift
                        self.table, self.table_shift = table, shift
                    else:
                        pause(&waiter, peers.watch, peer.rank)
                    outcome = search(self.anchor, self.table, self.table_shift, address, &found)
            finally:
                end(&waiter)
        if outcome == ABSENT:
            return False
        shift = 0
        if self.heap is not None and found.flags & SHAREABLE:
            segment = self.segment_at(peers, peer, found.address)
            if segment is None:  # detached and freed since the search
                return False
            shift = segment.shift
        # Other threads may have run above, and raised `self.detaches`. The region may have been detached meanwhile,
        # so it goes with the count from before the search, which makes the next transfer look again.
        self.last, self.shift, self.detaches = found, found.address - found.base + shift, detaches
        self.mapped = self.heap is None or found.flags & SHAREABLE
        return True

    cdef PeerSegment segment_at(self, Peers peers, Peer peer, i64 address):
        cdef PeerSegment segment
        for segment in self.segments:
            if segment.holds(address):
                return segment
        try:
            segment = self.heap.segment_at(address)
        except OSError as error:
            raise peers.watch.unreachable(peer.rank, error) from None
        if segment is not None:
            # No thread is copying in a segment that has gone: `Detach` would have waited for it.
            self.segments = [segment] + [each for each in self.segments if (<PeerSegment>each).is_current()]
        return segment

    cdef int remember(self, const Region *region) except -1:
        cdef const Region *stale
        if self.cache is None or self.cache.size >= MOST_CACHED:
            self.cache = RegionTable()
        while (stale := self.cache.overlapping(region.base, region.size)) != NULL:
            self.cache.remove(stale.base)
        return self.cache.insert(region)

    cdef int fetch_leaf(self, Peers peers, Peer peer, i64 address) except -1:
        """Cache the leaf of the target's table that would hold `address`, as the sequence lock allows."""
        cdef Waiter waiter
        cdef Leaf leaf
        cdef i64 index, detaches = 0
        begin(&waiter, NULL)
        try:
            while not read_leaf(peer, address, &leaf, &detaches):
                pause(&waiter, peers.watch, peer.rank)
        finally:
            end(&waiter)
        self.revalidate(detaches)
        for index in range(leaf.count):
            self.remember(&leaf.regions[index])
        return 0


cdef bytearray fetch(Peer peer, Area area, i64 offset, i64 size):
    cdef bytearray data = bytearray(size)
    cdef Transfer transfer
    memset(&transfer, 0, sizeof(transfer))
    transfer.kind, transfer.area, transfer.wait = GET, area, True
    contiguous(&transfer.result, <i64><char *>data, size, <PyObject *>data)
    contiguous(&transfer.target, offset, size, NULL)
    peer.endpoint.start(&transfer)
    return data


cdef i64 generation_of(Peer peer) except? -1:
    """By a get. An atomic would write the word back, and might undo a store of its owner's."""
    cdef bytearray data = fetch(peer, peer.control.area, offset_of(&layout().anchor.generation), sizeof(i64))
    return (<i64 *><char *>data)[0]


cdef bint read_leaf(Peer peer, i64 address, Leaf *leaf, i64 *detaches) except -1:
    """False if the table changed meanwhile. No get leaves the table's block, whatever was read."""
    detaches[0] = read(peer.control, offset_of(&layout().anchor.detaches))
    cdef i64 generation = generation_of(peer)
    cdef bytearray data = fetch(peer, peer.control.area, offset_of(&layout().anchor.table), sizeof(Area))
    cdef Area area = (<Area *><char *>data)[0]
    if generation & 1 or generation_of(peer) != generation:
        return False
    leaf.count = 0
    data = fetch(peer, area, 0, sizeof(Table)) if area.address else bytearray(sizeof(Table))
    cdef Table table = (<Table *><char *>data)[0]
    cdef i64 low = 0, high = min(table.count, table.capacity), middle
    while high - low > ENTRIES_A_GET:
        middle = (low + high) // 2
        data = fetch(peer, area, sizeof(Table) + middle * sizeof(Entry), sizeof(Entry))
        low, high = (middle, high) if (<Entry *><char *>data).first <= address else (low, middle)
    if high > low:
        data = fetch(peer, area, sizeof(Table) + low * sizeof(Entry), (high - low) * sizeof(Entry))
        middle = (<Entry *><char *>data)[bisect(<Entry *><char *>data, high - low, address)].leaf
        data = fetch(peer, area, leaf_offset(table.capacity, min(max(middle, 0), table.capacity - 1)), sizeof(Leaf))
        leaf[0] = (<Leaf *><char *>data)[0]
    return generation_of(peer) == generation and 0 <= leaf.count <= LEAF
