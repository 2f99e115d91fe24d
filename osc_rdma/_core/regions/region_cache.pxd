from osc_rdma._core.target cimport Peer, Step, Target
from osc_rdma._memory.peer_heap cimport PeerHeap
from osc_rdma._memory.region_table cimport Anchor, Region, RegionTable
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Status, Transfer


cdef struct Known:
    Region region  # of size zero if there is none
    i64 detaches   # the target's count, from before it was found
    bint mapped
    i64 shift


cdef class Regions:
    cdef Anchor *anchor  # null unless the peer's table is mapped
    cdef PeerHeap heap   # None for this rank itself
    cdef bint by_gets    # its table is read, as nobody there answers for it
    cdef bint drains     # see `WindowSpec`
    cdef i64 checked_in  # the origin's epoch in which the cache was last found current

    cdef i64 lock        # of all below
    cdef Known known     # the region that was found last
    cdef tuple segments  # of the heap, which this window keeps mapped
    cdef i64 table, table_shift
    cdef RegionTable cache  # where the table is not mapped

    cdef Status aim(self, Target *target, Transfer *transfer) noexcept nogil
    cdef int locate(self, Target *target, Transfer *transfer) except -1 nogil
    cdef bint is_checked_in(self, const Target *target) noexcept nogil
    cdef bint knows(self, i64 low, i64 high) noexcept
    cdef bint needs_round_trips(self, const Transfer *transfer) noexcept
    cdef bint with_round_trips(self, Peer peer, Transfer *transfer, Step step) except -1
