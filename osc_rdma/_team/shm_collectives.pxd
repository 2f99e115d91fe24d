from osc_rdma._memory.files cimport Mapping
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Progress

cdef enum:
    ROW = 14  # words
    SLOTS = 32  # for windows


cdef struct Arrivals:
    i64[2] tickets  # by the parity of the barrier: its ticket times two, plus one for a complaint
    i64 left        # a window plus one, which this rank has abandoned, and complains of in every barrier


cdef struct RankBlock:
    # Only its own rank writes here. It is whole cache lines.
    Arrivals[SLOTS + 1] slots  # the last is the allgather's
    i64 padding
    i64[2][ROW] rows


cdef class BarrierSlot:
    cdef Mapping memory
    cdef RankBlock *blocks
    cdef set taken  # the indices of the team's slots that windows have
    cdef Progress team
    cdef int rank, size, index
    cdef i64 window, barriers

    cpdef BarrierSlot arrive(self, bint complains)
    cpdef int wait(self) except -2
    cdef void leave(self) noexcept
    cdef int vacate(self) except -1


cdef class ShmCollectives(BarrierSlot):
    cdef BarrierSlot slot_for(self, Progress team, i64 window)
    cdef bint allgather(self, const i64 *row, bint has_slot, i64 *rows) except -1
