from osc_rdma._memory.peer_heap cimport PeerHeap, PeerSegment
from osc_rdma._memory.table cimport Anchor, Region, RegionTable
from osc_rdma._protocol.peers cimport Peer, Peers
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

    cdef bint find(self, Peers peers, Peer peer, i64 low, i64 high) except -1
    cdef int revalidate(self, i64 detaches) except -1
    cdef bint search_mapped(self, Peers peers, Peer peer, i64 address) except -1
    cdef PeerSegment segment_at(self, Peers peers, Peer peer, i64 address)
    cdef int remember(self, const Region *region) except -1
    cdef int fetch_leaf(self, Peers peers, Peer peer, i64 address) except -1
