from libc.stdint cimport int32_t, uint8_t

from osc_rdma._datatypes.layout cimport Span
from osc_rdma._system.atomics cimport i64

cdef enum Use:  # as in reports.py
    READ, WRITE, ATOMIC_READ, ATOMIC_WRITE
    SHARED_HOLD, EXCLUSIVE_HOLD  # of the target's lock, which stands for byte -1
    UNSEEN_WRITE                 # somewhere in these bytes; it explains a change, but conflicts with nothing

cdef enum:
    PASSIVE = 0   # in place of the number of a fence
    EXPOSED = -1  # between a `Post` and its `Wait`


cdef struct Access:
    # Blocks of `length` bytes, `stride` apart, from `low` to `high`.
    i64 low, high, length, stride
    i64 site
    i64 operation   # a number of the origin's; the accesses of one operation don't conflict
    int32_t rank    # the origin
    int32_t epoch
    uint8_t use
    uint8_t type, index, element_size  # of an atomic one; a type of 0 goes with any of its size
    int32_t is_own  # or else it has been read from the ledger, and has been compared with the others there
    i64 moment      # an own access: the ledger's length when it began. Another: its position. In the ledger: its seal


cdef class Accesses:
    cdef Access *items
    cdef i64 count, room

    cdef Access *extend(self, i64 count) except NULL
    cdef bint add_blocks(self, const Access *model, const Span *span, i64 most) except -1
    cdef bint has_foreign_write(self, const Access *own) noexcept
    cdef int find_conflicts(self, report) except -1


cdef inline bint writes(const Access *access) noexcept:
    return access.use == WRITE or access.use == ATOMIC_WRITE or access.use == UNSEEN_WRITE
