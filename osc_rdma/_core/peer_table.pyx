"""What every rank of a window knows of every other. A field takes room for each rank only if the ranks differ in it."""

import types
from array import array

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

    cdef int store(self, int field, const i64 *values, i64 step) except -1:
        cdef int rank = 1
        while rank < self.ranks and values[rank * step] == values[0]:
            rank += 1
        free(self.columns[field])
        (<i64 *>&self.first)[field], self.columns[field] = values[0], NULL
        if rank < self.ranks:
            self.columns[field] = <i64 *>malloc(self.ranks * sizeof(i64))
            if self.columns[field] == NULL:
                raise MemoryError(f"no memory for the records of {self.ranks} ranks")
            for rank in range(self.ranks):
                self.columns[field][rank] = values[rank * step]
        return 0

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

    def set_column(self, str name, values):
        cdef bytes packed = array("q", values).tobytes()
        self.store(NAMES.index(name), <const i64 *><char *>packed, 1)

    def __sizeof__(self):
        cdef int field
        stored = sum([self.columns[field] != NULL for field in range(FIELDS)])
        return object.__sizeof__(self) + stored * self.ranks * sizeof(i64)


cdef PeerTable read_peer_table(bytearray table):
    cdef PeerTable peers = PeerTable.__new__(PeerTable)
    cdef const Record *everyone = <Record *><char *>table
    cdef i64 total = 0
    cdef int field, rank
    peers.ranks = len(table) // sizeof(Record)
    for field in range(FIELDS):
        peers.store(field, <const i64 *>everyone + field, FIELDS)
    for rank in range(peers.ranks):
        peers.any_private |= everyone[rank].home == PRIVATE
        peers.any_device |= everyone[rank].home == DEVICE
        peers.lacks_comm |= everyone[rank].lacks_comm
        total += min(everyone[rank].size, LARGE)
    peers.agreed = peers.columns[0] == NULL and peers.first.spec != FAILED
    peers.large = total >= LARGE
    return peers
