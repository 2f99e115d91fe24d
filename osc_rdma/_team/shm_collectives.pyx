"""Collectives without MPI, for a team on one host: each rank writes to its own block of one file that all ranks map.

A barrier finds the lowest rank with a complaint. Each window has a slot of its own for those, so threads may free
different windows side by side. An allgather, of which a team has one at a time, is a barrier in a further slot, before
which each rank writes its row. No rank gets more than one barrier ahead of another, so two tickets and rows take turns.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.string cimport memcpy

from osc_rdma._system.atomics cimport Bell, acquire, fence, release, ring
from osc_rdma._system.wait cimport Waiter, begin, end, pause

from osc_rdma._memory import files

cdef enum:
    BELL_ROOM = 128
    BARRIER_BITS = 24


cdef class BarrierSlot:
    cpdef BarrierSlot arrive(self, bint complains):
        """Begin a barrier, after the last one's `wait`."""
        self.barriers += 1
        # Pairs with the acquire in `first_missing`, and so publishes an allgather's row.
        release(&arrivals_of(self, self.rank).tickets[self.barriers & 1], 2 * ticket_of(self) + complains)
        fence()  # so that the last to arrive sees that it is, and wakes the others
        if first_missing(self, 0) == self.size:
            ring(<Bell *>self.memory.address)
        return self

    cpdef int wait(self) except -2:
        """Return the lowest rank that complains, or -1. After an interrupt, this may be called again."""
        cdef Waiter waiter
        cdef int rank = 0
        begin(&waiter, <Bell *>self.memory.address)
        waiter.cause, waiter.word = <PyObject *>self, 0
        try:
            while (rank := first_missing(self, rank)) < self.size:
                pause(&waiter, self.team, rank)
        finally:
            end(&waiter)
        for rank in range(self.size):
            if has_left(self, rank) or acquire(&arrivals_of(self, rank).tickets[self.barriers & 1]) & 1:
                return rank
        return -1

    cdef void leave(self) noexcept:
        """Arrive at all of the window's barriers in advance, with a complaint. The slot stays taken for good."""
        release(&arrivals_of(self, self.rank).left, self.window + 1)
        fence()
        ring(<Bell *>self.memory.address)

    cdef int vacate(self) except -1:
        self.taken.discard(self.index)
        return 0


@cython.final
cdef class ShmCollectives(BarrierSlot):
    """The allgather's slot, which is that of window 0. It hands out the others."""

    def __init__(self, int fd, int rank, int size):
        cdef i64 room = BELL_ROOM + size * sizeof(RankBlock)
        files.resize(fd, room)  # every rank does, so that none has to wait for another
        self.memory, self.rank, self.size = Mapping(fd, room), rank, size
        self.blocks, self.taken, self.index = <RankBlock *>(self.memory.address + BELL_ROOM), set(), SLOTS

    cdef BarrierSlot slot_for(self, Progress team, i64 window):
        """None if an earlier window still has it. It may be used once an allgather has shown that every rank has it."""
        cdef BarrierSlot slot = BarrierSlot.__new__(BarrierSlot)
        slot.memory, slot.blocks, slot.taken = self.memory, self.blocks, self.taken
        slot.team, slot.rank, slot.size, slot.window, slot.index = team, self.rank, self.size, window, window % SLOTS
        if slot.index in self.taken:
            return None
        self.taken.add(slot.index)
        return slot

    cdef bint allgather(self, const i64 *row, bint has_slot, i64 *rows) except -1:
        """After the last one's `wait`. Return whether all ranks have their slot."""
        memcpy(self.blocks[self.rank].rows[(self.barriers + 1) & 1], row, ROW * sizeof(i64))
        cdef int without_slot = self.arrive(not has_slot).wait(), rank
        for rank in range(self.size):
            memcpy(rows + rank * ROW, self.blocks[rank].rows[self.barriers & 1], ROW * sizeof(i64))
        return without_slot < 0


cdef inline Arrivals *arrivals_of(BarrierSlot slot, int rank) noexcept:
    return &slot.blocks[rank].slots[slot.index]


cdef inline i64 ticket_of(BarrierSlot slot) noexcept:
    return slot.window << BARRIER_BITS | slot.barriers & ((1 << BARRIER_BITS) - 1)


cdef inline bint has_left(BarrierSlot slot, int rank) noexcept:
    return acquire(&arrivals_of(slot, rank).left) == slot.window + 1


cdef int first_missing(BarrierSlot slot, int rank) noexcept:
    """The first rank from this one on that has yet to arrive."""
    cdef i64 parity = slot.barriers & 1
    while rank < slot.size:
        if acquire(&arrivals_of(slot, rank).tickets[parity]) >> 1 != ticket_of(slot) and not has_left(slot, rank):
            break
        rank += 1
    return rank
