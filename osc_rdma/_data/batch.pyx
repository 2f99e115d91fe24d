"""Sort entries by owner, stably, for one transfer to each. This module needs no MPI.

It is a counting sort: `enter` each entry, then `list_groups`, and then `sort_entry` each.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport INT32_MAX
from libc.string cimport memset


@cython.final
cdef class Batch:
    """For up to `count` entries, with so many `words` each. Endpoints hold it, and through it the local `arrays`."""

    def __cinit__(self, i64 count, i64 words, int ranks, arrays):
        if count > INT32_MAX:
            raise MemoryError(f"{count} entries are too many for one batch")
        cdef i64 owners = min(count, ranks), an_entry = sizeof(Entry) + (1 + words) * sizeof(i64)
        cdef i64 size = owners * (sizeof(Group) + 2 * sizeof(Shape)) + count * an_entry + ranks * sizeof(i64)
        self.arrays, self.memory = arrays, PyBytes_FromStringAndSize(NULL, size)
        self.groups = <Group *><char *>self.memory
        self.shapes = <Shape *>(self.groups + owners)
        self.entries = <Entry *>(self.shapes + 2 * owners)
        self.offsets = <i64 *>(self.entries + count)
        self.places = self.offsets + count
        self.counts = <i64 *>memset(self.places + words * count, 0, ranks * sizeof(i64))

    cdef void list_groups(self, int last) noexcept:
        """That of the rank `last` comes last: a caller copies its own part while the others are under way."""
        cdef i64 first = 0, owner
        cdef int at
        for at in range(self.owners):
            if self.groups[at].owner == last:
                self.groups[at].owner, self.groups[self.owners - 1].owner = self.groups[self.owners - 1].owner, last
            owner = self.groups[at].owner
            self.groups[at] = Group(owner, first, self.counts[owner])
            self.counts[owner] = first
            first += self.groups[at].count
