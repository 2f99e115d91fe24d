"""What every rank of a window knows of every other. A field takes room for each rank only if the ranks differ in it."""

import types

cimport cython

from osc_rdma._memory import capacity

cdef i64 LARGE = capacity.LARGE
cdef Record nothing
cdef list NAMES = list(nothing)


@cython.final
cdef class PeerTable:
    cdef i64 value(self, int field, int rank) except? -1:
        cdef bytearray column = self.columns[field]
        return (<i64 *>&self.first)[field] if column is None else (<i64 *><char *>column)[rank]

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
        return object.__sizeof__(self) + sum(map(len, filter(None, self.columns)))


cdef bytearray column_of(const i64 *values, int ranks):
    """One field of the records, packed. None if it is the same in all."""
    cdef int rank = 1
    while rank < ranks and values[rank * FIELDS] == values[0]:
        rank += 1
    if rank == ranks:
        return None
    cdef bytearray column = bytearray(ranks * sizeof(i64))
    for rank in range(ranks):
        (<i64 *><char *>column)[rank] = values[rank * FIELDS]
    return column


cdef PeerTable read_peer_table(bytearray table):
    cdef PeerTable peers = PeerTable.__new__(PeerTable)
    cdef const Record *everyone = <Record *><char *>table
    cdef i64 total = 0
    cdef int field, rank
    peers.ranks, peers.columns = len(table) // sizeof(Record), [None] * FIELDS
    peers.first = everyone[0]
    for field in range(FIELDS):
        peers.columns[field] = column_of(<const i64 *>everyone + field, peers.ranks)
    for rank in range(peers.ranks):
        peers.any_private |= everyone[rank].home == PRIVATE
        peers.any_device |= everyone[rank].home == DEVICE
        peers.lacks_comm |= everyone[rank].lacks_comm
        total += min(everyone[rank].size, LARGE)
    peers.agreed = peers.columns[0] is None and peers.first.spec != FAILED
    peers.large = total >= LARGE
    return peers
