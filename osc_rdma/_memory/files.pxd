from osc_rdma._system.atomics cimport i64

cdef enum:
    HUGE_PAGE = 2097152

cdef i64 page  # bytes


cdef class Mapping:
    cdef readonly i64 address, size
    cdef object __weakref__


cdef i64 largest_file() noexcept nogil
cdef int new_file(i64 size) noexcept nogil
cdef bint extend(int fd, i64 offset, i64 size) noexcept nogil
cdef i64 inode_of(int fd) noexcept nogil
cdef char *map_file(int fd, i64 offset, i64 size, i64 alignment) noexcept nogil
cdef i64 whole_pages(i64 size) noexcept nogil
