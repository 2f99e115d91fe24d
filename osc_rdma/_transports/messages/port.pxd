from posix.unistd cimport write

from osc_rdma._memory.files cimport Mapping, whole_pages
from osc_rdma._system.atomics cimport exchange, fence, fetch_or, i64, load, peek
from osc_rdma._transports.messages.format cimport slot_size

cdef enum:
    MAX_LINKS = 1024
    DOORBELLS = 16  # words

cdef enum:  # the state of a slot, and who leaves it
    FREE      # an origin
    CLAIMED   # that origin, which makes the slot's pages
    OFFERED   # the target, which maps them or
    REFUSED   # the origin
    OPEN      # the origin
    RELEASED  # the target, which serves what is left and gives the pages back


cdef struct Port:
    # Opens the file of a process's rings. Its slots follow, each from the first time that an origin claims it.
    i64 capacity, pipe, pipe_inode
    i64 changes  # counts the offers and releases
    i64 is_confined  # the agent has no processor but the program's
    i64 is_attended  # the program waits in a window call, or keeps doing so, and serves the rings itself
    i64[10] padding0
    i64 servers  # threads that are awake and will look at the rings. Origins read this only to wake one
    i64 woken    # the pipe has been written since the agent last went to sleep
    i64[14] padding1
    i64[DOORBELLS] doorbells  # a bit for each slot: it has requests, and its ring is not watched
    i64 polls    # counts the turns of a thread that waits in the MPI
    i64 copied   # when the program last began a large copy of its own
    i64[14] padding2
    i64[MAX_LINKS] states


cdef class SlotClaim:
    cdef Mapping port_memory, slot_memory
    cdef Port *port
    cdef i64 *state
    cdef int index
    cdef int pipe


cdef inline i64 slot_room(const Port *port) noexcept nogil:
    return whole_pages(slot_size(port.capacity))


cdef inline i64 slot_offset(const Port *port, i64 index) noexcept nogil:
    return whole_pages(sizeof(Port)) + index * slot_room(port)


cdef inline void ring_doorbell(Port *port, int index) noexcept nogil:
    if not load(&port.doorbells[index // 64]) >> index % 64 & 1:
        fetch_or(&port.doorbells[index // 64], <i64>1 << index % 64)


cdef inline void wake(Port *port, int pipe) noexcept nogil:
    """See that someone serves the port's rings."""
    fence()  # pairs with the one after a server counts itself out: it sees our tail, or we see that it is gone
    if not peek(&port.servers) and not peek(&port.woken) and not exchange(&port.woken, 1):
        write(pipe, b"w", 1)
