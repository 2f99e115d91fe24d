"""The file that holds a process's rings, a slot for each origin. It grows with the origins that use it at one time."""

import os

cimport cython
from libc.errno cimport ENOBUFS, errno
from posix.mman cimport madvise
from posix.unistd cimport close

from osc_rdma._memory.files cimport extend
from osc_rdma._memory.segments cimport forked
from osc_rdma._system.atomics cimport acquire, compare_swap, fetch_add
from osc_rdma._system.linux cimport MADV_POPULATE_WRITE

from osc_rdma._system.limits import refusal


@cython.final
@cython.no_gc_clear
cdef class SlotClaim:
    """An origin's slot in a neighbour's port, until the last reference goes. `open_file` opens that one's files."""

    def __cinit__(self):
        self.pipe = -1

    def __init__(self, open_file, int descriptor, i64 inode):
        cdef i64 index = 0
        cdef int fd = open_file(descriptor, inode)
        try:
            self.port_memory = Mapping(fd, sizeof(Port))
            self.port = <Port *>self.port_memory.address
            self.pipe = open_file(self.port.pipe, self.port.pipe_inode)
            while compare_swap(&self.port.states[index], FREE, CLAIMED) != FREE:
                index += 1
                if index == MAX_LINKS:
                    raise MemoryError(f"no room for rings: a rank has them for at most {MAX_LINKS} origins of its host")
            self.index, self.state = index, &self.port.states[index]
            if not extend(fd, slot_offset(self.port, index), slot_room(self.port)):
                raise refusal(errno, "make rings")
            self.slot_memory = Mapping(fd, slot_room(self.port), offset=slot_offset(self.port, index))
        finally:
            os.close(fd)
        madvise(<void *>self.slot_memory.address, self.slot_memory.size, MADV_POPULATE_WRITE)  # no faults later
        announce(self, OFFERED)

    def is_open(self):
        """Whether the target has mapped the slot. Raise if it can't."""
        cdef i64 state = acquire(self.state)
        if state == REFUSED:
            raise OSError(ENOBUFS, "it has no address space left for rings (ulimit -v)")
        return state == OPEN

    def __dealloc__(self):
        if self.state and not forked:
            announce(self, RELEASED)
        if self.pipe >= 0:
            close(self.pipe)


cdef void announce(SlotClaim claim, i64 state) noexcept:
    exchange(claim.state, state)
    fetch_add(&claim.port.changes, 1)  # pairs with the acquire in `rings.attend_to_slots`
    wake(claim.port, claim.pipe)
