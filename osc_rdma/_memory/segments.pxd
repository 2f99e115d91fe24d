from osc_rdma._system.atomics cimport i64

cdef enum:
    MAX_SEGMENTS = 256
    FIRST_SEGMENT = 1048576
    DIRECTORY_ROOM = 65536  # at its start

cdef enum Use:
    POOL       # the heap cuts many blocks from it, and keeps it for good
    DEDICATED  # to one allocation, with which it goes
    SHARED     # a `SharedBlock`


cdef struct Segment:
    i64 inode  # zero while the place is free. Its release comes last, and pairs with the acquire in `PeerHeap.find`.
    i64 address, size, descriptor
    Use use


cdef struct Directory:
    i64 nonce
    i64 count  # of the places that have ever been used
    Segment[MAX_SEGMENTS] segments


cdef void lock() noexcept nogil
cdef void unlock() noexcept nogil
cdef Segment segment_at(i64 address) noexcept nogil
cdef bint holds(i64 address, i64 size) noexcept nogil
cdef bint reserve(char *start, i64 size) noexcept nogil
cdef const bint *forked_flag() noexcept nogil
cdef void map_privately(const Segment *segment, char *start, i64 size) noexcept nogil

# With the lock:
cdef i64 dedicated  # how many segments are no pools
cdef char *first_pool() noexcept nogil
cdef char *add(i64 size, Use use) noexcept nogil
cdef void remove(char *start) noexcept nogil
cdef bint is_shareable(const char *address) noexcept nogil
cdef bint is_left_to_viewers(char *start) noexcept nogil
cdef void discard(char *start, i64 size, i64 written) noexcept nogil
