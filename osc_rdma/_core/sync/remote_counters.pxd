from osc_rdma._memory.control cimport Control, Meeting
from osc_rdma._system cimport atomics
from osc_rdma._system.atomics cimport Bell, i64, ring
from osc_rdma._system.wait cimport Progress
from osc_rdma._transports.endpoint cimport Atomic, Endpoint
from osc_rdma._transports.transfer cimport Remote

cdef i64 LOCK, HOST_LOCK  # the offsets of a control block's lock words


cdef class RemoteCounters:
    cdef char *mapped  # null: through the endpoint
    cdef Endpoint endpoint
    cdef Remote remote
    cdef Progress progress
    cdef object owner
    cdef Meeting[2][2] met  # at its lock, and at its host lock
    cdef bint freed    # with its window: nobody will change a word any more
    cdef i64 wait_until_reaches(self, i64 offset, i64 mask, i64 value, int rank) except? -1


cdef inline i64 offset_of(const void *field) noexcept nogil:
    """For a field of `layout()`."""
    return <i64>field - 4096


cdef inline Control *layout() noexcept nogil:
    """Not to be read: it only names fields."""
    return <Control *>4096


cdef inline i64 read(RemoteCounters words, i64 offset) except? -1:
    if words.mapped:
        return atomics.load(<i64 *>(words.mapped + offset))
    return words.endpoint.finish(words.endpoint.fetch_add(words.remote, offset, 0))


cdef inline i64 fetch_add(RemoteCounters words, i64 offset, i64 value) except? -1:
    """For a change that nobody waits for."""
    if words.mapped:
        return atomics.fetch_add(<i64 *>(words.mapped + offset), value)
    return words.endpoint.finish(words.endpoint.fetch_add(words.remote, offset, value))


cdef inline Atomic begin_add(RemoteCounters words, i64 offset, i64 value):
    """`fetch_add` in two steps, so that round trips overlap. Unless the words are mapped, `Endpoint.finish` follows."""
    if words.mapped == NULL:
        return words.endpoint.fetch_add(words.remote, offset, value)
    cdef Atomic atomic = Atomic.__new__(Atomic)
    atomic.old = fetch_add(words, offset, value)
    return atomic


cdef inline int signal(RemoteCounters words, i64 offset, i64 value) except -1:
    """Add to a word and wake its waiters, without waiting for that to happen."""
    if words.mapped:
        atomics.fetch_add(<i64 *>(words.mapped + offset), value)
        ring(<Bell *>words.mapped)
        return 0
    words.endpoint.signal(words.remote, offset, value, False)
    return words.endpoint.send()
