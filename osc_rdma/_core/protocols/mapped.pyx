"""The protocols for mapped memory, on which the origin does all itself. A transfer is complete when it is submitted."""

from osc_rdma._core.route cimport BLOCK, MAPPED_COPY
from osc_rdma._datatypes.layout cimport MAX_RUNS, Cursor, Run, bounds, copy_span, pack, unpack
from osc_rdma._datatypes.reduction cimport are_rows_of_pairs, element_budget, element_size, operate_rows
from osc_rdma._memory.accumulate_lock cimport STRIPE_BYTES, lock_stripes, unlock_stripes
from osc_rdma._system.atomics cimport fetch_add
from osc_rdma._system.gil cimport HOLD_GIL, release_gil, take_gil_back
from osc_rdma._transports.endpoint cimport count_transfer
from osc_rdma._transports.handlers cimport Records, apply
from osc_rdma._transports.transfer cimport (
    APPLY, DONE, LOCK_BUSY, REGION_UNKNOWN, enter_region, holds_gil, leave_region, next_fragment, pass_fragment,
)


cdef Status submit_mapped(Target *target, Transfer *transfer) noexcept nogil:
    cdef Status status = DONE
    cdef i64 offset = transfer.target.address, shift = transfer.aim.shift
    cdef bint releases_gil = holds_gil(transfer) and transfer.target.bytes > HOLD_GIL
    cdef Operands operands = Operands(<char *>transfer.source.address, transfer.compare, NULL)
    if not enter_region(transfer):
        return REGION_UNKNOWN
    if releases_gil:
        fetch_add(&target.origin.without_gil, 1)
    cdef void *thread = release_gil(releases_gil)
    if transfer.protocol == MAPPED_BLOCK:
        operands.result = <char *>transfer.result.address if transfer.result.bytes else NULL
        if not move_block(target, transfer.kind, transfer.operator, <char *>(offset + shift), offset,
                          transfer.target.bytes, operands):
            status = LOCK_BUSY
    elif transfer.protocol != MAPPED_COPY:
        status = update_in_turns(target, transfer)
    elif transfer.kind == PUT:
        copy_span(&transfer.target, shift, &transfer.source, 0)
    else:
        copy_span(&transfer.result, 0, &transfer.target, shift)
    leave_region(transfer)
    take_gil_back(thread)
    if releases_gil:
        fetch_add(&target.origin.without_gil, -1)
    if status == DONE:
        count_transfer(&target.counts, transfer)
    return status


cdef Status update_in_turns(Target *target, Transfer *transfer) noexcept nogil:
    """An accumulate, or a handler: a fragment at a time, so that others get the lock in between."""
    cdef char[BLOCK] source, result
    cdef Run[MAX_RUNS] runs
    cdef Fragment fragment
    cdef Cursor after, source_after
    cdef Status status
    cdef Records records = Records(&fragment, transfer.operator, Operands(NULL, NULL, NULL))
    cdef i64 budget = element_budget(transfer.operator, BLOCK), done
    cdef bint in_rows = not transfer.result.bytes and are_rows_of_pairs(
        transfer.operator, &transfer.target, &transfer.source)
    while (done := transfer.advance.done) < transfer.target.bytes:
        if not transfer.target.shape:  # a stripe at a time, so that several origins follow each other through them
            budget = STRIPE_BYTES - ((transfer.target.address + done) & (STRIPE_BYTES - 1))
            budget = element_budget(transfer.operator, budget) or element_size(transfer.operator)
        next_fragment(transfer, &after, budget, &fragment, runs, False)
        records.operands.source = &source[0] if transfer.source.shape else <char *>transfer.source.address + done
        if transfer.source.shape and not in_rows:
            source_after = transfer.cursors.source
            pack(&source_after, source, fragment.bytes)
        if transfer.compare:
            records.operands.compare = transfer.compare + done
        if transfer.result.bytes:
            records.operands.result = &result[0] if transfer.result.shape else <char *>transfer.result.address + done
        if (status := take_turn(target, transfer, &records, in_rows)) != DONE:
            return status
        if transfer.source.shape and not in_rows:
            transfer.cursors.source = source_after
        if transfer.result.shape:
            unpack(&transfer.cursors.result, result, fragment.bytes)
        pass_fragment(transfer, &after, &fragment)
    return DONE


cdef inline Status take_turn(Target *target, const Transfer *transfer, const Records *records,
                             bint in_rows) noexcept nogil:
    cdef const Fragment *fragment = records.keys
    cdef i64 low = transfer.target.low, high = transfer.target.high, shift = transfer.aim.shift
    if transfer.kind == APPLY:
        return apply(transfer.handler, <char *>shift, target.size, target.control, records)
    if not fragment.offsets and fragment.blocks <= MAX_RUNS:  # or else they lie all over, most likely
        bounds(fragment, &low, &high)
    cdef unsigned stripes = stripes_of(low, high)
    if not in_rows:
        return DONE if operate_locked(target.control, stripes, target.origin.position, records.operator, fragment,
                                      shift, records.operands) else LOCK_BUSY
    if not lock_stripes(target.control, stripes):
        return LOCK_BUSY
    operate_rows(records.operator, &transfer.target, shift, &transfer.source, transfer.advance.done, fragment.bytes)
    unlock_stripes(target.control, stripes)
    return DONE
