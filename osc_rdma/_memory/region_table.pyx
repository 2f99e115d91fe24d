"""A table of disjoint regions, sorted by displacement: a directory over leaves, both searched by bisection.

One thread writes, under the GIL, and other processes read meanwhile, under a sequence lock. A reader may see anything
before it checks the generation, so it clamps every index. Blocks that the table has outgrown stay for late readers.
A reader that maps the table uses `search`, and one that has only gets uses `fetch_leaf`.
"""

cimport cython
from libc.string cimport memcpy, memmove

from osc_rdma._system.atomics cimport acquire, fence_acquire, fence_release, peek, poke, release
from osc_rdma._system.buffers cimport writable_address

cdef enum:
    ENTRIES_A_GET = 256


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


cdef inline void begin_change(Anchor *anchor) noexcept:
    poke(&anchor.generation, anchor.generation + 1)
    fence_release()


cdef inline void end_change(Anchor *anchor) noexcept:
    release(&anchor.generation, anchor.generation + 1)


def private_block(size):
    return bytearray(size), 0


@cython.final
cdef class RegionTable:
    """`make(size)` gives a zeroed buffer and its key. Readers find the table through the anchor at `anchor`."""

    def __init__(self, i64 anchor=0, make=private_block):
        self.anchor = <Anchor *>anchor if anchor else &self.own_anchor
        self.make, self.blocks, self.spare_leaves = make, [], []

    cdef int grow(self) except -1:
        """Make sure of one spare leaf. Nothing that can fail happens while the table is in flux."""
        cdef Table *old = self.table
        if self.spare_leaves or (old and self.used_leaves < old.capacity):
            return 0
        cdef i64 capacity = 2 * old.capacity if old else 1
        block, key = self.make(leaf_offset(capacity, capacity))
        self.blocks.append(block)
        cdef i64 number = key
        cdef Table *table = <Table *>writable_address(block)
        table.capacity = capacity
        if old:
            table.count = old.count
            memcpy(entries_of(table), entries_of(old), old.count * sizeof(Entry))
            memcpy(<char *>table + leaf_offset(capacity, 0), <char *>old + leaf_offset(old.capacity, 0),
                   old.capacity * sizeof(Leaf))
        begin_change(self.anchor)
        self.table, self.anchor.key = table, number
        release(&self.anchor.table, <i64>table)  # a reader that acquires this may trust `capacity`
        end_change(self.anchor)
        return 0

    cdef Region *overlapping(self, i64 base, i64 size) noexcept:
        cdef Region *region = floor(self.table, base + size - 1)
        return region if region and region.base + region.size > base else NULL

    cdef int insert(self, const Region *region) except -1:
        """Add a region that overlaps no other."""
        cdef i64 position = 0, spare = -1, rank, moved
        cdef Leaf *leaf = NULL
        cdef Leaf *upper
        if self.size:
            position = bisect(entries_of(self.table), self.table.count, region.base)
            leaf = leaf_at(self.table, position)
        if leaf == NULL or leaf.count == LEAF:
            self.grow()
            spare = self.spare_leaves.pop() if self.spare_leaves else self.used_leaves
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
        return 0

    cdef int remove(self, i64 base) except -1:
        """Take out the region that begins at `base`, which must exist."""
        cdef Entry *entries = entries_of(self.table)
        cdef i64 position = bisect(entries, self.table.count, base)
        cdef Leaf *leaf = leaf_at(self.table, position)
        cdef i64 rank = rank_in(leaf, base)
        if leaf.count == 1:
            self.spare_leaves.append(entries[position].leaf)

        begin_change(self.anchor)
        memmove(&leaf.regions[rank - 1], &leaf.regions[rank - 1] + 1, (leaf.count - rank) * sizeof(Region))
        leaf.count -= 1
        if leaf.count:
            entries[position].first = leaf.regions[0].base
        else:
            self.table.count -= 1
            memmove(entries + position, entries + position + 1, (self.table.count - position) * sizeof(Entry))
        end_change(self.anchor)
        self.size -= 1
        return 0

    def add(self, i64 base, i64 size):
        """Insert a plain range, unless it overlaps one; say whether it went in."""
        cdef Region region = Region(base, size, base, 0, 0)
        return self.overlapping(base, size) == NULL and self.insert(&region) == 0

    def discard(self, i64 base):
        """Remove the range that begins at `base`, if there is one; say whether there was."""
        cdef const Region *region = self.overlapping(base, 1)
        return region != NULL and region.base == base and self.remove(base) == 0

    def find(self, i64 address):
        """The base and size of the range at `address`, as a reader finds it."""
        cdef Region region
        cdef Search outcome = search(self.anchor, self.anchor.table, 0, address, &region)
        return (region.base, region.size) if outcome == FOUND else None
