"""Accumulate with puts and gets alone: lock, get a fragment, operate, put back exactly its bytes, unlock.

While one fragment is put back, the next is fetched. The accumulate is complete when this returns, which orders it.
"""

from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport Domain
from osc_rdma._core.flush cimport complete_transfers, report
from osc_rdma._core.spans cimport packed_copy, unpack_span
from osc_rdma._core.sync.remote_counters cimport RemoteCounters, layout, offset_of
from osc_rdma._core.target cimport EXCLUSIVE
from osc_rdma._datatypes.layout cimport (
    MAX_RUNS, OP_NO_OP, Cursor, Fragment, Run, Shape, Span, advance_compactly, contiguous, cover_fragment, list_blocks,
    listed_fragment, pack, place, rewind, unpack,
)
from osc_rdma._datatypes.reduction cimport Operands, element_budget, operate, operate_block
from osc_rdma._memory.accumulate_lock cimport DEVICE_STRIPE, HELD_HERE, is_announced, stripes_of
from osc_rdma._memory.control cimport Control
from osc_rdma._memory.device.timeline cimport has_kernel
from osc_rdma._system.atomics cimport compare_swap, fence, i64, trailing_zeros
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, pause
from osc_rdma._transports.transfer cimport APPLY, GET, ON_DEVICE, PUT, Kind, local_span, restart

import numpy as np

cdef enum:
    FRAGMENT = 262144
    POOLED = 6

cdef list pool = []


cdef struct Stage:
    # One fragment of the target, and the pooled buffer that holds its packed bytes.
    Run[MAX_RUNS] runs
    Shape shape
    Span target, buffer


cdef int accumulate_in_fragments(Peer peer, const Transfer *transfer, Step step) except -1:
    cdef Domain domain = <Domain>peer.domain
    # With a transport's own atomics each stripe would cost a round trip, so one serves for all.
    # Where none is taken, `fragment_lock` still keeps threads apart.
    cdef unsigned stripes = 1 if domain.has_own_atomics else stripes_of(transfer.target.low, transfer.target.high)
    if transfer.aim.memory == ON_DEVICE:
        stripes = DEVICE_STRIPE
    if peer.target.access == EXCLUSIVE and (domain.has_own_atomics or not peer.control.mapped):
        stripes = 0
    peer.fragment_lock.acquire()  # this puts off signal handlers, so it covers the stripes too
    cdef bint is_nested = peer.in_transfer, was_staging = peer.is_staging
    peer.in_transfer, peer.is_staging = domain.defers, True  # a staged accumulate would want the same stripes
    try:
        lock_as(peer.control, stripes, domain.rank + 1)
        try:
            if transfer.kind == APPLY:
                with_repeats(peer, transfer, step)
            elif transfer.aim.memory == ON_DEVICE and has_kernel(transfer.operator):
                by_kernel(peer, transfer, step)
            else:
                pipeline(peer, transfer, step)
        except BaseException:
            complete_transfers(&peer.target, False, True)  # no put may land after the unlock
            raise
    finally:
        try:
            unlock_as(peer.control, stripes, domain.rank + 1)
        finally:
            peer.in_transfer, peer.is_staging = is_nested, was_staging
            peer.fragment_lock.release()
    return 0


cdef inline i64 stripe_offset(unsigned stripes) noexcept:
    return offset_of(&layout().stripes[trailing_zeros(stripes)][0])


cdef int lock_as(RemoteCounters control, unsigned stripes, i64 holder) except -1:
    """For a holder that keeps the stripes over round trips. After an exception, `unlock_as` must follow."""
    cdef Waiter waiter
    cdef i64 old
    cdef unsigned wanted = stripes
    begin(&waiter, NULL)
    while stripes:
        if control.mapped:
            old = compare_swap(<i64 *>(control.mapped + stripe_offset(stripes)), 0, holder)
        else:
            old = control.endpoint.finish(
                control.endpoint.compare_swap(control.remote, stripe_offset(stripes), 0, holder))
        if old:
            pause(&waiter, control.progress, ANYONE if old == HELD_HERE else old - 1)
        else:
            stripes &= stripes - 1
    while control.mapped and is_announced(<Control *>control.mapped, wanted):
        pause(&waiter, control.progress, ANYONE)
    return 0


cdef int unlock_as(RemoteCounters control, unsigned stripes, i64 holder) except -1:
    """Release those of the stripes that `holder` has: after an interrupt, it can't know which."""
    while stripes:
        if control.mapped:
            compare_swap(<i64 *>(control.mapped + stripe_offset(stripes)), holder, 0)
        else:
            control.endpoint.compare_swap(control.remote, stripe_offset(stripes), holder, 0)
        stripes &= stripes - 1
    return 0 if control.mapped else control.endpoint.send()


