"""Accumulates: atomic for each element, and ordered for each origin and target.

Whoever changes an element holds the target's accumulate lock for its displacement: the origin if it maps the memory
or works in fragments, and otherwise the target's agent. For one origin, a given element always goes the same way.
"""

from osc_rdma._core.domain cimport IN_PLACE, NATIVE
from osc_rdma._core.protocols.accumulate_lock cimport wait_for_stripes
from osc_rdma._core.protocols.put_get cimport HOLD_GIL, issue
from osc_rdma._core.protocols.remote_accumulate cimport accumulate_in_fragments
from osc_rdma._datatypes.layout cimport MAX_RUNS, Cursor, Fragment, Run, advance_compactly, bounds, pack, rewind, unpack
from osc_rdma._datatypes.reduction cimport Operands, are_rows_of_pairs, element_budget, operate, operate_rows
from osc_rdma._system.atomics cimport fetch_add


cdef int accumulate(Domain domain, Target target, Transfer *transfer) except -1:
    if domain.accumulates == IN_PLACE and transfer.mapped and target.control.mapped:
        count_mapped(target, transfer.target.bytes)
        return in_turns(domain, <Control *>target.control.mapped, transfer)
    if is_handed_down(domain, target, transfer):
        return issue(domain, target, target.endpoint, transfer)
    if domain.accumulates == NATIVE:
        target.complete(False)  # fragments must not overtake the accumulates that were handed down
    return accumulate_in_fragments(domain, target, transfer)


cdef struct Turns:
    Cursor target, source, result
    const char *compare
    Fragment fragment
    Run[MAX_RUNS] runs
    unsigned stripes, busy


cdef int in_turns(Domain domain, Control *control, const Transfer *transfer) except -1:
    cdef Turns turns
    rewind(&turns.target, &transfer.target)
    rewind(&turns.source, &transfer.source)
    rewind(&turns.result, &transfer.result)
    turns.compare, turns.stripes, turns.busy = transfer.compare, 0, 0
    mappings = domain.memory  # another thread may free the domain meanwhile
    fetch_add(&domain.without_gil, 1)
    try:
        while True:
            if transfer.target.bytes <= HOLD_GIL:
                run_turns(&turns, control, transfer)
            else:
                with nogil:
                    run_turns(&turns, control, transfer)
            if not turns.busy:
                return domain.require_open()
            wait_for_stripes(domain.team, control, turns.stripes, turns.busy)
    finally:
        fetch_add(&domain.without_gil, -1)
        del mappings


cdef void run_turns(Turns *turns, Control *control, const Transfer *transfer) noexcept nogil:
    """Go on until all is done, or until `turns.busy` names stripes that the caller must take first."""
    cdef char[TURN] source, result
    cdef Operands operands
    cdef i64 budget = element_budget(transfer.operator, TURN), low, high, size
    cdef bint in_rows = not transfer.result.bytes and are_rows_of_pairs(
        transfer.operator, &transfer.target, &transfer.source)
    while turns.stripes or turns.target.left:
        if not turns.stripes:
            advance_compactly(&turns.target, budget, &turns.fragment, turns.runs, False)
            if turns.fragment.offsets or turns.fragment.blocks > MAX_RUNS:  # they lie all over, most likely
                low, high = transfer.target.low, transfer.target.high
            else:
                bounds(&turns.fragment, &low, &high)
            turns.stripes = stripes_of(low, high)
            turns.busy = lock_stripes(control, turns.stripes)
            if turns.busy:
                return
        size = turns.fragment.bytes
        operands.source = &source[0] if turns.source.shape else <char *>turns.source.address
        operands.result = &result[0] if turns.result.shape else <char *>turns.result.address
        operands.compare = turns.compare
        if in_rows:
            operate_rows(transfer.operator, &transfer.target, transfer.shift, &transfer.source,
                         transfer.target.bytes - turns.target.left - size, size)
        else:
            if turns.source.left:
                pack(&turns.source, &source[0] if turns.source.shape else NULL, size)
            operate(transfer.operator, &turns.fragment, transfer.shift, operands)
        unlock_stripes(control, turns.stripes)
        turns.stripes = turns.busy = 0
        if turns.result.left:
            unpack(&turns.result, &result[0] if turns.result.shape else NULL, size)
        if turns.compare:
            turns.compare += size
