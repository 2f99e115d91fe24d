from osc_rdma._memory.files cimport Mapping
from osc_rdma._memory.segments cimport Directory, Segment
from osc_rdma._system.atomics cimport acquire, i64


cdef class PeerSegment(Mapping):
    cdef readonly i64 shift  # from an address of the owner's to that of the same byte here
    cdef i64 inode
    cdef const i64 *listed   # the inode in its place of the directory
    cdef PeerSegment first   # which maps the directory

    cdef inline bint is_current(self) noexcept nogil:
        return acquire(self.listed) == self.inode

    cdef inline bint holds(self, i64 address) noexcept nogil:
        return 0 <= address + self.shift - self.address < self.size and self.is_current()


cdef class PeerHeap:
    cdef object open_file
    cdef int descriptor
    cdef i64 inode
    cdef PeerSegment first
    cdef Directory *directory
    cdef dict pools
    cdef object dedicated

    cpdef PeerSegment segment_at(self, i64 address)
    cdef i64 find(self, i64 address, Segment *found) noexcept
    cdef PeerSegment map(self, const Segment *segment)
