"""Accumulates: atomic for each element, and ordered for each origin and target.

Whoever changes an element holds the target's accumulate lock for its displacement: the origin if it maps the memory
or works in fragments, and otherwise the target's agent. For one origin, a given element always goes the same way.
"""

from osc_rdma._datatypes.layout cimport (
    MAX_RUNS, Cursor, Fragment, Operands, Run, advance, bounds, element_budget, operate, operate_block, pack, rewind,
    unpack,
)
from osc_rdma._memory.control cimport Control, lock_stripes, stripes_of, unlock_stripes
from osc_rdma._protocol.fragments cimport accumulate_in_fragments
from osc_rdma._protocol.peers cimport EXCLUSIVE, HOLD_GIL, IN_PLACE, NATIVE, issue
from osc_rdma._system.atomics cimport i64, relax
from osc_rdma._system.wait cimport ANYONE, Waiter, Watch, begin, end, pause
from osc_rdma._transports.endpoint cimport is_contiguous

from osc_rdma._transports.mpi.datatypes import can_accumulate

cdef enum:
    SMALL = 4096
    TURN = 65536  # bytes under one taking of the locks
    INSISTENCE = 256  # attempts


cdef int accumulate(Peers peers, Peer peer, Transfer *transfer) except -1:
    if peers.accumulates == IN_PLACE and transfer.mapped and peer.control.mapped:
        peer.mapped_operations += 1
        peer.mapped_bytes += transfer.target.bytes
        if transfer.target.bytes > SMALL or not is_contiguous(transfer):
            return in_turns(peers, <Control *>peer.control.mapped, transfer)
        return at_once(peers, peer, transfer)
    if peers.accumulates == NATIVE and not can_accumulate(transfer.operator.type):
        peer.complete(False)  # fragments must not overtake the accumulates that were handed down
        return accumulate_in_fragments(peers, peer, transfer)
    if peers.accumulates == NATIVE or (peers.accumulates == IN_PLACE and peer.endpoint is not None):
        return issue(peers, peer, peer.endpoint, transfer)
    return accumulate_in_fragments(peers, peer, transfer)


cdef inline int at_once(Peers peers, Peer peer, const Transfer *transfer) except -1:
    cdef Control *control = <Control *>peer.control.mapped
    cdef unsigned stripes = 0, busy
    # Under an exclusive lock only this process can be here, and the GIL keeps out those of its threads that need it.
    if peer.access != EXCLUSIVE or peers.without_gil:
        stripes = stripes_of(transfer.target.low, transfer.target.high)
        busy = lock_stripes(control, stripes)
        if busy:
            wait_for_stripes(peers.watch, control, stripes, busy)
    operate_block(transfer.operator, <char *>(transfer.target.address + transfer.shift),
                  Operands(<char *>transfer.source.address, transfer.compare, <char *>transfer.result.address),
                  transfer.target.bytes)
    unlock_stripes(control, stripes)
    return 0


cdef int wait_for_stripes(Watch watch, Control *control, unsigned stripes, unsigned busy) except -1:
    """Take the stripes `busy` too, given the rest of `stripes`. On failure, hold none."""
    cdef Waiter waiter
    begin(&waiter, NULL)
    try:
        while busy := insist(control, stripes, busy):
            unlock_stripes(control, stripes & ~busy)  # a pause may sleep, or run a signal handler
            pause(&waiter, watch, ANYONE)
            busy = stripes
    finally:
        end(&waiter)
    return 0


cdef unsigned insist(Control *control, unsigned stripes, unsigned busy) noexcept:
    """Keep the first stripes a moment, lest narrow accumulates starve a wide one. Return those not taken."""
    for _ in range(INSISTENCE):
        busy = lock_stripes(control, busy)
        if not busy or busy == stripes:
            break
        relax()
    return busy


cdef struct Progress:
    Cursor target, source, result
    const char *compare
    Fragment fragment
    Run[MAX_RUNS] runs
    unsigned stripes, busy


cdef int in_turns(Peers peers, Control *control, const Transfer *transfer) except -1:
    cdef Progress progress
    rewind(&progress.target, &transfer.target)
    rewind(&progress.source, &transfer.source)
    rewind(&progress.result, &transfer.result)
    progress.compare, progress.stripes, progress.busy = transfer.compare, 0, 0
    peers.without_gil += 1
    try:
        while True:
            if transfer.target.bytes <= HOLD_GIL:
                run_turns(&progress, control, transfer)
            else:
                with nogil:
                    run_turns(&progress, control, transfer)
            if not progress.busy:
                return 0
            wait_for_stripes(peers.watch, control, progress.stripes, progress.busy)
    finally:
        peers.without_gil -= 1


cdef void run_turns(Progress *progress, Control *control, const Transfer *transfer) noexcept nogil:
    """Go on until all is done, or until `progress.busy` names stripes that the caller must take first."""
    cdef char[TURN] source, result
    cdef Operands operands
    cdef i64 budget = element_budget(transfer.operator, &transfer.target, TURN), low, high, size
    while progress.stripes or progress.target.left:
        if not progress.stripes:
            advance(&progress.target, budget, &progress.fragment, progress.runs, MAX_RUNS)
            if progress.fragment.offsets:  # they lie all over, most likely, and a pass over them costs
                low, high = transfer.target.low, transfer.target.high
            else:
                bounds(&progress.fragment, &low, &high)
            progress.stripes = stripes_of(low, high)
            progress.busy = lock_stripes(control, progress.stripes)
            if progress.busy:
                return
        size = progress.fragment.bytes
        operands.source = &source[0] if progress.source.shape else <char *>progress.source.address
        operands.result = &result[0] if progress.result.shape else <char *>progress.result.address
        operands.compare = progress.compare
        if progress.source.left:
            pack(&progress.source, &source[0] if progress.source.shape else NULL, size)
        operate(transfer.operator, &progress.fragment, transfer.shift, operands)
        unlock_stripes(control, progress.stripes)
        progress.stripes = progress.busy = 0
        if progress.result.left:
            unpack(&progress.result, &result[0] if progress.result.shape else NULL, size)
        if progress.compare:
            progress.compare += size
