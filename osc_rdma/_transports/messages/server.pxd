from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.messages.devices cimport DeviceWork
from osc_rdma._transports.messages.format cimport THREAD_MARKS, Request, Slot
from osc_rdma._transports.messages.stream cimport Stream

cdef enum Stall:
    RUNNING
    FOR_ROOM  # the origin must read its replies first
    FOR_LOCK  # an accumulate lock or a GPU is busy, or the table is in flux


cdef struct Session:
    # The target's end of a link.
    Stream stream
    Slot *slot  # null for a socket
    i64 stall   # a `Stall`, which `has_ring_requests` reads without the lock
    i64 served, last_claimed
    bint owes_acknowledgement, owes_rejection
    bint said_goodbye
    Request rejected
    DeviceWork work
    i64 streaming  # the key of the exposure that the sink or the body points into
    i64 detaches   # at which that transfer entered the regions; negative if it didn't
    i64[THREAD_MARKS] last_rejected  # the number of a request, by its `thread`; at 0, of any request


cdef bint serve(Session *session) noexcept nogil
cdef void end_session(Session *session) noexcept nogil
