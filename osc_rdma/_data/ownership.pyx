"""Find the part that holds an item, and sort entries by owner. Owners that aren't touched cost nothing."""

cimport cython
from libc.stdlib cimport calloc, free

import numpy as np

cdef enum:
    BUCKETS = 1024


@cython.final
cdef class Borders:
    """Between the parts of one axis: `starts` begins with 0, and ends with the axis's length."""

    def __init__(self, starts):
        self.starts = np.array(starts, np.int64)
        self.parts.count = self.starts[len(starts) - 1]
        while self.parts.count >> self.parts.shift > BUCKETS + 4 * len(starts):
            self.parts.shift += 1
        firsts = np.arange(0, self.parts.count, <i64>1 << self.parts.shift)
        self.first_parts = (np.searchsorted(self.starts, firsts, "right") - 1).astype(np.int32)
        self.parts.starts = <const i64 *><size_t>self.starts.ctypes.data
        self.parts.first_parts = <const int32_t *><size_t>self.first_parts.ctypes.data

    def __reduce__(self):
        return Borders, (self.starts,)


@cython.final
cdef class Tally:
    """For a stable counting sort: `take_turn` for each entry, then `list_groups`, and at last `clear`.

    All threads share it, so no Python code may run from the first of those calls to the last.
    """

    def __cinit__(self, unsigned ranks):
        self.ranks = ranks
        self.counts = <i64 *>calloc(ranks, sizeof(i64) + sizeof(int32_t))
        if self.counts == NULL:
            raise MemoryError(f"no memory to count the entries of {ranks} ranks")
        self.touched = <int32_t *>(self.counts + ranks)

    def __dealloc__(self):
        free(self.counts)

    cdef int list_groups(self, Group *groups) noexcept:
        """Return how many there are. From now on an entry's sorted place is its owner's count plus its turn."""
        cdef i64 first = 0
        cdef int at, owner
        for at in range(self.used):
            owner = self.touched[at]
            groups[at] = Group(owner, first, self.counts[owner])
            self.counts[owner] = first
            first += groups[at].count
        return self.used

    cdef void clear(self) noexcept:
        while self.used:
            self.used -= 1
            self.counts[self.touched[self.used]] = 0
