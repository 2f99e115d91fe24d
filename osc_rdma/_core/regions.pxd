from osc_rdma._memory.peer_heap cimport PeerHeap, PeerSegment
from osc_rdma._memory.region_table cimport Anchor, Region, RegionTable
from osc_rdma._core.target cimport Target
from osc_rdma._system.atomics cimport i64


cdef class Regions:
    cdef Anchor *anchor  # null unless the peer's table is mapped
    cdef PeerHeap heap   # None for this rank itself
    cdef list segments   # of that heap, which this window keeps mapped
    cdef i64 table, table_shift
    cdef RegionTable cache
    cdef i64 detaches, checked_in

    cdef Region last     # the region found last; of size zero if there is none
    cdef bint mapped
    cdef i64 shift

    cdef bint find(self, Target target, i64 low, i64 high) except -1
    cdef bint knows(self, i64 low, i64 high) noexcept
    cdef int revalidate(self, i64 detaches) except -1
    cdef bint search_mapped(self, Target target, i64 address) except -1
    cdef PeerSegment segment_at(self, Target target, i64 address)
    cdef int remember(self, const Region *region) except -1
    cdef int remember_leaf(self, Target target, i64 address) except -1
