"""What every rank of a window knows of every other. A field takes room for each rank only if the ranks differ in it."""

import types

cimport cython
from libc.stdlib cimport free, malloc

from osc_rdma._memory import capacity

cdef i64 LARGE = capacity.LARGE
cdef Record nothing
cdef list NAMES = list(nothing)


@cython.final
cdef class PeerTable:
    def __dealloc__(self):
        cdef int field
        for field in range(FIELDS):
            free(self.columns[field])

    cdef i64 value(self, int field, int rank) noexcept:
        return self.columns[field][rank] if self.columns[field] else (<i64 *>&self.first)[field]

    def of(self, int rank):
        cdef Record record
        cdef int field
        for field in range(FIELDS):
            (<i64 *>&record)[field] = self.value(field, rank)
        return types.SimpleNamespace(**<dict>record, on_device=record.home == DEVICE)

    def column(self, str name, ranks=None):
        """The field of these ranks, or else of all."""
        cdef int field = NAMES.index(name), rank
        return [self.value(field, rank) for rank in (range(self.ranks) if ranks is None else ranks)]

    def __sizeof__(self):
        cdef int field
        stored = sum([self.columns[field] != NULL for field in range(FIELDS)])
        return object.__sizeof__(self) + stored * self.ranks * sizeof(i64)


cdef i64 *column_of(const i64 *values, int ranks) except? NULL:
    """One field of the records, packed. Null if it is the same in all."""
    cdef int rank = 1
    while rank < ranks and values[rank * FIELDS] == values[0]:
        rank += 1
    if rank == ranks:
        return NULL
    cdef i64 *column = <i64 *>malloc(ranks * sizeof(i64))
    if column == NULL:
        raise MemoryError(f"no memory for the records of {ranks} ranks")
    for rank in range(ranks):
        column[rank] = values[rank * FIELDS]
    return column


cdef PeerTable read_peer_table(bytearray table):
    cdef PeerTable peers = PeerTable.__new__(PeerTable)
    cdef const Record *everyone = <Record *><char *>table
    cdef i64 total = 0
    cdef int field, rank
    peers.ranks = len(table) // sizeof(Record)
    peers.first = everyone[0]
    for field in range(FIELDS):
        peers.columns[field] = column_of(<const i64 *>everyone + field, peers.ranks)
    for rank in range(peers.ranks):
        peers.any_private |= everyone[rank].home == PRIVATE
        peers.any_device |= everyone[rank].home == DEVICE
        peers.lacks_comm |= everyone[rank].lacks_comm
        total += min(everyone[rank].size, LARGE)
    peers.agreed = peers.columns[0] == NULL and peers.first.spec != FAILED
    peers.large = total >= LARGE
    return peers
