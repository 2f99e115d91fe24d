"""Transfers to a neighbour's ordinary memory that its `copier` does, since they aren't worth waking its agent.

A small one is cheaper as a message to a target that waits in a window call, or in a dense run that keeps its agent
awake. Any other takes the target's processor from the program for far longer than the `copier` takes ours.
One of middling size goes by messages only to a target that waits, and only if trials.pxd finds that quicker.
"""

from libc.string cimport memcmp, memcpy

from osc_rdma._core.accumulate_lock cimport wait_for_stripes
from osc_rdma._core.domain cimport IN_PLACE
from osc_rdma._core.trials cimport TRIED_BELOW, Costs, are_messages_due, begin_trial, costs_of, end_trial
from osc_rdma._datatypes.layout cimport Operands, Span, contiguous, operate_block
from osc_rdma._memory.accumulate_lock cimport lock_stripes, stripes_of, unlock_stripes
from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport i64, now
from osc_rdma._transports.endpoint cimport Endpoint, describe_bytes
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, PUT, is_contiguous

from mpi4py import MPI

cdef enum:
    ACCUMULATE_WORDS = 512     # at most
    DENSE_GAP = 4000           # nanoseconds between transfers, about where the two ways break even
    DENSE = 8                  # transfers in a row, which unaided cost as much as to wake the agent
    SETBACK = 4                # for a longer gap; one alone doesn't end a dense run
    RECENT = 50_000            # nanoseconds, within which a target that has polled is taken to be waiting


cdef bint goes_unaided(Domain domain, Target target, const Transfer *transfer) noexcept:
    """Count a transfer to a target that has a `copier`, and say whether it should go unaided."""
    if transfer.mapped or transfer.on_device or transfer.source.device or transfer.result.device:
        return False
    cdef i64 time = now(), gap = time - target.last_used
    cdef bint may_overtake = target.issued != target.completed
    if gap < DENSE_GAP:
        target.density = min(target.density + 1, 2 * DENSE)
    else:
        target.density = max(target.density - SETBACK, 0)
    target.last_used = time
    target.trials.running = NULL
    if transfer.target.bytes >= TRIED_BELOW or not is_contiguous(transfer):
        return False
    if transfer.target.bytes >= target.copier.least_block:
        return transfer.kind != ACCUMULATE and is_copier_quicker(target, transfer, gap)
    if target.density >= DENSE:
        return False
    if transfer.compare:  # the processor's compare-and-swap is atomic even with the target's own stores
        return False
    if transfer.kind == ACCUMULATE:
        if may_overtake or transfer.target.bytes > 8 * ACCUMULATE_WORDS or domain.accumulates != IN_PLACE:
            return False
    return not target.endpoint.is_attended()


cdef inline bint is_copier_quicker(Target target, const Transfer *transfer, i64 gap) noexcept:
    if not target.copier.suits(transfer):
        return False
    cdef Costs *costs = costs_of(&target.trials, transfer.kind == GET, transfer.target.bytes)
    cdef bint by_messages = are_messages_due(costs) and (
        (target.endpoint.has_polled() and gap < RECENT) or target.endpoint.is_attended()
    )
    cdef i64 *cost = &costs.by_messages if by_messages else &costs.by_copier
    begin_trial(&target.trials, cost, transfer.target.bytes, target.last_used)
    return not by_messages


cdef bint copy_unaided(Domain domain, Target target, Transfer *transfer) except -1:
    """This runs bytecode only in a wait. False if the target has come to refuse such access, and nothing is done."""
    cdef Endpoint copier = target.copier  # another thread may drop it during the wait
    cdef Control *control = <Control *>target.control.mapped
    cdef unsigned stripes = stripes_of(transfer.target.low, transfer.target.high) if transfer.kind == ACCUMULATE else 0
    cdef unsigned busy = lock_stripes(control, stripes)
    if busy:
        wait_for_stripes(domain.team, control, stripes, busy)
    try:
        if transfer.kind == ACCUMULATE:
            get_operate_put(copier, transfer)
        else:
            copier.start(transfer)
    except MPI.Exception:
        target.copier = None
        return False
    finally:
        unlock_stripes(control, stripes)
    copier.operations += 1
    copier.bytes += transfer.target.bytes
    target.last_used = now()
    end_trial(&target.trials, target.last_used)
    return True


cdef int get_operate_put(Endpoint copier, const Transfer *transfer) except -1:
    cdef i64[ACCUMULATE_WORDS] old, new
    cdef i64 size = transfer.target.bytes
    cdef Transfer copy
    cdef Span buffer
    contiguous(&buffer, <i64>new, size, NULL)
    describe_bytes(&copy, GET, transfer.target.address, buffer, None)
    copy.remote = transfer.remote
    copier.start(&copy)
    memcpy(old, new, size)
    operate_block(transfer.operator, <char *>new,
                  Operands(<char *>transfer.source.address, NULL, <char *>transfer.result.address), size)
    if memcmp(old, new, size):  # or else the put could only undo a store of the target's
        copy.kind, copy.source = PUT, buffer
        copier.start(&copy)
    return 0
