"""A table of disjoint regions, sorted by displacement: a directory over leaves, both searched by bisection.

One thread at a time writes, and other processes read meanwhile, under a sequence lock. A reader may see anything
before it checks the generation, so it clamps every index. Blocks that the table has outgrown stay for late readers.
A reader that maps the table uses `search`, and one that has only gets uses `fetch_leaf`.
A cache of another rank's regions is such a table too, but has no readers beside its writer, and needs no GIL.
"""

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memmove

from osc_rdma._system.atomics cimport acquire, fence_acquire, fence_release, peek, poke, release
from osc_rdma._system.buffers cimport writable_address

cdef enum:
    ENTRIES_A_GET = 256
    MOST_CACHED = 262144


cdef i64 bisect(const Entry *entries, i64 count, i64 address) noexcept nogil:
    """The last entry that begins at or below `address`, or else the first."""
    cdef i64 low = 0, middle
    while count - low > 1:
        middle = (low + count) // 2
        if entries[middle].first <= address:
            low = middle
        else:
            count = middle
    return low


cdef inline i64 rank_in(const Leaf *leaf, i64 address) noexcept nogil:
    """How many of the leaf's regions begin at or below `address`."""
    cdef i64 low = 0, high = min(peek(&leaf.count), <i64>LEAF), middle
    while low < high:
        middle = (low + high) // 2
        if leaf.regions[middle].base <= address:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline Leaf *leaf_at(const Table *table, i64 position) noexcept nogil:
    cdef i64 leaf = min(max(peek(&entries_of(table)[position].leaf), 0), table.capacity - 1)
    return <Leaf *>(<char *>table + leaf_offset(table.capacity, leaf))


cdef inline Region *floor(const Table *table, i64 address) noexcept nogil:
    """The last region that begins at or below `address`."""
    cdef i64 count = min(peek(&table.count), table.capacity) if table else 0
    if count <= 0:
        return NULL
    cdef const Leaf *leaf = leaf_at(table, bisect(entries_of(table), count, address))
    cdef i64 rank = rank_in(leaf, address)
    return <Region *>&leaf.regions[rank - 1] if rank else NULL


cdef Search search(const Anchor *anchor, i64 table, i64 shift, i64 address, Region *found) noexcept nogil:
    """Find the region at `address`, in a table that is known to be at `table` and is mapped `shift` bytes away."""
    cdef i64 generation = acquire(&anchor.generation)  # pairs with the release in `end_change`
    if generation & 1:
        return IN_FLUX
    if peek(&anchor.table) != table:
        return MOVED
    cdef const Region *region = floor(<Table *>(table + shift) if table else NULL, address)
    if region:
        found[0] = region[0]
    fence_acquire()  # pairs with the fence in `begin_change`: if we saw a change, we see its generation
    if peek(&anchor.generation) != generation:
        return IN_FLUX
    return FOUND if region and address < found.base + found.size else ABSENT


cdef i64 fetch_generation(Fetch fetch, source, i64 anchor, i64 key) except? -1:
    """By a get. An atomic would write the word back, and might undo a store of its owner's."""
    cdef bytearray data = fetch(source, anchor, key, 0, sizeof(i64))
    return (<Anchor *><char *>data).generation


cdef bint fetch_leaf(Fetch fetch, source, i64 anchor, i64 key, i64 address, Leaf *leaf) except -1:
    """Copy the leaf that would hold `address`. False if the table changed meanwhile.

    `anchor` and `key` say where its owner has the anchor. No get leaves the table's block, whatever was read.
    """
    cdef i64 generation = fetch_generation(fetch, source, anchor, key)
    cdef bytearray data = fetch(source, anchor, key, sizeof(i64), 2 * sizeof(i64))  # `table` and `key`
    cdef i64 block = (<i64 *><char *>data)[0], block_key = (<i64 *><char *>data)[1]
    if generation & 1 or fetch_generation(fetch, source, anchor, key) != generation:
        return False
    leaf.count = 0
    data = fetch(source, block, block_key, 0, sizeof(Table)) if block else bytearray(sizeof(Table))
    cdef Table table = (<Table *><char *>data)[0]
    cdef i64 low = 0, high = min(table.count, table.capacity), middle, number
    while high - low > ENTRIES_A_GET:
        middle = (low + high) // 2
        data = fetch(source, block, block_key, sizeof(Table) + middle * sizeof(Entry), sizeof(Entry))
        if (<Entry *><char *>data).first <= address:
            low = middle
        else:
            high = middle
    if high > low:
        data = fetch(source, block, block_key, sizeof(Table) + low * sizeof(Entry), (high - low) * sizeof(Entry))
        number = (<Entry *><char *>data)[bisect(<Entry *><char *>data, high - low, address)].leaf
        number = min(max(number, 0), table.capacity - 1)
        data = fetch(source, block, block_key, leaf_offset(table.capacity, number), sizeof(Leaf))
        leaf[0] = (<Leaf *><char *>data)[0]
    return fetch_generation(fetch, source, anchor, key) == generation and 0 <= leaf.count <= LEAF


cdef inline void begin_change(Anchor *anchor) noexcept nogil:
    poke(&anchor.generation, anchor.generation + 1)
    fence_release()


cdef inline void end_change(Anchor *anchor) noexcept nogil:
    release(&anchor.generation, anchor.generation + 1)


