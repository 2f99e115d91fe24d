from posix.unistd cimport write

from osc_rdma._memory.files cimport Mapping, whole_pages
from osc_rdma._system.atomics cimport exchange, fence, i64, peek
from osc_rdma._transports.messages.format cimport slot_size

cdef enum:
    MAX_LINKS = 1024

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
    i64[12] padding0
    i64 servers  # threads that are awake and will look at the rings
    i64 woken    # the pipe has been written since the agent last went to sleep
    i64 waiters  # those of the servers that are threads of the program
    i64[13] padding1
    i64 polls    # counts the turns of a thread that waits in the MPI
    i64[15] padding2
    i64[MAX_LINKS] states


cdef class SlotClaim:
    cdef Mapping port_memory, slot_memory
    cdef Port *port
    cdef i64 *state
    cdef int pipe


cdef inline i64 slot_room(const Port *port) noexcept nogil:
    return whole_pages(slot_size(port.capacity))


cdef inline i64 slot_offset(const Port *port, i64 index) noexcept nogil:
    return whole_pages(sizeof(Port)) + index * slot_room(port)


cdef inline void wake(Port *port, int pipe) noexcept nogil:
    """See that someone serves the port's rings."""
    fence()  # pairs with the one after a server counts itself out: it sees our tail, or we see that it is gone
    if not peek(&port.servers) and not peek(&port.woken) and not exchange(&port.woken, 1):
        write(pipe, b"w", 1)
