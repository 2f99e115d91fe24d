"""Collectives without MPI, for a team on one host: each rank writes to its own place in one file that all ranks map.

A *post* is an all-gather, of which a team has one at a time. A *vote* is a barrier that finds the lowest rank with a
complaint. Each window votes in a seat of its own, so threads may free different windows side by side. No rank gets more
than one post or vote ahead of another, so two of each take turns.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.string cimport memcpy

from osc_rdma._system.atomics cimport acquire, fence, release, ring
from osc_rdma._system.wait cimport Waiter, begin, end, pause

from osc_rdma._memory import files

cdef enum:
    BELL_ROOM = 128
    VOTE_BITS = 24


@cython.final
cdef class ShmCollectives:
    def __init__(self, int fd, int rank, int size):
        cdef i64 room = BELL_ROOM + size * sizeof(RankBlock)
        files.resize(fd, room)  # every rank does, so that none has to wait for another
        self.memory, self.rank, self.size = Mapping(fd, room), rank, size
        self.bell, self.places = <Bell *>self.memory.address, <RankBlock *>(self.memory.address + BELL_ROOM)

    cdef BarrierSlot seat_for(self, Progress team, i64 window):
        """None if an earlier window still has it. It may be used once a post has shown that every rank has it."""
        cdef int index = window % SEATS
        if self.is_taken[index]:
            return None
        cdef BarrierSlot seat = BarrierSlot.__new__(BarrierSlot)
        seat.board, seat.team, seat.window, seat.index = self, team, window, index
        self.is_taken[index] = True
        return seat

    cdef int wait_for_room(self, Progress progress) except -1:
        """After an interrupted `collect`, a late rank may not have read the post that the next one replaces."""
        return 0 if self.collected == self.posted else wait_for_posts(self, progress)

    cdef void post(self, const i64 *row, bint has_seat) noexcept:
        self.posted += 1
        cdef Post *post = &self.places[self.rank].posts[self.posted & 1]
        post.has_seat = has_seat
        memcpy(post.row, row, sizeof(post.row))
        release(&post.number, self.posted)  # pairs with the acquire in `first_to_post`
        fence()  # so that the last to post sees that it is, and wakes the others
        if first_to_post(self, 0) == self.size:
            ring(self.bell)

    cdef bint collect(self, Progress progress, i64 *rows) except -1:
        """Wait for all ranks' rows. Return whether all have their seat."""
        cdef bint all_seated = True
        cdef const Post *post
        cdef int rank
        wait_for_posts(self, progress)
        for rank in range(self.size):
            post = &self.places[rank].posts[self.posted & 1]
            memcpy(rows + rank * ROW, post.row, sizeof(post.row))
            all_seated &= post.has_seat != 0
        return all_seated


cdef int first_to_post(ShmCollectives board, int rank) noexcept:
    """The first rank from this one on that has yet to."""
    while rank < board.size and acquire(&board.places[rank].posts[board.posted & 1].number) == board.posted:
        rank += 1
    return rank


cdef int wait_for_posts(ShmCollectives board, Progress progress) except -1:
    cdef Waiter waiter
    cdef int rank = 0
    begin(&waiter, board.bell)
    waiter.cause, waiter.word = <PyObject *>board, 0
    try:
        while (rank := first_to_post(board, rank)) < board.size:
            pause(&waiter, progress, rank)
    finally:
        end(&waiter)
    board.collected = board.posted
    return 0


@cython.final
@cython.freelist(4)
cdef class BarrierSlot:
    cpdef BarrierSlot cast(self, bint complains):
        """Begin a vote, after the last one's `wait`."""
        self.votes += 1
        release(&votes_of(self, self.board.rank).cast[self.votes & 1], 2 * ticket_of(self) + complains)
        fence()  # as in `post`
        if first_to_vote(self, 0) == self.board.size:
            ring(self.board.bell)
        return self

    cpdef int wait(self) except -2:
        """Return the lowest rank that complains, or -1. After an interrupt, this may be called again."""
        cdef Waiter waiter
        cdef int rank = 0
        begin(&waiter, self.board.bell)
        waiter.cause, waiter.word = <PyObject *>self, 0
        try:
            while (rank := first_to_vote(self, rank)) < self.board.size:
                pause(&waiter, self.team, rank)
        finally:
            end(&waiter)
        for rank in range(self.board.size):
            if has_left(self, rank) or acquire(&votes_of(self, rank).cast[self.votes & 1]) & 1:
                return rank
        return -1

    cdef void leave(self) noexcept:
        """Answer all of the window's votes in advance, with a complaint. The seat stays taken for good."""
        release(&votes_of(self, self.board.rank).left, self.window)
        fence()
        ring(self.board.bell)

    cdef void vacate(self) noexcept:
        self.board.is_taken[self.index] = False


cdef inline Votes *votes_of(BarrierSlot seat, int rank) noexcept:
    return &seat.board.places[rank].seats[seat.index]


cdef inline i64 ticket_of(BarrierSlot seat) noexcept:
    return seat.window << VOTE_BITS | seat.votes & ((1 << VOTE_BITS) - 1)


cdef inline bint has_left(BarrierSlot seat, int rank) noexcept:
    return acquire(&votes_of(seat, rank).left) == seat.window


cdef int first_to_vote(BarrierSlot seat, int rank) noexcept:
    """The first rank from this one on that has yet to."""
    while rank < seat.board.size:
        if acquire(&votes_of(seat, rank).cast[seat.votes & 1]) >> 1 != ticket_of(seat) and not has_left(seat, rank):
            break
        rank += 1
    return rank