@cython.final
cdef class RegionTable:
    """`make(size)` gives a zeroed buffer and its key, and readers find the table by `anchor`. A cache has none."""

    def __init__(self, i64 anchor=0, make=None):
        self.anchor = <Anchor *>anchor if anchor else &self.own_anchor
        self.is_cache, self.make, self.blocks = make is None, make, []

    def __dealloc__(self):
        if self.is_cache:
            free(self.table)

    cdef i64 capacity_needed(self) noexcept nogil:
        """Zero if there is a spare leaf. Nothing that can fail may happen while the table is in flux."""
        if self.table == NULL:
            return 1
        return 0 if self.spare or self.used_leaves < self.table.capacity else 2 * self.table.capacity

    cdef void move_to(self, Table *table, i64 capacity, i64 key) noexcept nogil:
        cdef Table *old = self.table
        table.capacity = capacity
        if old:
            table.count = old.count
            memcpy(entries_of(table), entries_of(old), old.count * sizeof(Entry))
            memcpy(<char *>table + leaf_offset(capacity, 0), <char *>old + leaf_offset(old.capacity, 0),
                   old.capacity * sizeof(Leaf))
        begin_change(self.anchor)
        self.table, self.anchor.key = table, key
        release(&self.anchor.table, <i64>table)  # a reader that acquires this may trust `capacity`
        end_change(self.anchor)

    cdef int publish(self, const Region *region) except -1:
        """Add a region that overlaps no other."""
        cdef i64 capacity = self.capacity_needed()
        if capacity:
            block, key = self.make(leaf_offset(capacity, capacity))
            self.blocks.append(block)
            self.move_to(<Table *>writable_address(block), capacity, key)
        self.insert(region)
        return 0

    cdef void remember(self, const Region *region) noexcept nogil:
        """Add a region to a cache, in place of those that it overlaps; unless there is no memory."""
        cdef const Region *stale
        if self.size >= MOST_CACHED:
            self.forget()
        while (stale := self.overlapping(region.base, region.size)) != NULL:
            self.remove(stale.base)
        cdef Table *old = self.table
        cdef Table *grown
        cdef i64 capacity = self.capacity_needed()
        if capacity:
            if (grown := <Table *>calloc(1, leaf_offset(capacity, capacity))) == NULL:
                return
            self.move_to(grown, capacity, 0)
            free(old)
        self.insert(region)

    cdef void forget(self) noexcept nogil:
        """Empty a cache."""
        free(self.table)
        self.table = NULL
        self.anchor.table = self.used_leaves = self.size = self.spare = 0

    cdef Region *overlapping(self, i64 base, i64 size) noexcept nogil:
        cdef Region *region = floor(self.table, base + size - 1)
        return region if region and region.base + region.size > base else NULL

    cdef void insert(self, const Region *region) noexcept nogil:
        cdef i64 position = 0, spare = -1, rank, moved
        cdef Leaf *leaf = NULL
        cdef Leaf *upper
        if self.size:
            position = bisect(entries_of(self.table), self.table.count, region.base)
            leaf = leaf_at(self.table, position)
        if leaf == NULL or leaf.count == LEAF:
            spare = self.spare - 1 if self.spare else self.used_leaves
            self.spare = (<Leaf *>(<char *>self.table + leaf_offset(self.table.capacity, spare))).regions[0].base
            self.used_leaves = max(self.used_leaves, spare + 1)
        cdef Table *table = self.table
        cdef Entry *entries = entries_of(table)

        begin_change(self.anchor)
        if not self.size:
            entries[0].leaf, table.count = spare, 1
        elif spare >= 0:
            moved = table.count - position - 1
            memmove(entries + position + 2, entries + position + 1, moved * sizeof(Entry))
            entries[position + 1].leaf = spare
            table.count += 1
            leaf, upper = leaf_at(table, position), leaf_at(table, position + 1)
            memcpy(upper.regions, &leaf.regions[LEAF // 2], LEAF // 2 * sizeof(Region))
            leaf.count = upper.count = LEAF // 2
            entries[position + 1].first = upper.regions[0].base
            position += region.base > upper.regions[0].base
        leaf = leaf_at(table, position)
        rank = rank_in(leaf, region.base)
        memmove(&leaf.regions[rank] + 1, &leaf.regions[rank], (leaf.count - rank) * sizeof(Region))
        leaf.regions[rank] = region[0]
        leaf.count += 1
        entries[position].first = leaf.regions[0].base
        end_change(self.anchor)
        self.size += 1

    cdef void remove(self, i64 base) noexcept nogil:
        """Take out the region that begins at `base`, which must exist."""
        cdef Entry *entries = entries_of(self.table)
        cdef i64 position = bisect(entries, self.table.count, base)
        cdef Leaf *leaf = leaf_at(self.table, position)
        cdef i64 rank = rank_in(leaf, base)

        begin_change(self.anchor)
        memmove(&leaf.regions[rank - 1], &leaf.regions[rank - 1] + 1, (leaf.count - rank) * sizeof(Region))
        leaf.count -= 1
        if leaf.count:
            entries[position].first = leaf.regions[0].base
        else:
            leaf.regions[0].base, self.spare = self.spare, entries[position].leaf + 1
            self.table.count -= 1
            memmove(entries + position, entries + position + 1, (self.table.count - position) * sizeof(Entry))
        end_change(self.anchor)
        self.size -= 1

    def add(self, i64 base, i64 size):
        """Insert a plain range, unless it overlaps one; say whether it went in."""
        cdef Region region = Region(base, size, base, 0, 0)
        if self.overlapping(base, size):
            return False
        if self.is_cache:
            self.remember(&region)
        else:
            self.publish(&region)
        return True

    def discard(self, i64 base):
        """Remove the range that begins at `base`, if there is one; say whether there was."""
        cdef const Region *region = self.overlapping(base, 1)
        if region == NULL or region.base != base:
            return False
        self.remove(base)
        return True

    def find(self, i64 address):
        """The base and size of the range at `address`, as a reader finds it."""
        cdef Region region
        cdef Search outcome = search(self.anchor, self.anchor.table, 0, address, &region)
        return (region.base, region.size) if outcome == FOUND else None
