"""Accumulate with puts and gets alone: lock, get a fragment, operate, put back exactly its bytes, unlock.

While one fragment is put back, the next is fetched. The accumulate is complete when this returns, which orders it.
"""

from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport (
    MAX_RUNS, OP_NO_OP, Cursor, Fragment, Layout, Operands, Run, Shape, Span, advance, contiguous, element_budget,
    operate, operate_block, pack, place, rewind, unpack,
)
from osc_rdma._memory.control cimport DEVICE_STRIPE, HELD_HERE, stripes_of, trailing_zeros
from osc_rdma._protocol.peers cimport EXCLUSIVE, move
from osc_rdma._protocol.words cimport Words, layout, offset_of
from osc_rdma._system.atomics cimport compare_swap, fence, i64
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, end, pause
from osc_rdma._transports.endpoint cimport GET, PUT, Kind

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


cdef int accumulate_in_fragments(Peers peers, Peer peer, const Transfer *transfer) except -1:
    # A carrier's lock costs round trips, so it has one. Where it is skipped, `fragment_lock` still keeps threads apart.
    cdef unsigned stripes = 1 if peers.carried else stripes_of(transfer.target.low, transfer.target.high)
    if transfer.on_device:
        stripes = DEVICE_STRIPE
    if peer.access == EXCLUSIVE and (peers.carried or not peer.control.mapped):
        stripes = 0
    peer.fragment_lock.acquire()  # this puts off signal handlers, so it covers the stripes too
    try:
        lock(peer.control, stripes, peers.rank + 1)
        try:
            if transfer.target.shape and transfer.target.shape.offsets:
                with_repeats(peers, peer, transfer)
            else:
                pipeline(peers, peer, transfer)
        except BaseException:
            peer.complete(False)  # no put may land after the unlock
            raise
    finally:
        try:
            unlock(peer.control, stripes, peers.rank + 1)
        finally:
            peer.fragment_lock.release()
    return 0


cdef inline i64 stripe_offset(unsigned stripes) noexcept:
    return offset_of(&layout().stripes[trailing_zeros(stripes)][0])


cdef int lock(Words control, unsigned stripes, i64 holder) except -1:
    cdef Waiter waiter
    cdef i64 old
    begin(&waiter, NULL)
    try:
        while stripes:
            if control.mapped:
                old = compare_swap(<i64 *>(control.mapped + stripe_offset(stripes)), 0, holder)
            else:
                old = control.endpoint.finish(
                    control.endpoint.compare_swap(control.area, stripe_offset(stripes), 0, holder))
            if old:
                pause(&waiter, control.watch, ANYONE if old == HELD_HERE else old - 1)
            else:
                stripes &= stripes - 1
    finally:
        end(&waiter)
    return 0


cdef int unlock(Words control, unsigned stripes, i64 holder) except -1:
    """Release those of the stripes that `holder` has: after an interrupt, it can't know which."""
    while stripes:
        if control.mapped:
            compare_swap(<i64 *>(control.mapped + stripe_offset(stripes)), holder, 0)
        else:
            control.endpoint.compare_swap(control.area, stripe_offset(stripes), holder, 0)
        stripes &= stripes - 1
    return 0 if control.mapped else control.endpoint.send()


cdef int exchange(Peers peers, Peer peer, const Transfer *whole, Kind kind, Span target, Span buffer) except -1:
    cdef Transfer transfer = whole[0]
    transfer.kind, transfer.target, transfer.compare, transfer.wait, transfer.notify = kind, target, NULL, False, 0
    contiguous(&transfer.source, 0, 0, buffer.owner)
    transfer.result = transfer.source
    (&transfer.source if kind == PUT else &transfer.result)[0] = buffer
    return move(peers, peer, &transfer)


cdef inline int settle(Peer peer) except -1:
    peer.complete(False)
    fence()
    return peer.report()


