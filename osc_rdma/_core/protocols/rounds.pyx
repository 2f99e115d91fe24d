"""A scattered accumulate on device memory. Its blocks may repeat, but a kernel takes them in no order.

Where the order would show, it becomes an accumulate for each *round*: the n-th has the n-th block at each offset.
"""

from cpython.ref cimport PyObject

from osc_rdma._core.spans cimport owner_of
from osc_rdma._datatypes.layout cimport OP_NO_OP, OP_REPLACE, Shape, Span, list_blocks, place
from osc_rdma._memory.device.launches cimport is_atomic
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport ACCUMULATE, restart

import numpy as np


cdef int apply_in_rounds(Peer peer, const Transfer *whole, Step step) except -1:
    cdef Transfer transfer
    cdef i64 count = whole.target.shape.blocks, length = whole.target.shape.length
    cdef bint commutes = whole.operator.op != OP_REPLACE and not whole.result.bytes
    rounds = [np.arange(count)]
    if whole.operator.op != OP_NO_OP and not (
        commutes and is_atomic(whole.operator, &whole.target, whole.aim.remote.address)
    ):
        rounds = rounds_of(offsets_of(&whole.target, length))
    lists = [offsets_of(&whole.target, length), offsets_of(&whole.source, length), offsets_of(&whole.result, length)]
    if whole.compare:
        compared = np.frombuffer(whole.compare[:whole.target.bytes], np.uint8).reshape(count, length)
    for chosen in rounds:
        transfer, held = whole[0], [owner_of(&whole.source), owner_of(&whole.result)]
        transfer.kind = ACCUMULATE
        restart(&transfer)
        keep_blocks(&transfer.target, lists[0], chosen, length, held)
        keep_blocks(&transfer.source, lists[1], chosen, length, held)
        keep_blocks(&transfer.result, lists[2], chosen, length, held)
        if whole.compare:
            held.append(packed := compared[chosen].tobytes())
            transfer.compare = <bytes>packed
        step(peer, &transfer)
    return 0


cdef object offsets_of(const Span *span, i64 length):
    if span.shape == NULL:
        return np.arange(0, span.bytes, length)
    return np.frombuffer((<char *>span.shape.offsets)[:8 * span.shape.blocks], np.int64)


cdef list rounds_of(offsets):
    """The numbers of each round's blocks."""
    order = np.argsort(offsets, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
    return np.split(order[np.argsort(turns, kind="stable")], np.bincount(turns).cumsum()[:turns.max()])


cdef int keep_blocks(Span *span, offsets, chosen, i64 length, list held) except -1:
    if span.bytes:
        held += (shape := bytearray(sizeof(Shape))), (kept := offsets[chosen].tobytes())
        list_blocks(<Shape *><char *>shape, <i64 *><char *>kept, len(chosen), length, span.high - span.address)
        place(span, span.address, <Shape *><char *>shape, 1)
        span.owner = <PyObject *>held
    return 0
