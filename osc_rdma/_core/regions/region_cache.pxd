from osc_rdma._core.target cimport Target
from osc_rdma._memory.peer_heap cimport PeerHeap, PeerSegment
from osc_rdma._memory.region_table cimport Anchor, Region, RegionTable
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Remote, Transfer


cdef struct Known:
    Region region  # the one found last; of size zero if there is none
    i64 detaches   # the target's count, from before it was found
    bint mapped
    i64 shift


cdef class Regions:
    cdef Anchor *anchor  # null unless the peer's table is mapped
    cdef PeerHeap heap   # None for this rank itself
    cdef list segments   # of that heap, which this window keeps mapped
    cdef i64 table, table_shift
    cdef RegionTable cache  # where the table is not mapped, or None
    cdef i64 checked_in     # the `Domain.epoch` in which the cache was last found current

    cdef Known known
    cdef i64 lock        # of `known`, which only threads with the GIL write. They read it without

    cdef bint find(self, Target target, i64 low, i64 high) except -1
    cdef bint knows(self, i64 low, i64 high) noexcept
    cdef int revalidate(self, i64 detaches) except -1
    cdef bint search_mapped(self, Target target, i64 address) except -1
    cdef PeerSegment segment_at(self, Target target, i64 address)
    cdef int remember(self, const Region *region) except -1
    cdef int remember_leaf(self, Target target, i64 address) except -1

    cdef inline Known copy_known(self) noexcept nogil:
        spin_lock.lock(&self.lock)
        cdef Known known = self.known
        spin_lock.unlock(&self.lock)
        return known

    cdef inline void set_known(self, Known known) noexcept:
        spin_lock.lock(&self.lock)
        self.known = known
        spin_lock.unlock(&self.lock)

    cdef inline void drop_known(self, i64 detaches) noexcept:
        self.set_known(Known(Region(0, 0, 0, 0, 0), detaches, False, 0))


cdef inline void aim_at_region(Transfer *transfer, Target target, const Known *known) noexcept nogil:
    transfer.remote = Remote(known.region.address - known.region.base, known.region.key, target.remote.rdma_key)
    transfer.mapped, transfer.shift = known.mapped, known.shift
