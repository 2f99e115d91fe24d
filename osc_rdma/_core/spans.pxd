# Whole spans, for transfers that copy their buffers or outlive their calls.

from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport Cursor, Span, contiguous, copy, pack, rewind, unpack
from osc_rdma._system.atomics cimport i64


cdef inline object owner_of(const Span *span):
    return <object>span.owner if span.owner else None


cdef inline void pack_span(const Span *span, i64 shift, char *packed) noexcept:
    """Of a span that lies `shift` bytes from its addresses."""
    cdef Cursor cursor
    if span.shape == NULL:
        copy(packed, <char *>(span.address + shift), span.bytes)
        return
    rewind(&cursor, span)
    cursor.address += shift
    pack(&cursor, packed, span.bytes)


cdef inline void unpack_span(const Span *span, const char *packed) noexcept:
    cdef Cursor cursor
    rewind(&cursor, span)
    unpack(&cursor, packed, span.bytes)


cdef inline bytearray packed_copy(const Span *span):
    cdef bytearray packed = bytearray(span.bytes)
    if span.bytes:
        pack_span(span, 0, packed)
    return packed


cdef inline bytearray move_to_copy(Span *span):
    """Make the span one of a packed copy of its bytes. Return that copy, which the caller must hold."""
    cdef bytearray packed = packed_copy(span)
    contiguous(span, <i64><char *>packed, span.bytes, <PyObject *>packed)
    return packed
