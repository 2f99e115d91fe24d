"""What an origin knows of one target's attached regions.

A mapped table is searched in place. Otherwise the origin keeps a table of its own, trusts a hit in it, and asks on a
miss: the target's agent, or, with primitives alone, the target's table by gets.
"""

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._core.sync.remote_counters cimport layout, offset_of, read
from osc_rdma._datatypes.layout cimport Span, contiguous
from osc_rdma._memory.region_table cimport (
    ABSENT, DEVICE, IN_FLUX, MOVED, SHAREABLE, Leaf, Search, contains, fetch_leaf, search,
)
from osc_rdma._system.atomics cimport acquire
from osc_rdma._system.wait cimport Waiter, begin, end, pause
from osc_rdma._transports.endpoint cimport Completion, begin_bytes, new_completion
from osc_rdma._transports.transfer cimport GET, Remote

cdef enum:
    MOST_CACHED = 262144


@cython.final
cdef class Regions:
    """`anchor` is the address here of the anchor of the target's table, or 0."""

    def __init__(self, i64 anchor, PeerHeap heap):
        self.anchor, self.heap, self.checked_in = <Anchor *>anchor, heap, -1
        self.segments = []

    def forget(self):
        self.drop_known(self.known.detaches)
        self.cache = None

    cdef bint knows(self, i64 low, i64 high) noexcept:
        """Whether a cached region of host memory holds these bytes."""
        cdef const Region *region = NULL if self.cache is None else self.cache.overlapping(low, 1)
        return region and contains(region, low, high) and not region.flags & DEVICE

    cdef int revalidate(self, i64 detaches) except -1:
        if detaches != self.known.detaches:
            self.drop_known(detaches)
            self.cache = None
        return 0

    cdef bint find(self, Target target, i64 low, i64 high) except -1:
        """Make `known` the region that holds byte `low`. A cached one will do only if it reaches `high` too."""
        if self.anchor:
            return self.search_mapped(target, low)
        cdef Region found
        cdef const Region *region = NULL if self.cache is None else self.cache.overlapping(low, 1)
        if region == NULL or not contains(region, low, high):
            if not target.endpoint.applies:
                self.remember_leaf(target, low)
            elif target.endpoint.look_up(target.remote, low, &found):
                self.remember(&found)
            else:
                return False
            region = NULL if self.cache is None else self.cache.overlapping(low, 1)
        if region:
            self.set_known(Known(region[0], self.known.detaches, False, 0))
        return region != NULL

    cdef bint search_mapped(self, Target target, i64 address) except -1:
        cdef Waiter waiter
        cdef Region found
        cdef PeerSegment segment
        cdef i64 table, shift, detaches = self.known.detaches
        cdef Search outcome = search(self.anchor, self.table, self.table_shift, address, &found)
        if outcome == IN_FLUX or outcome == MOVED:
            begin(&waiter, NULL)
            try:
                while outcome == IN_FLUX or outcome == MOVED:
                    if outcome == MOVED:
                        table = acquire(&self.anchor.table)  # pairs with the release in `RegionTable.grow`
                        shift = 0 if self.heap is None else self.segment_at(target, table).shift
                        self.table, self.table_shift = table, shift
                    else:
                        pause(&waiter, target.control.progress, target.rank)
                    outcome = search(self.anchor, self.table, self.table_shift, address, &found)
            finally:
                end(&waiter)
        if outcome == ABSENT:
            return False
        shift = 0
        if self.heap is not None and found.flags & SHAREABLE:
            segment = self.segment_at(target, found.address)
            if segment is None:  # detached and freed since the search
                return False
            shift = segment.shift
        # Other threads may have run above, and raised the count. The region may have been detached meanwhile,
        # so it goes with the count from before the search, which makes the next transfer look again.
        cdef bint is_mapped = self.heap is None or found.flags & SHAREABLE
        self.set_known(Known(found, detaches, is_mapped, found.address - found.base + shift))
        return True

    cdef PeerSegment segment_at(self, Target target, i64 address):
        cdef PeerSegment segment
        for segment in self.segments:
            if segment.holds(address):
                return segment
        try:
            segment = self.heap.segment_at(address)
        except OSError as error:
            raise target.control.progress.unreachable(target.rank, error) from None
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

    cdef int remember_leaf(self, Target target, i64 address) except -1:
        """Cache the leaf of the target's table that would hold `address`, as the sequence lock allows."""
        cdef Waiter waiter
        cdef Leaf leaf
        cdef Remote control = target.control.remote
        cdef i64 anchor = control.address + offset_of(&layout().anchor), index
        cdef i64 detaches = read(target.control, offset_of(&layout().anchor.detaches))
        begin(&waiter, NULL)
        try:
            while not fetch_leaf(fetch, target, anchor, control.key, address, &leaf):
                pause(&waiter, target.control.progress, target.rank)
        finally:
            end(&waiter)
        self.revalidate(detaches)
        for index in range(leaf.count):
            self.remember(&leaf.regions[index])
        return 0


cdef bytearray fetch(target, i64 address, i64 key, i64 offset, i64 size):
    cdef bytearray data = bytearray(size)
    cdef Completion completion = new_completion(True, None)
    cdef Span local
    contiguous(&local, <i64><char *>data, size, <PyObject *>data)
    begin_bytes((<Target>target).endpoint, GET, Remote(address, key, 0), offset, local, completion)
    completion.wait()
    return data
