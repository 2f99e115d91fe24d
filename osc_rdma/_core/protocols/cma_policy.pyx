"""Transfers to a neighbour's ordinary memory that its `copier` does, since they aren't worth waking its agent.

A small one is cheaper as a message to a target that waits in a window call, or in a dense run that keeps its agent
awake. Any other takes the target's processor from the program for far longer than the `copier` takes ours.
One of middling size goes by messages only to a target that waits. They copy twice, but both ends work at once.
"""

from libc.string cimport memcmp, memcpy

from osc_rdma._core.domain cimport IN_PLACE
from osc_rdma._core.protocols.accumulate_lock cimport wait_for_stripes
from osc_rdma._core.protocols.put_get cimport HOLD_GIL
from osc_rdma._core.target cimport MIDDLING_BELOW, has_copier, is_pending
from osc_rdma._datatypes.layout cimport Span, contiguous
from osc_rdma._datatypes.reduction cimport Operands, operate_block
from osc_rdma._memory.accumulate_lock cimport lock_stripes, stripes_of, unlock_stripes
from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport i64, now, peek, poke
from osc_rdma._transports.endpoint cimport Endpoint, count_transfer, describe_bytes
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, PUT, is_contiguous

cdef enum:
    ACCUMULATE_WORDS = 512     # at most
    DENSE_GAP = 4000           # nanoseconds between transfers, about where the two ways break even
    DENSE = 8                  # transfers in a row, which unaided cost as much as to wake the agent
    SETBACK = 4                # for a longer gap; one alone doesn't end a dense run
    RECENT = 50_000            # nanoseconds, within which a target that has polled is taken to be waiting


cdef inline i64 count_use(Target target) noexcept nogil:
    """Return the time since the last one. Threads may lose each other's counts, which only steer a choice."""
    cdef i64 time = now(), gap = time - peek(&target.last_used), density = peek(&target.density)
    poke(&target.density, min(density + 1, 2 * DENSE) if gap < DENSE_GAP else max(density - SETBACK, 0))
    poke(&target.last_used, time)
    return gap


cdef Way choose_way(Domain domain, Target target, const Transfer *transfer, bint has_gil) noexcept nogil:
    """For a contiguous transfer on memory that is not mapped."""
    if not has_copier(target):
        return BY_ENDPOINT
    if transfer.target.bytes >= target.copier.least_block:
        if transfer.kind == ACCUMULATE:
            return BY_ENDPOINT
        return UNDECIDED if has_gil else UNAIDED
    count_use(target)
    if peek(&target.density) >= DENSE:
        return BY_ENDPOINT
    if transfer.compare:  # the processor's compare-and-swap is atomic even with the target's own stores
        return BY_ENDPOINT
    if transfer.kind == ACCUMULATE:  # which must not overtake another
        if is_pending(target) or transfer.target.bytes > 8 * ACCUMULATE_WORDS or domain.accumulates != IN_PLACE:
            return BY_ENDPOINT
    return BY_ENDPOINT if target.endpoint.is_attended() else UNAIDED


cdef bint goes_unaided(Domain domain, Target target, const Transfer *transfer) noexcept:
    """Count a transfer to a target that has a `copier`, and say whether it should go unaided."""
    if transfer.mapped or transfer.on_device or transfer.source.device or transfer.result.device:
        return False
    if transfer.target.bytes < target.copier.least_block and is_contiguous(transfer):
        return choose_way(domain, target, transfer, True) == UNAIDED
    cdef i64 gap = count_use(target)
    if transfer.target.bytes >= MIDDLING_BELOW or transfer.kind == ACCUMULATE or not is_contiguous(transfer):
        return False
    if not target.copier.suits(transfer):
        return False
    return not ((target.endpoint.has_polled() and gap < RECENT) or target.endpoint.is_attended())


cdef inline unsigned stripes_for(const Transfer *transfer) noexcept nogil:
    return stripes_of(transfer.target.low, transfer.target.high) if transfer.kind == ACCUMULATE else 0


cdef bint try_unaided(Target target, const Transfer *transfer) noexcept nogil:
    """False, with nothing done, if a stripe is busy or the target has come to refuse such access."""
    cdef Control *control = <Control *>target.control.mapped
    cdef unsigned stripes = stripes_for(transfer), busy = lock_stripes(control, stripes)
    cdef bint is_done = not busy and run_copier(target, transfer)
    unlock_stripes(control, stripes & ~busy)
    return is_done


cdef bint copy_unaided(Domain domain, Target target, Transfer *transfer) except -1:
    """This runs bytecode only in a wait. False if the target has come to refuse such access, and nothing is done."""
    cdef Control *control = <Control *>target.control.mapped
    cdef unsigned stripes = stripes_for(transfer), busy = lock_stripes(control, stripes)
    cdef bint is_done
    if busy:
        wait_for_stripes(domain.team, control, stripes, busy)
    if transfer.target.bytes < HOLD_GIL:
        is_done = run_copier(target, transfer)
    else:
        with nogil:
            is_done = run_copier(target, transfer)
    unlock_stripes(control, stripes)
    return is_done


cdef bint run_copier(Target target, const Transfer *transfer) noexcept nogil:
    cdef bint is_done
    if transfer.kind == ACCUMULATE:
        is_done = get_operate_put(target.copier, transfer)
    else:
        is_done = target.copier.try_start(transfer, NULL)
    if is_done:
        count_transfer(target.copier, transfer.target.bytes)
        poke(&target.last_used, now())
    else:
        poke(&target.is_copier_refused, True)
    return is_done


cdef bint get_operate_put(Endpoint copier, const Transfer *transfer) noexcept nogil:
    cdef i64[ACCUMULATE_WORDS] old, new
    cdef i64 size = transfer.target.bytes
    cdef Transfer copy
    cdef Span buffer
    contiguous(&buffer, <i64>new, size, NULL)
    describe_bytes(&copy, GET, transfer.target.address, buffer, None)
    copy.remote = transfer.remote
    if not copier.try_start(&copy, NULL):
        return False
    memcpy(old, new, size)
    operate_block(transfer.operator, <char *>new,
                  Operands(<char *>transfer.source.address, NULL, <char *>transfer.result.address), size)
    copy.kind, copy.source = PUT, buffer
    return memcmp(old, new, size) == 0 or copier.try_start(&copy, NULL)  # a needless put could undo a target's store
