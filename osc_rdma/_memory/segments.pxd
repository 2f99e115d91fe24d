from osc_rdma._system.atomics cimport i64

cdef enum:
    MAX_SEGMENTS = 160
    HUGE_PAGE = 2097152


cdef struct Segment:
    i64 address, size, offset


cdef struct Directory:
    # Opens the file. Segments are only ever added: the release of `count` pairs with the acquire in `PeerHeap.shift`.
    i64 nonce, count
    Segment[MAX_SEGMENTS] segments


cdef class PeerHeap:
    cdef object path
    cdef i64 nonce
    cdef const Directory *directory
    cdef i64[MAX_SEGMENTS] mappings
    cpdef i64 shift(self, i64 address) except? -1
    cdef i64 map(self, i64 offset, i64 size) except 0


cdef char *grow(i64 least, i64 *size) noexcept nogil
cdef bint reserve(char *start, i64 size) noexcept nogil
cdef void discard(char *start, i64 size, i64 written) noexcept nogil
cdef bint holds(i64 address, i64 size) noexcept nogil
cdef const bint *forked_flag() noexcept nogil
