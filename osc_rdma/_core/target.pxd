from cpython.ref cimport PyObject

from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._datatypes.layout cimport Span
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport acquire, add_overflows, compare_swap, fence, fence_acq_rel, i64, peek
from osc_rdma._system.guard cimport Guard
from osc_rdma._transports.endpoint cimport Completion, Endpoint, add_to_statistic
from osc_rdma._transports.transfer cimport Remote, Transfer, is_contiguous

cdef enum:
    MIDDLING_BELOW = 131072  # bytes, from which messages gain little on the copier even where the cores share a cache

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


cdef class Target:
    cdef readonly int rank
    cdef i64 size, unit
    cdef Remote remote
    cdef bint mapped, on_device
    cdef i64 shift                   # if it is mapped: from a displacement in bytes to an address here
    cdef Endpoint observer           # takes each transfer and each flush first, or None: see _diagnosis/
    cdef RemoteCounters control
    cdef object regions              # of a dynamic window

    cdef readonly list route         # its endpoints, best first
    cdef readonly Endpoint endpoint  # the one of them that reaches all host memory and has atomics, or None
    cdef Endpoint copier             # an immediate one beside that, or None: see cma_policy.pyx
    cdef i64 is_copier_refused       # it has failed, and is used no more
    cdef i64 has_one_queue           # all but `endpoint` are immediate
    cdef i64 last_used, density      # of transfers, for cma_policy.pyx
    cdef Endpoint deferred           # transfers that would have to wait for the target, or None: see deferred.pyx
    cdef bint holds_back             # the observer has transfers which it has yet to begin

    cdef Access access
    cdef bint unchecked              # the lock was taken with MODE_NOCHECK
    cdef bint holds_alone            # the lock is exclusive
    cdef bint holds_gate             # it includes the gate of the target's host
    cdef Guard fragment_lock         # of accumulates in fragments, and of running what is deferred
    cdef bint in_transfer            # its holder is amid a transfer, which no deferred one may interrupt

    cdef i64 issued, completed       # transfers that need a flush
    cdef i64 reported                # so many of them are complete, and have left no error to raise
    cdef i64 is_dirty                # it is in its domain's list
    cdef PyObject *next_dirty
    cdef CounterBlock counters       # none until notify.pyx has found them
    cdef i64 counters_lock
    cdef object late_error           # of a deferred transfer
    cdef readonly i64 mapped_operations, mapped_bytes

    cdef i64 begin_flush(self, Completion completion) except -1
    cdef int complete(self, bint local) except -1
    cdef int push(self, bint local) except -1
    cdef bint can_follow(self) noexcept
    cdef int report(self) except -1
    cpdef object refusal(self, i64 low, i64 high)


cdef inline bint is_in_range(Target target, i64 low, i64 high) noexcept nogil:
    """Unless the window is dynamic."""
    return low >= 0 and high <= target.size


cdef inline char *mapped_address(Target target, i64 offset, i64 size) noexcept nogil:
    """Where a client may load and store these bytes itself. Null if that takes a `Transfer`, as any mistake does."""
    cdef i64 high
    if not target.mapped or target.observer is not None or add_overflows(offset, size, &high):
        return NULL
    return <char *>(target.shift + offset) if is_in_range(target, offset, high) else NULL


cdef inline void aim_at_memory(Transfer *transfer, Target target) noexcept nogil:
    """Unless the window is dynamic."""
    transfer.remote, transfer.mapped, transfer.shift = target.remote, target.mapped, target.shift


cdef inline bint is_pending(Target target) noexcept nogil:
    """Whether any transfer needs a flush."""
    return peek(&target.issued) != acquire(&target.completed)  # pairs with `raise_completed`


cdef inline void raise_completed(Target target, i64 issued) noexcept nogil:
    cdef i64 seen = peek(&target.completed)
    while seen < issued and compare_swap(&target.completed, seen, issued) != seen:
        seen = peek(&target.completed)


cdef inline bint has_copier(Target target) noexcept nogil:
    return target.copier is not None and not peek(&target.is_copier_refused)


cdef inline i64 counter_offset(i64 index) noexcept nogil:
    return 64 + 8 * index


cdef inline CounterBlock counters_of(Target target) noexcept nogil:
    spin_lock.lock(&target.counters_lock)
    cdef CounterBlock counters = target.counters
    spin_lock.unlock(&target.counters_lock)
    return counters


cdef inline void set_counters(Target target, CounterBlock counters) noexcept nogil:
    spin_lock.lock(&target.counters_lock)
    target.counters = counters
    spin_lock.unlock(&target.counters_lock)


cdef inline void order_mapped(bint local) noexcept nogil:
    """What a flush is for mapped memory."""
    if local:
        fence_acq_rel()  # whatever this thread does next follows its copies
    else:
        fence()  # and its puts are visible by then


cdef inline int flush(Target target, bint local) except -1:
    if is_pending(target):
        target.complete(local)
        target.report()
    order_mapped(local)
    return 0


cdef inline void count_mapped(Target target, i64 size) noexcept nogil:
    add_to_statistic(&target.mapped_operations, 1)
    add_to_statistic(&target.mapped_bytes, size)


cdef inline bint has_blocks_of(const Span *span, i64 size) noexcept nogil:
    if span.shape == NULL:
        return span.bytes >= size
    return span.shape.length >= size


cdef inline Endpoint way_for(Target target, const Transfer *transfer):
    """The endpoint for a put or a get on memory that is not mapped; None if there is none."""
    cdef Endpoint each
    for each in target.route:
        if each.devices != transfer.on_device:
            continue
        if not each.least_block or target.endpoint is None:
            return each
        if peek(&target.is_copier_refused):
            continue
        if each is target.copier and transfer.target.bytes < MIDDLING_BELOW and is_contiguous(transfer):
            continue  # cma_policy.pyx has had its choice
        if has_blocks_of(&transfer.target, each.least_block) and each.suits(transfer):
            return each
    return None
