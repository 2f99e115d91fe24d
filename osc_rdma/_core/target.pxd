from osc_rdma._core.trials cimport TRIED_BELOW, Trials
from osc_rdma._core.words cimport Words
from osc_rdma._datatypes.layout cimport Span
from osc_rdma._system.atomics cimport fence, i64, peek, poke
from osc_rdma._system.guard cimport Guard
from osc_rdma._transports.endpoint cimport Completion, Endpoint
from osc_rdma._transports.transfer cimport Remote, Transfer, is_contiguous

cdef enum Access:
    CLOSED
    LOCKING
    UNLOCKING  # the release is on its way, and the wait for it was interrupted
    STARTED    # from here on, operations are allowed
    SHARED
    EXCLUSIVE  # no other process touches the memory, so accumulates may skip their lock


cdef class Target:
    cdef readonly int rank
    cdef i64 size, unit
    cdef Remote remote
    cdef bint mapped, on_device
    cdef i64 shift
    cdef Words control
    cdef object regions              # of a dynamic window

    cdef readonly list route         # its endpoints, best first
    cdef readonly Endpoint endpoint  # the one of them that reaches all host memory and has atomics, or None
    cdef Endpoint copier             # an immediate one beside that, or None: see unaided.pyx
    cdef i64 last_used
    cdef int density
    cdef Trials trials
    cdef Endpoint postponed          # transfers that would have to wait for the target, or None: see postponed.pyx

    cdef Access access
    cdef bint unchecked              # the lock was taken with MODE_NOCHECK
    cdef bint holds_alone            # the lock is exclusive
    cdef bint holds_gate             # it includes the gate of the target's host
    cdef Guard fragment_lock         # of accumulates in fragments, and of running what is postponed
    cdef bint in_transfer            # its holder is amid a transfer, which no postponed one may interrupt

    cdef i64 issued, completed       # transfers that need a flush
    cdef bint is_dirty               # it is in its domain's list
    cdef object late_error           # of a postponed transfer
    cdef readonly i64 mapped_operations, mapped_bytes

    cdef i64 begin_flush(self, Completion completion) except -1
    cdef int complete(self, bint local) except -1
    cdef int push(self, bint local) except -1
    cdef bint can_follow(self) noexcept
    cdef int report(self) except -1
    cpdef object refusal(self, i64 low, i64 high)


cdef inline int flush(Target target, bint local) except -1:
    if target.issued != target.completed:
        target.complete(local)
        target.report()
    if not local:
        fence()  # stores on mapped memory are visible before anything that this rank loads next
    return 0


cdef inline void count_mapped(Target target, i64 size) noexcept nogil:
    """Threads without the GIL may lose each other's counts. Exact ones would cost them more than their operations."""
    poke(&target.mapped_operations, peek(&target.mapped_operations) + 1)
    poke(&target.mapped_bytes, peek(&target.mapped_bytes) + size)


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
        if each is target.copier and transfer.target.bytes < TRIED_BELOW and is_contiguous(transfer):
            continue  # unaided.pyx has had its choice
        if has_blocks_of(&transfer.target, each.least_block) and each.suits(transfer):
            return each
    return None
