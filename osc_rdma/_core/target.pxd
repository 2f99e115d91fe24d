from cpython.ref cimport PyObject

from osc_rdma._core.route cimport Route
from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._memory.control cimport Control
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport acquire, add_overflows, fetch_add, i64, load, peek, poke, release
from osc_rdma._system.guard cimport Guard
from osc_rdma._transports.endpoint cimport Counts, Endpoint
from osc_rdma._transports.transfer cimport MAPPED, MemoryKind, Remote, Transfer

cdef enum Access:
    CLOSED
    LOCKING
    UNLOCKING  # the release is on its way, and the wait for it was interrupted
    STARTED    # from here on, operations are allowed
    SHARED
    EXCLUSIVE  # no other process touches the memory, so accumulates may skip their lock


cdef struct CounterBlock:
    # A rank's notification counters. They follow a bell, which has a cache line of its own.
    i64 count
    char *mapped  # or null
    Remote remote


cdef struct Origin:
    # What the targets of one domain share.
    PyObject *progress
    int position         # of this rank on its host
    i64 stream, last_stream  # transfers by endpoints since the last flush, and between the two before
    Target *first_dirty  # of those that a flush of all must look at
    i64 dirty_count, dirty_lock
    i64 epoch            # counts the epochs that the domain's client has begun
    i64 without_gil      # threads that are accumulating on mapped memory, and handles of compiled callers


cdef struct Target:
    # All that a transfer or a flush needs. Its `Peer` holds the objects that it points to.
    int rank
    MemoryKind memory
    bint is_observed   # each access must be a `Transfer`: for an observer, or lest it overtake staged accumulates
    Access access
    i64 size, unit
    i64 shift          # if it is mapped: from a displacement in bytes to an address here
    Remote remote
    const Route *route
    Control *control   # if that is mapped
    Origin *origin
    PyObject *peer
    PyObject *endpoint  # the one that reaches its host memory, or null
    PyObject *regions   # of a dynamic window, or null
    Counts counts       # on mapped memory

    i64 issued, completed  # transfers that need a flush
    i64 reported           # so many of them are complete, and have left no error to raise
    i64 has_other_queues   # than its endpoint's: an observer's, that of deferred transfers, or a device's
    i64 staged_updates     # accumulates that wait for their operands, or for their turn: see staging.pyx
    i64 is_dirty           # it is in its origin's list
    Target *next_dirty
    CounterBlock counters  # none until notify.pyx has found them
    i64 counters_lock


cdef class Peer:
    cdef Target target
    cdef readonly int rank
    cdef object domain
    cdef RemoteCounters control
    cdef object regions
    cdef Endpoint endpoint
    cdef Endpoint device      # for its device memory and for ours, once that has been needed
    cdef Endpoint observer    # takes each transfer and each flush first, or None: see _diagnosis/
    cdef Endpoint deferred    # transfers that would have to wait for the target, or None: see deferred.pyx
    cdef bint holds_back      # the observer has transfers which it has yet to begin
    cdef object late_error    # of a transfer that was deferred or held back

    cdef bint unchecked       # the lock was taken with MODE_NOCHECK
    cdef bint holds_alone     # the lock is exclusive
    cdef bint holds_host_lock  # it includes that of the target's host
    cdef Guard fragment_lock  # of accumulates in fragments, and of running what is deferred or staged
    cdef bint in_transfer     # its holder is amid a transfer, which no deferred one may interrupt
    cdef bint is_staging      # likewise, which no staged one may interrupt

    cdef bint can_follow(self) noexcept
    cdef object refusal(self, i64 low, i64 high)


ctypedef int (*Step)(Peer peer, Transfer *transfer) except -1  # by which a protocol in Python begins its transfers


cdef inline bint is_in_range(const Target *target, i64 low, i64 high) noexcept nogil:
    """Unless the window is dynamic."""
    return low >= 0 and high <= target.size


cdef inline char *mapped_address(const Target *target, i64 offset, i64 size) noexcept nogil:
    """Where a client may load and store these bytes itself. Null if that takes a `Transfer`, as any mistake does."""
    cdef i64 high
    if target.memory != MAPPED or target.is_observed or add_overflows(offset, size, &high):
        return NULL
    return <char *>(target.shift + offset) if is_in_range(target, offset, high) else NULL


cdef inline bint is_pending(const Target *target) noexcept nogil:
    """Whether any transfer needs a flush."""
    return peek(&target.issued) != acquire(&target.completed)  # pairs with `finish_flush`


cdef inline void end_stream(Origin *origin) noexcept nogil:
    """Threads may lose each other's counts, which only steer a choice."""
    if peek(&origin.stream):
        poke(&origin.last_stream, peek(&origin.stream))
        poke(&origin.stream, 0)


cdef inline void mark_dirty(Target *target) noexcept nogil:
    """Something has been begun that the next flush must wait for."""
    cdef Origin *origin = target.origin
    # Sequentially consistent, like the two steps of `drop_reported`: it sees our count, or we see the target dropped.
    fetch_add(&target.issued, 1)
    if load(&target.is_dirty):
        return
    spin_lock.lock(&origin.dirty_lock)
    if not target.is_dirty:
        target.next_dirty, origin.first_dirty = origin.first_dirty, target
        poke(&origin.dirty_count, origin.dirty_count + 1)
        release(&target.is_dirty, 1)  # last: whoever sees this finds the list not empty
    spin_lock.unlock(&origin.dirty_lock)


cdef inline i64 counter_offset(i64 index) noexcept nogil:
    return 64 + 8 * index


cdef inline CounterBlock counters_of(Target *target) noexcept nogil:
    spin_lock.lock(&target.counters_lock)
    cdef CounterBlock counters = target.counters
    spin_lock.unlock(&target.counters_lock)
    return counters


cdef inline void set_counters(Target *target, CounterBlock counters) noexcept nogil:
    spin_lock.lock(&target.counters_lock)
    target.counters = counters
    spin_lock.unlock(&target.counters_lock)
