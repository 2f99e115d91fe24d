from osc_rdma._memory.files cimport Mapping
from osc_rdma._system.atomics cimport Bell, i64
from osc_rdma._system.wait cimport Progress

cdef enum:
    ROW = 14  # words
    SEATS = 32


cdef struct Post:
    i64 number  # counts this rank's posts
    i64 has_seat
    i64[ROW] row


cdef struct Votes:
    i64[2] cast  # by the parity of the vote: its ticket times two, plus one for a complaint
    i64 left     # the window that this rank has abandoned, and complains of in every vote


cdef struct RankBlock:
    # Only its own rank writes here.
    Post[2] posts
    Votes[SEATS] seats


cdef class BarrierSlot


cdef class ShmCollectives:
    cdef Mapping memory
    cdef Bell *bell
    cdef RankBlock *places
    cdef int rank, size
    cdef i64 posted, collected
    cdef char[SEATS] is_taken

    cdef BarrierSlot seat_for(self, Progress team, i64 window)
    cdef int wait_for_room(self, Progress progress) except -1
    cdef void post(self, const i64 *row, bint has_seat) noexcept
    cdef bint collect(self, Progress progress, i64 *rows) except -1


cdef class BarrierSlot:
    cdef ShmCollectives board
    cdef Progress team
    cdef i64 window, votes
    cdef int index

    cpdef BarrierSlot cast(self, bint complains)
    cpdef int wait(self) except -2
    cdef void leave(self) noexcept
    cdef void vacate(self) noexcept
