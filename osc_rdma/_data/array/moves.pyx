"""Copies of boxes between padded blocks and messages, which are planned once and run often.

The two faces of a block's last axis lie in the same cache lines, and take only a few bytes of each. So the copies of
such narrow boxes take turns, and a line is fetched once for all of them.
"""

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._data.array.distribution cimport MOST_AXES
from osc_rdma._data.array.strides cimport Level, Stride, cover_box
from osc_rdma._datatypes.layout cimport Cursor, contiguous, copy_span, pack, rewind, unpack

import math

cdef enum:
    NARROW = 64  # bytes in a row, at most
    TURN = 2048  # bytes


@cython.final
cdef class Move:
    """Of a box with these `lengths`. A side is a block's shape and an index in it, or an offset in a message."""

    cdef Span to, source
    cdef object levels  # of their shapes
    cdef bint is_narrow
    cdef Cursor writer, reader

    def __init__(self, i64 itemsize, lengths, to, source):
        self.levels = bytearray(2 * len(lengths) * sizeof(Level))
        cdef Level *levels = <Level *><char *>self.levels
        cover(&self.to, levels, itemsize, lengths, to)
        cover(&self.source, levels + len(lengths), itemsize, lengths, source)
        self.is_narrow = self.to.bytes > TURN and lengths[len(lengths) - 1] * itemsize <= NARROW


cdef int cover(Span *span, Level *levels, i64 itemsize, lengths, side) except -1:
    cdef Stride[MOST_AXES] strides
    cdef i64 offset = 0, step = itemsize
    if isinstance(side, int):
        contiguous(span, side, math.prod(lengths) * itemsize, NULL)
        return 0
    shape, first = side
    for axis in reversed(range(len(shape))):
        strides[axis] = Stride(lengths[axis], step)
        offset += first[axis] * step
        step *= shape[axis]
    cover_box(span, levels, offset, itemsize, strides, len(shape))
    return 0


cdef void spans_of(move, Span *to, i64 to_shift, Span *source, i64 source_shift) noexcept:
    """For a move that the processor can't run."""
    shift(to, &(<Move>move).to, to_shift, move)
    shift(source, &(<Move>move).source, source_shift, move)


cdef inline void shift(Span *span, const Span *planned, i64 by, owner) noexcept:
    span[0], span.owner = planned[0], <PyObject *>owner
    span.address, span.low, span.high = planned.address + by, planned.low + by, planned.high + by


cdef int run_moves(list moves, i64 to_shift, i64 source_shift) except -1:
    """The shifts are the addresses of the block or the message on each side."""
    cdef Move move
    cdef bint goes_on = False
    for move in moves:
        if not move.is_narrow:
            copy_span(&move.to, to_shift, &move.source, source_shift)
            continue
        rewind(&move.writer, &move.to)
        rewind(&move.reader, &move.source)
        move.writer.address += to_shift
        move.reader.address += source_shift
        goes_on = True
    while goes_on:
        goes_on = False
        for move in moves:
            if move.reader.left:
                take_turn(&move.writer, &move.reader)
                goes_on = True
    return 0


cdef inline void take_turn(Cursor *writer, Cursor *reader) noexcept:
    cdef char[TURN] bounce
    cdef i64 size = min(reader.left, <i64>TURN)
    if writer.shape == NULL:
        pack(reader, <char *>writer.address, size)
        unpack(writer, NULL, size)
    elif reader.shape == NULL:
        unpack(writer, <char *>reader.address, size)
        pack(reader, NULL, size)
    else:
        pack(reader, bounce, size)
        unpack(writer, bounce, size)
