from osc_rdma._memory.files cimport Mapping
from osc_rdma._system.atomics cimport Bell, i64
from osc_rdma._system.wait cimport Progress

cdef enum:
    ROW = 14  # words
    SLOTS = 32  # for windows


cdef struct Arrivals:
    i64[2] tickets  # by the parity of the barrier: its ticket times two, plus one for a complaint
    i64 left        # the window that this rank has abandoned, and complains of in every barrier


cdef struct RankBlock:
    # Only its own rank writes here. It is whole cache lines.
    Arrivals[SLOTS + 1] slots  # the last is the allgather's
    i64 padding
    i64[2][ROW] rows


cdef class BarrierSlot


cdef class ShmCollectives:
    cdef Mapping memory
    cdef Bell *bell
    cdef RankBlock *blocks
    cdef int rank, size
    cdef i64 begun, finished  # allgathers
    cdef char[SLOTS] is_taken

    cdef BarrierSlot slot_for(self, Progress team, i64 window)
    cdef int wait_for_room(self, Progress progress) except -1
    cdef int begin_allgather(self, const i64 *row, bint has_slot) except -1
    cdef bint finish_allgather(self, Progress progress, i64 *rows) except -1


cdef class BarrierSlot:
    cdef ShmCollectives shm
    cdef Progress team
    cdef int index
    cdef i64 window, barriers

    cpdef BarrierSlot arrive(self, bint complains)
    cpdef int wait(self) except -2
    cdef void leave(self) noexcept
    cdef void vacate(self) noexcept
