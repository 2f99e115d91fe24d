"""What every rank of a window knows of every other. A field takes room for each rank only if the ranks differ in it."""

import types

cimport cython

from osc_rdma._memory import capacity

cdef i64 LARGE = capacity.LARGE


@cython.final
cdef class PeerTable:
    def __init__(self, bytearray table):
        """This uses up the `table` of all records."""
        cdef const Record *everyone = <Record *><char *>table
        cdef i64 *words = <i64 *>everyone
        cdef i64 total = 0, rank, index
        self.ranks, self.first = len(table) // sizeof(Record), everyone[0]
        for rank in range(self.ranks):
            self.any_private |= everyone[rank].home == PRIVATE
            self.any_device |= everyone[rank].home == DEVICE
            self.lacks_comm |= everyone[rank].lacks_comm
            total += min(everyone[rank].size, LARGE)
        self.agreed = is_same(&everyone.spec, self.ranks) and self.first.spec != FAILED
        self.large = total >= LARGE
        for index in range(FIELDS):
            if not is_same(words + index, self.ranks):
                self.fields[self.width] = index
                self.width += 1
        for rank in range(self.ranks):
            for index in range(self.width):
                words[rank * self.width + index] = words[rank * FIELDS + self.fields[index]]
        self.rows = (<char *>words)[:self.ranks * self.width * sizeof(i64)]

    cdef Record record_of(self, int rank) noexcept:
        cdef Record record = self.first
        cdef int index
        for index in range(self.width):
            (<i64 *>&record)[self.fields[index]] = (<i64 *><char *>self.rows)[rank * self.width + index]
        return record

    def of(self, int rank):
        cdef Record record = self.record_of(rank)
        return types.SimpleNamespace(**<dict>record, on_device=record.home == DEVICE)

    def column(self, str name, ranks=None):
        """The field of these ranks, or else of all."""
        return [(<dict>self.record_of(rank))[name] for rank in (range(self.ranks) if ranks is None else ranks)]

    def __sizeof__(self):
        return object.__sizeof__(self) + len(self.rows)


cdef bint is_same(const i64 *field, int ranks) noexcept:
    """Whether all records have the first one's value there."""
    cdef int rank = 1
    while rank < ranks and field[rank * FIELDS] == field[0]:
        rank += 1
    return rank == ranks
