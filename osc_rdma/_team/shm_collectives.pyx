"""Collectives without MPI, for a team on one host: each rank writes to its own block of one file that all ranks map.

A barrier finds the lowest rank with a complaint. Each window has a slot of its own for those, so threads may free
different windows side by side. An allgather, of which a team has one at a time, is a barrier in a further slot, before
which each rank writes its row. No rank gets more than one barrier ahead of another, so two tickets and rows take turns.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.string cimport memcpy

from osc_rdma._system.atomics cimport acquire, fence, release, ring
from osc_rdma._system.wait cimport Waiter, begin, end, pause

from osc_rdma._memory import files

cdef enum:
    BELL_ROOM = 128
    BARRIER_BITS = 24


@cython.final
cdef class ShmCollectives:
    def __init__(self, int fd, int rank, int size):
        cdef i64 room = BELL_ROOM + size * sizeof(RankBlock)
        files.resize(fd, room)  # every rank does, so that none has to wait for another
        self.memory, self.rank, self.size = Mapping(fd, room), rank, size
        self.bell, self.blocks = <Bell *>self.memory.address, <RankBlock *>(self.memory.address + BELL_ROOM)

    cdef BarrierSlot slot_for(self, Progress team, i64 window):
        """None if an earlier window still has it. It may be used once an allgather has shown that every rank has it."""
        cdef int index = window % SLOTS
        if self.is_taken[index]:
            return None
        self.is_taken[index] = True
        return new_slot(self, team, index, window, 0)

    cdef int wait_for_room(self, Progress progress) except -1:
        """After an interrupted allgather, a late rank may not have read the row that the next one replaces."""
        if self.finished != self.begun:
            allgather_slot(self, progress).wait()
        return 0

    cdef int begin_allgather(self, const i64 *row, bint has_slot) except -1:
        memcpy(self.blocks[self.rank].rows[(self.begun + 1) & 1], row, ROW * sizeof(i64))
        allgather_slot(self, None).arrive(not has_slot)
        self.begun += 1
        return 0

    cdef bint finish_allgather(self, Progress progress, i64 *rows) except -1:
        """Wait for all ranks' rows. Return whether all have their slot."""
        cdef int without_slot = allgather_slot(self, progress).wait(), rank
        self.finished = self.begun
        for rank in range(self.size):
            memcpy(rows + rank * ROW, self.blocks[rank].rows[self.begun & 1], ROW * sizeof(i64))
        return without_slot < 0


cdef inline BarrierSlot new_slot(ShmCollectives shm, Progress team, int index, i64 window, i64 barriers):
    cdef BarrierSlot slot = BarrierSlot.__new__(BarrierSlot)
    slot.shm, slot.team, slot.index, slot.window, slot.barriers = shm, team, index, window, barriers
    return slot


cdef inline BarrierSlot allgather_slot(ShmCollectives shm, Progress progress):
    """Made anew, since in a cycle with `shm` it would keep the file mapped. Any window but 0 will do: none leaves."""
    return new_slot(shm, progress, SLOTS, 1, shm.begun)


@cython.final
@cython.freelist(4)
cdef class BarrierSlot:
    cpdef BarrierSlot arrive(self, bint complains):
        """Begin a barrier, after the last one's `wait`."""
        self.barriers += 1
        # Pairs with the acquire in `first_missing`, and so publishes an allgather's row.
        release(&arrivals_of(self, self.shm.rank).tickets[self.barriers & 1], 2 * ticket_of(self) + complains)
        fence()  # so that the last to arrive sees that it is, and wakes the others
        if first_missing(self, 0) == self.shm.size:
            ring(self.shm.bell)
        return self

    cpdef int wait(self) except -2:
        """Return the lowest rank that complains, or -1. After an interrupt, this may be called again."""
        cdef Waiter waiter
        cdef int rank = 0
        begin(&waiter, self.shm.bell)
        waiter.cause, waiter.word = <PyObject *>self, 0
        try:
            while (rank := first_missing(self, rank)) < self.shm.size:
                pause(&waiter, self.team, rank)
        finally:
            end(&waiter)
        for rank in range(self.shm.size):
            if has_left(self, rank) or acquire(&arrivals_of(self, rank).tickets[self.barriers & 1]) & 1:
                return rank
        return -1

    cdef void leave(self) noexcept:
        """Arrive at all of the window's barriers in advance, with a complaint. The slot stays taken for good."""
        release(&arrivals_of(self, self.shm.rank).left, self.window)
        fence()
        ring(self.shm.bell)

    cdef void vacate(self) noexcept:
        self.shm.is_taken[self.index] = False


cdef inline Arrivals *arrivals_of(BarrierSlot slot, int rank) noexcept:
    return &slot.shm.blocks[rank].slots[slot.index]


cdef inline i64 ticket_of(BarrierSlot slot) noexcept:
    return slot.window << BARRIER_BITS | slot.barriers & ((1 << BARRIER_BITS) - 1)


cdef inline bint has_left(BarrierSlot slot, int rank) noexcept:
    return acquire(&arrivals_of(slot, rank).left) == slot.window


cdef int first_missing(BarrierSlot slot, int rank) noexcept:
    """The first rank from this one on that has yet to arrive."""
    cdef i64 parity = slot.barriers & 1
    while rank < slot.shm.size:
        if acquire(&arrivals_of(slot, rank).tickets[parity]) >> 1 != ticket_of(slot) and not has_left(slot, rank):
            break
        rank += 1
    return rank
