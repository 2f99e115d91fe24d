from libc.stdint cimport int32_t, uint8_t, uint32_t

from osc_rdma._datatypes.layout cimport Span
from osc_rdma._system.atomics cimport i64

cdef enum Use:  # as in reports.py
    READ, WRITE, ATOMIC_READ, ATOMIC_WRITE
    SHARED_HOLD, EXCLUSIVE_HOLD  # of the target's lock, which stands for byte -1
    LOAD, STORE                  # of the target itself, through `local`
    FOUND_STORE                  # at some time between two of the target's synchronisations
    VIEW                         # the target has used some of these bytes, through `tomemory`
    UNSEEN_WRITE                 # somewhere in these bytes; it explains a change, but conflicts with nothing

cdef enum BlindSpot:  # as in reports.py
    SHARED_LANES, ASSUMED_ORDER, SKIPPED_STORES, UNWATCHED_STORES, MANY_BLOCKS, FAR_APART, EARLY_EFFECTS
    UNGUARDED_BUFFERS

cdef int[1] blind_spots  # a bit for each that this process has hit, or has heard of

cdef enum:
    PASSIVE = 0  # in place of the number of a fence; those of exposure epochs are negative
    LANES = 16


cdef struct Clock:
    # A vector clock: see order.pyx.
    int32_t[LANES] times


cdef struct Access:
    # Blocks of `length` bytes, `stride` apart, from `low` to `high`.
    i64 low, high, length, stride
    i64 site
    i64 operation, ended  # how many operations its origin had begun when it began, and when it was complete
    i64 moment            # the ledger's length when it began, or more
    i64 position          # in the ledger. There, this is its seal
    int32_t rank          # the origin
    int32_t epoch
    int32_t stamp         # the time of its completion, in its origin's `lane`
    uint32_t before, after  # if it `is_hashed`: of its bytes, around its effect
    uint8_t use, lane, is_hashed, is_unchecked
    uint8_t type, index, element_size  # of an atomic one; a type of 0 goes with any of its size
    Clock known           # its origin's, when it began


cdef class Accesses:
    cdef Access *items
    cdef i64 count, room

    cdef Access *extend(self, i64 count) except NULL
    cdef bint add_blocks(self, const Access *model, const Span *span, i64 most) except -1
    cdef int find_conflicts(self, report) except -1


cdef inline void miss(BlindSpot spot) noexcept:
    blind_spots[0] |= 1 << <int>spot


cdef inline bint writes(const Access *access) noexcept:
    return access.use in (WRITE, ATOMIC_WRITE, STORE, FOUND_STORE, UNSEEN_WRITE)


cdef inline bint is_atomic(const Access *access) noexcept:
    return access.use == ATOMIC_READ or access.use == ATOMIC_WRITE


cdef inline bint are_ordered(const Access *first, const Access *second) noexcept:
    """Whether one was complete before the other began."""
    if first.rank == second.rank:
        return first.ended < second.operation or second.ended < first.operation
    return second.known.times[first.lane] >= first.stamp or first.known.times[second.lane] >= second.stamp


cdef inline void cover_bytes(Access *access, i64 low, i64 high) noexcept:
    access.low, access.high, access.length, access.stride = low, high, high - low, high - low


cdef inline void join(Clock *clock, const Clock *other) noexcept:
    cdef int lane
    for lane in range(LANES):
        clock.times[lane] = max(clock.times[lane], other.times[lane])
