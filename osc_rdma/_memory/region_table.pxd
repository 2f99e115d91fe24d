from osc_rdma._system.atomics cimport fetch_add, i64, load

cdef enum:
    LEAF = 64
    SHAREABLE = 1  # region flags
    DEVICE = 2     # the other bits are then the address of the region's descriptor

cdef enum Search:
    FOUND
    ABSENT
    IN_FLUX
    MOVED


cdef struct Region:
    i64 base, size  # the displacements that it answers to, in exact bytes
    i64 address     # where the owner has it; the same as `base` unless it was given an alias
    i64 key, flags


cdef struct Leaf:
    i64 count
    Region[LEAF] regions


cdef struct Entry:
    i64 first, leaf


cdef struct Table:
    # `capacity` entries follow, of which `count` are in use and sorted; then `capacity` leaves.
    i64 capacity, count


cdef struct Anchor:
    i64 generation  # odd while the table is in flux
    i64 table, key
    i64 detaches    # a cached region holds while this stands still; its parity picks the count below
    i64[12] padding
    i64[8] in_flight


cdef class RegionTable:
    cdef Anchor *anchor
    cdef Anchor own_anchor
    cdef Table *table
    cdef bint is_cache
    cdef object make
    cdef list blocks
    cdef i64 used_leaves, size
    cdef i64 spare  # an emptied leaf plus one, or 0. Its first `base` has the next likewise

    cdef i64 capacity_needed(self) noexcept nogil
    cdef void move_to(self, Table *table, i64 capacity, i64 key) noexcept nogil
    cdef int publish(self, const Region *region) except -1
    cdef void remember(self, const Region *region) noexcept nogil
    cdef void forget(self) noexcept nogil
    cdef void insert(self, const Region *region) noexcept nogil
    cdef void remove(self, i64 base) noexcept nogil
    cdef Region *overlapping(self, i64 base, i64 size) noexcept nogil


ctypedef bytearray (*Fetch)(object source, i64 address, i64 key, i64 offset, i64 size)


cdef Search search(const Anchor *anchor, i64 table, i64 shift, i64 address, Region *found) noexcept nogil
cdef bint fetch_leaf(Fetch fetch, object source, i64 anchor, i64 key, i64 address, Leaf *leaf) except -1


cdef inline Entry *entries_of(const Table *table) noexcept nogil:
    return <Entry *>(table + 1)


cdef inline i64 leaf_offset(i64 capacity, i64 leaf) noexcept nogil:
    return sizeof(Table) + capacity * sizeof(Entry) + leaf * sizeof(Leaf)


cdef inline bint contains(const Region *region, i64 low, i64 high) noexcept nogil:
    return region.base <= low and high <= region.base + region.size


cdef inline bint enter(Anchor *anchor, i64 detaches) noexcept nogil:
    """Hold off the release of regions found since `detaches` was read. False: one was detached, so look again."""
    # Sequentially consistent, like the two steps of `Attachments.drain`: it sees our count, or we see its detach.
    fetch_add(&anchor.in_flight[detaches & 1], 1)
    if load(&anchor.detaches) == detaches:
        return True
    leave(anchor, detaches)
    return False


cdef inline void leave(Anchor *anchor, i64 detaches) noexcept nogil:
    fetch_add(&anchor.in_flight[detaches & 1], -1)