cdef void next_fragment(Stage *stage, Cursor *cursor, i64 budget) noexcept:
    cdef Fragment fragment
    advance(cursor, budget, &fragment, stage.runs, MAX_RUNS)
    stage.shape.runs, stage.shape.offsets, stage.shape.blocks = stage.runs, NULL, fragment.blocks
    stage.shape.size, stage.shape.extent = fragment.bytes, 0
    stage.target.address, stage.target.shape = fragment.address, &stage.shape if fragment.blocks else NULL
    stage.target.bytes = stage.buffer.bytes = fragment.bytes


cdef int pipeline(Peers peers, Peer peer, const Transfer *transfer) except -1:
    cdef Stage[2] stages
    cdef Stage *stage = &stages[0]
    cdef Cursor target, source, result
    cdef i64 budget = element_budget(transfer.operator, &transfer.target, FRAGMENT), size
    cdef int index
    # A buffer returns to the pool only after success: an endpoint may still be using it otherwise.
    cdef list buffers = [pool.pop() if pool else bytearray(FRAGMENT) for _ in range(3)]
    cdef char *scratch = <bytearray>buffers[2]
    cdef char *data
    cdef Operands operands = Operands(NULL, transfer.compare, NULL)
    rewind(&target, &transfer.target)
    rewind(&source, &transfer.source)
    rewind(&result, &transfer.result)
    for index in range(2):
        stages[index].target = transfer.target
        contiguous(&stages[index].buffer, <i64><char *><bytearray>buffers[index], 0, <PyObject *>buffers[index])

    next_fragment(stage, &target, budget)
    exchange(peers, peer, transfer, GET, stage.target, stage.buffer)
    while stage:
        settle(peer)
        data, size = <char *>stage.buffer.address, stage.buffer.bytes
        if transfer.compare:
            operands.result = <char *>transfer.result.address
        elif result.left:
            unpack(&result, data, size)
        if transfer.operator.op != OP_NO_OP:
            operands.source = scratch if source.shape else <char *>source.address
            pack(&source, scratch if source.shape else NULL, size)
            operate_block(transfer.operator, data, operands, size)
            exchange(peers, peer, transfer, PUT, stage.target, stage.buffer)
        stage = &stages[stage == &stages[0]] if target.left else NULL
        if stage:
            next_fragment(stage, &target, budget)
            exchange(peers, peer, transfer, GET, stage.target, stage.buffer)
    settle(peer)
    pool.extend(buffers[:max(POOLED - len(pool), 0)])
    return 0


cdef int with_repeats(Peers peers, Peer peer, const Transfer *transfer) except -1:
    """Blocks at listed offsets may repeat: fetch each once, apply all in order to the copies, and put those back."""
    cdef const Shape *shape = transfer.target.shape
    cdef i64 size = transfer.target.bytes, length = size // shape.blocks
    cdef Span target = transfer.target, buffer
    cdef Cursor cursor
    offsets = np.frombuffer((<char *>shape.offsets)[:8 * shape.blocks], np.int64)
    distinct, which = np.unique(offsets, return_inverse=True)
    cdef Layout remote = Layout.of_offsets(distinct, length, (0, 0))
    cdef Layout local = Layout.of_offsets(which.astype(np.int64) * length, length, (0, 0))
    cdef bytearray copies = bytearray(remote.shape.size), source = bytearray(transfer.source.bytes)
    cdef bytearray result = bytearray(transfer.result.bytes)
    place(&target, transfer.target.address, &remote.shape, 1)
    contiguous(&buffer, <i64><char *>copies, remote.shape.size, <PyObject *>copies)
    exchange(peers, peer, transfer, GET, target, buffer)
    rewind(&cursor, &transfer.source)
    pack(&cursor, source, cursor.left)
    settle(peer)
    cdef Fragment fragment = Fragment(buffer.address, size, shape.blocks, NULL, local.shape.offsets)
    cdef Operands operands = Operands(source, transfer.compare, NULL)
    if result:
        operands.result = result
    operate(transfer.operator, &fragment, 0, operands)
    rewind(&cursor, &transfer.result)
    unpack(&cursor, result, cursor.left)
    if transfer.operator.op != OP_NO_OP:
        exchange(peers, peer, transfer, PUT, target, buffer)
    return settle(peer)
