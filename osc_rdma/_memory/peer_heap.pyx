"""A neighbour's shareable memory, as this process maps it: each segment when it is first needed.

A pool stays mapped. Any other segment is mapped only while something holds it, so that its pages can go.
"""

import os
import weakref

cimport cython

from osc_rdma._memory.files cimport HUGE_PAGE
from osc_rdma._memory.segments cimport FIRST_SEGMENT, MAX_SEGMENTS, POOL
from osc_rdma._system.atomics cimport fence_acquire, peek


@cython.final
cdef class PeerSegment(Mapping):
    pass


@cython.final
cdef class PeerHeap:
    """`open_file(descriptor, inode)` opens a file of the neighbour's. The other two name that of its directory."""

    def __init__(self, open_file, int descriptor, i64 inode):
        self.open_file, self.descriptor, self.inode = open_file, descriptor, inode
        self.pools, self.dedicated = {}, weakref.WeakValueDictionary()

    cpdef PeerSegment segment_at(self, i64 address):
        """The segment that holds this address of the neighbour's; None if none does, or does any more."""
        cdef Segment segment = Segment(self.inode, 0, FIRST_SEGMENT, self.descriptor, POOL)
        cdef PeerSegment mapped
        if self.first is None:
            mapped = self.map(&segment)
            if self.first is None:  # or another thread was quicker
                self.first, self.directory = mapped, <Directory *>mapped.address
                mapped.shift = mapped.address - self.directory.segments[0].address
                mapped.listed = &self.directory.segments[0].inode
                self.pools[self.inode] = mapped
        cdef i64 place = self.find(address, &segment)
        if place < 0:
            return None
        known = self.pools if segment.use == POOL else self.dedicated
        mapped = known.get(segment.inode)
        if mapped is not None and mapped.holds(address):
            return mapped
        try:
            mapped = self.map(&segment)
        except OSError:
            if peek(&self.directory.segments[place].inode) != segment.inode:
                return None
            raise
        mapped.listed, mapped.first = &self.directory.segments[place].inode, self.first
        if segment.use == POOL:
            return self.pools.setdefault(segment.inode, mapped)
        self.dedicated[segment.inode] = mapped
        return mapped

    def open_at(self, i64 address):
        """A descriptor of the file that holds this address of the neighbour's, and the address's offset in it."""
        cdef Segment segment
        if self.segment_at(address) is None or self.find(address, &segment) < 0:
            raise ProcessLookupError(f"it has no shareable memory at {address:#x}")
        return self.open_file(segment.descriptor, segment.inode), address - segment.address

    cdef i64 find(self, i64 address, Segment *found) noexcept:
        """The segment's place in the directory, or -1. The owner may be changing other places meanwhile."""
        cdef const Segment *entry
        cdef i64 place, inode
        for place in range(min(acquire(&self.directory.count), <i64>MAX_SEGMENTS)):
            entry = &self.directory.segments[place]
            inode = acquire(&entry.inode)
            found[0] = entry[0]
            fence_acquire()  # pairs with the fence in `segments.withdraw`
            if inode and peek(&entry.inode) == inode and 0 <= address - found.address < found.size:
                found.inode = inode
                return place
        return -1

    cdef PeerSegment map(self, const Segment *segment):
        cdef PeerSegment mapped
        fd = self.open_file(segment.descriptor, segment.inode)
        try:
            mapped = PeerSegment(fd, segment.size, HUGE_PAGE)
        finally:
            os.close(fd)
        mapped.inode, mapped.shift = segment.inode, mapped.address - segment.address
        return mapped
