"""A transfer that is held back, and the guard on its local buffers: a copy of its source, and poison in its result."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy

from osc_rdma._core.spans cimport owner_of, pack_span
from osc_rdma._datatypes.layout cimport Cursor, contiguous, rewind, unpack
from osc_rdma._diagnosis.sites cimport current_site

import struct

cdef bytes POISON = struct.pack("I", 0x7ff5a5a5) * 4096  # as a float, and twice as a double, this is NaN
cdef size_t DESCRIPTION = <size_t>&(<Transfer *>NULL).aim  # bytes; zeros will do for the rest of one that has not begun
cdef bint is_poison_stray = False


@cython.final
@cython.no_gc
@cython.freelist(4096)  # as many as a checker holds
cdef class Operation:
    cdef int take(self, const Transfer *transfer) except -1:
        memcpy(&self.transfer, transfer, DESCRIPTION)
        self.transfer.notify, self.transfer.completion = 0, NULL
        self.source_owner, self.result_owner = owner_of(&transfer.source), owner_of(&transfer.result)
        self.target_owner = owner_of(&transfer.target)
        self.completion = <Completion>transfer.completion if transfer.completion else None
        self.has_result = transfer.result.bytes > 0
        return 0

    cdef int guard_buffers(self) except -1:
        cdef Transfer *transfer = &self.transfer
        cdef Cursor cursor
        self.size += 2 * transfer.target.bytes
        if transfer.compare:
            self.compare = transfer.compare[:transfer.target.bytes]
            transfer.compare = self.compare
        if transfer.source.bytes:
            self.origin, self.source = transfer.source, bytes_at(&transfer.source, 0)
            contiguous(&transfer.source, <i64><char *>self.source, self.origin.bytes, <PyObject *>self.source)
        rewind(&cursor, &transfer.result)
        self.is_poisoned = cursor.left > 0
        while cursor.left:
            unpack(&cursor, POISON, min(cursor.left, len(POISON)))
        return 0

    cdef int release_origin(self, races, int rank) except -1:
        """The program may change its source from now on. `rank` is the target."""
        if self.origin.bytes and differs(&self.origin, self.source):
            self.report(races, rank, "an origin buffer is changed", "completes that", current_site())
        self.origin.bytes = 0
        return 0

    cdef int release_buffers(self, races, int rank) except -1:
        self.release_origin(races, rank)
        if self.is_poisoned and not is_all_poison(&self.transfer.result):
            self.report(races, rank, "a result buffer is written", "completes that", current_site())
        self.is_poisoned = False
        return 0

    cdef int report(self, races, int rank, str fault, str verb, Site site) except -1:
        expect_stray_poison()
        races.buffer(fault, rank, self.access, verb, site.key)
        return 0


cdef void expect_stray_poison() noexcept:
    """It may lie about for a cause that is known, so to pass it on is no further mistake."""
    global is_poison_stray
    is_poison_stray = True


cdef bytes bytes_at(const Span *span, i64 shift):
    """A packed copy of a span that lies `shift` bytes from its addresses."""
    cdef bytes packed = PyBytes_FromStringAndSize(NULL, span.bytes)
    pack_span(span, shift, packed)
    return packed


cdef bint differs(const Span *span, bytes expected) except -1:
    if span.shape:
        return bytes_at(span, 0) != expected
    return memcmp(<char *>span.address, <char *>expected, span.bytes) != 0


cdef bint is_all_poison(const Span *span) except -1:
    """Then it begins with that, and repeats its beginning."""
    cdef bytes packed = bytes_at(span, 0) if span.shape else None
    cdef const char *data = <char *>packed if span.shape else <char *>span.address
    cdef i64 head = min(span.bytes, len(POISON))
    return not (memcmp(data, <char *>POISON, head) or memcmp(data, data + head, span.bytes - head))


cdef inline bint is_poison(const char *data, i64 size) noexcept:
    cdef int phase
    for phase in range(4):
        if data[0] == (<char *>POISON)[phase] and memcmp(data, <char *>POISON + phase, size) == 0:
            return True
    return False


cdef bint ends_in_poison(const Span *span) noexcept:
    """A quick sign that a contiguous buffer, at one of its ends, may be the result of an unfinished operation."""
    cdef i64 size = min(span.bytes, 4)
    if span.shape or not size:
        return False
    return is_poison(<char *>span.low, size) or is_poison(<char *>span.high - size, size)


cdef bint is_passed_poison(const Span *span) noexcept:
    """Whether it has eight bytes of that at an end, but for the bit that arithmetic sets in a NaN."""
    cdef uint64_t first, last, poison, quiet = <uint64_t>1 << 51
    if is_poison_stray or span.shape or span.bytes < 8:
        return False
    memcpy(&poison, <char *>POISON, 8)
    memcpy(&first, <char *>span.low, 8)
    memcpy(&last, <char *>span.high - 8, 8)
    return first & ~quiet == poison or last & ~quiet == poison