cdef int exchange(Peer peer, Step step, const Transfer *whole, Kind kind, Span span, Span buffer) except -1:
    cdef Transfer transfer = whole[0]
    transfer.kind, transfer.target, transfer.notify = kind, span, 0
    transfer.compare = NULL
    transfer.completion = NULL
    contiguous(&transfer.source, 0, 0, buffer.owner)
    transfer.result = transfer.source
    local_span(&transfer)[0] = buffer
    restart(&transfer)
    return step(peer, &transfer)


cdef inline int wait(Peer peer) except -1:
    complete_transfers(&peer.target, False, True)
    fence()
    return 0 if peer.in_transfer else report(&peer.target, True)  # a deferred transfer's failure is for the flush


cdef int by_kernel(Peer peer, const Transfer *whole, Step step) except -1:
    """The device operates itself, and only lacks the atomics."""
    cdef Transfer transfer = whole[0]
    transfer.is_locked, transfer.notify, transfer.completion = True, 0, NULL
    step(peer, &transfer)
    return wait(peer)


cdef void next_fragment(Stage *stage, Cursor *cursor, i64 budget) noexcept:
    cdef Fragment fragment
    advance_compactly(cursor, budget, &fragment, stage.runs, False)
    cover_fragment(&stage.target, &stage.shape, &fragment)
    stage.buffer.bytes = fragment.bytes


cdef int pipeline(Peer peer, const Transfer *transfer, Step step) except -1:
    cdef Stage[2] stages
    cdef Stage *stage = &stages[0]
    cdef Cursor blocks, source, result
    cdef i64 budget = element_budget(transfer.operator, FRAGMENT), size
    cdef int index
    # A buffer returns to the pool only after success: an endpoint may still be using it otherwise.
    cdef list buffers = [pool.pop() if pool else bytearray(FRAGMENT) for _ in range(3)]
    cdef char *scratch = <bytearray>buffers[2]
    cdef char *data
    cdef Operands operands = Operands(NULL, transfer.compare, NULL)
    rewind(&blocks, &transfer.target)
    rewind(&source, &transfer.source)
    rewind(&result, &transfer.result)
    for index in range(2):
        stages[index].target = transfer.target
        contiguous(&stages[index].buffer, <i64><char *><bytearray>buffers[index], 0, <PyObject *>buffers[index])

    next_fragment(stage, &blocks, budget)
    exchange(peer, step, transfer, GET, stage.target, stage.buffer)
    while stage:
        wait(peer)
        data, size = <char *>stage.buffer.address, stage.buffer.bytes
        if transfer.compare:
            operands.result = <char *>transfer.result.address
        elif result.left:
            unpack(&result, data, size)
        if transfer.operator.op != OP_NO_OP:
            operands.source = scratch if source.shape else <char *>source.address
            pack(&source, scratch if source.shape else NULL, size)
            operate_block(transfer.operator, data, operands, size)
            exchange(peer, step, transfer, PUT, stage.target, stage.buffer)
        stage = &stages[stage == &stages[0]] if blocks.left else NULL
        if stage:
            next_fragment(stage, &blocks, budget)
            exchange(peer, step, transfer, GET, stage.target, stage.buffer)
    wait(peer)
    pool.extend(buffers[:max(POOLED - len(pool), 0)])
    return 0


cdef int with_repeats(Peer peer, const Transfer *transfer, Step step) except -1:
    """Blocks at listed offsets may repeat: fetch each once, apply all in order to the copies, and put those back."""
    cdef const Shape *shape = transfer.target.shape
    cdef i64 size = transfer.target.bytes, length = shape.length
    cdef Span span = transfer.target, buffer
    offsets = np.frombuffer((<char *>shape.offsets)[:8 * shape.blocks], np.int64)
    distinct, which = np.unique(offsets, return_inverse=True)
    cdef bytes places = distinct.tobytes(), places_of_copies = (which.astype(np.int64) * length).tobytes()
    cdef Shape distant
    list_blocks(&distant, <i64 *><char *>places, len(distinct), length, shape.high)
    cdef bytearray copies = bytearray(distant.size), result = bytearray(transfer.result.bytes)
    place(&span, transfer.target.address, &distant, 1)
    contiguous(&buffer, <i64><char *>copies, distant.size, <PyObject *>copies)
    exchange(peer, step, transfer, GET, span, buffer)
    cdef bytearray source = packed_copy(&transfer.source)
    wait(peer)
    cdef Fragment fragment = listed_fragment(buffer.address, size, <i64 *><char *>places_of_copies, shape.blocks)
    cdef Operands operands = Operands(source, transfer.compare, NULL)
    if result:
        operands.result = result
    operate(transfer.operator, &fragment, 0, operands)
    unpack_span(&transfer.result, result)
    if transfer.operator.op != OP_NO_OP:
        exchange(peer, step, transfer, PUT, span, buffer)
    return wait(peer)
