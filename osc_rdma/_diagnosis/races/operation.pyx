"""A transfer that is held back, and the guard on its local buffers: a copy of its source, and poison in its result."""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy

from osc_rdma._core.spans cimport owner_of, pack_span
from osc_rdma._datatypes.layout cimport Cursor, contiguous, pack, rewind, unpack

cdef enum:
    PIECE = 16384  # bytes
    WORDS = 4096   # in as many
    POISON = 0x7ff5a5a5  # as a float, and twice as a double, this is NaN

cdef uint32_t[WORDS] poison
cdef int word
for word in range(WORDS):
    poison[word] = POISON


@cython.final
@cython.freelist(4096)  # as many as a checker holds
cdef class Bytes:
    def __dealloc__(self):
        if self.data != &self.few[0]:
            free(self.data)


cdef Bytes new_bytes(i64 size):
    cdef Bytes made = Bytes.__new__(Bytes)
    made.data = &made.few[0] if size <= <i64>sizeof(made.few) else <char *>malloc(size)
    if made.data == NULL:
        raise MemoryError("no memory to check an operation")
    return made


@cython.final
@cython.no_gc
@cython.freelist(4096)  # as many as a checker holds
cdef class Operation:
    cdef int take(self, const Transfer *transfer, bint guards_buffers) except -1:
        cdef Cursor cursor
        self.transfer = transfer[0]
        self.transfer.notify, self.transfer.completion = 0, NULL
        self.source_owner, self.result_owner = owner_of(&transfer.source), owner_of(&transfer.result)
        self.target_owner = owner_of(&transfer.target)
        self.completion = <Completion>transfer.completion if transfer.completion else None
        if not guards_buffers:
            return 0
        if transfer.compare:
            self.compare = new_bytes(transfer.target.bytes)
            self.transfer.compare = <char *>memcpy(self.compare.data, transfer.compare, transfer.target.bytes)
        if transfer.source.bytes:
            self.origin, self.source = transfer.source, new_bytes(transfer.source.bytes)
            pack_span(&self.origin, 0, self.source.data)
            contiguous(&self.transfer.source, <i64>self.source.data, self.origin.bytes, <PyObject *>self.source)
        rewind(&cursor, &transfer.result)
        self.is_poisoned = cursor.left > 0
        while cursor.left:
            unpack(&cursor, <char *>poison, min(cursor.left, <i64>PIECE))
        return 0

    cdef bint has_changed_origin(self) noexcept:
        return self.origin.bytes and differs(&self.origin, self.source.data, PIECE)

    cdef bint has_changed_result(self) noexcept:
        return self.is_poisoned and differs(&self.transfer.result, <char *>poison, 0)

    cdef i64 size(self) noexcept:
        """About the memory that it takes."""
        return 512 + 2 * self.transfer.target.bytes


cdef bint differs(const Span *span, const char *expected, i64 step) noexcept:
    """Compare each piece of the span with `expected`, which moves on by `step` bytes."""
    cdef char[PIECE] packed
    cdef const char *piece
    cdef Cursor cursor
    cdef i64 size
    if span.shape == NULL and (step or span.bytes <= PIECE):
        return memcmp(<char *>span.address, expected, span.bytes) != 0
    rewind(&cursor, span)
    while cursor.left:
        size = min(cursor.left, <i64>PIECE)
        piece = &packed[0] if span.shape else <char *>cursor.address
        pack(&cursor, &packed[0] if span.shape else NULL, size)
        if memcmp(piece, expected, size):
            return True
        expected += step
    return False


cdef inline bint is_poison(const char *data, i64 size) noexcept:
    cdef int phase
    for phase in range(4):
        if data[0] == (<char *>poison)[phase] and memcmp(data, <char *>poison + phase, size) == 0:
            return True
    return False


cdef bint ends_in_poison(const Span *span) noexcept:
    """A quick sign that a contiguous buffer, at one of its ends, may be the result of an unfinished operation."""
    cdef i64 size = min(span.bytes, 4)
    if span.shape or not size:
        return False
    return is_poison(<char *>span.low, size) or is_poison(<char *>span.high - size, size)
