# Where the neighbours of a process find its rings.

from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.messages.format cimport Slot, slot_size

cdef enum:
    MAX_LINKS = 1024


cdef struct Port:
    # Opens a process's rings. `MAX_LINKS` slots follow, which origins claim by counting `links` up.
    i64 capacity, pipe, links
    i64[13] padding0
    i64 servers  # threads that are awake and will look at the rings
    i64 woken    # the pipe has been written since the agent last went to sleep
    i64[14] padding1


cdef inline Slot *slot_of(Port *port, i64 index) noexcept nogil:
    return <Slot *>(<char *>(port + 1) + index * slot_size(port.capacity))
