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


cdef struct Own:
    # The private copy of a directory's entry: the parent may change the directory while a forked child starts.
    Segment segment
    i64 keepers
    bint left_to_viewers
    bint is_cleared  # a forked child has put zeros of its own in the segment's place: see snapshots.pyx
    i64 data, hole   # the last run of touched pages that it has found: finding the end takes as long as the run is


cdef bint forked  # this is a forked child
cdef void lock() noexcept nogil
cdef void unlock() noexcept nogil
cdef Segment segment_at(i64 address) noexcept nogil
cdef bint holds(i64 address, i64 size) noexcept nogil
cdef void map_privately(const Segment *segment, char *start, i64 size) noexcept nogil

# With the lock:
cdef i64 dedicated  # how many segments are no pools
cdef char *first_pool() noexcept nogil
cdef char *add(i64 size, Use use) noexcept nogil
cdef void remove(char *start) noexcept nogil
cdef Own *find(i64 address) noexcept nogil
cdef void discard(char *start, i64 size, i64 written) noexcept nogil
